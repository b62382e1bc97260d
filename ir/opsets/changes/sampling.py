"""How the ops that resample and pool images and signals changed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.ir.opsets.draft import NodeDraft
from acdc.ir.opsets.registry import around, down, refuse_to_raise, up

_OLD_HAMMING = {"alpha": 25 / 46, "beta": 21 / 46}
"""The window's coefficients before opset 29, which made them attributes with other defaults."""


@up("Upsample", "Resize", at=11)
def _raise_resize(op: Builder, node: ir.Node) -> None:
    x, scales = op(node.inputs[0]), op(walk.attribute(node, "scales") or node.inputs[1])
    mode = walk.attribute(node, "mode", "nearest").removeprefix("bi")
    style = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    known = scales.constant
    if mode != "nearest" or node.op_type == "Upsample" or (known is not None and min(known) >= 1):
        op.replace(node, op.Resize(x, scales=scales, nearest_mode="floor", **style))
        return
    # The old kernel rounds down along the axes that grow, and up along those that shrink.
    shrunk = op.Resize(x, scales=op.Min(scales, 1.0), nearest_mode="ceil", **style)
    op.replace(node, op.Resize(shrunk, scales=op.Max(scales, 1.0), nearest_mode="floor", **style))


@up("Resize")
def _raise_resize_inputs(op: Builder, node: ir.Node) -> None:
    if walk.attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        refuse_to_raise(op, node, "uses tf_half_pixel_for_nn")
    for index, value in enumerate(node.inputs[1:3], 1):
        if value is not None and op.shapes[value].shape == (0,):
            node.replace_input_with(index, None)


@down("Resize")
def _lower_resize_inputs(draft: NodeDraft) -> None:
    draft.constants |= {i: np.zeros(0, np.float32) for i in (1, 2) if i not in draft.inputs}


@down("Resize", at=18)
def _lower_resize_options(draft: NodeDraft) -> None:
    if draft.get("mode") == "nearest":
        draft.drop("antialias")
    if 3 not in draft.inputs:
        draft.drop("keep_aspect_ratio_policy")
    draft.refuse_values("keep_aspect_ratio_policy", ("not_larger", "not_smaller"))


@down("Resize", at=19)
def _lower_symmetric_resize(draft: NodeDraft) -> None:
    draft.refuse_values("coordinate_transformation_mode", ("half_pixel_symmetric",))


@around("Resize")
def resize_every_axis(
    op: Builder,
    x: Expr,
    roi: Expr | None = None,
    scales: Expr | None = None,
    sizes: Expr | None = None,
    *,
    axes: Sequence[int] | None,
    **settings: Any,
) -> Results:
    if axes is None:
        raise Error("it names no axes")
    places = [axis % x.rank for axis in axes]
    if roi is not None and settings["coordinate_transformation_mode"] == "tf_crop_and_resize":
        ends = [place + x.rank for place in places]
        roi = idioms.with_entries(op, op([0] * x.rank + [1] * x.rank, roi), op(places + ends), roi)
    else:
        roi = None
    if sizes is not None:
        scales, sizes = None, idioms.with_entries(op, op.Shape(x), op(places), sizes)
    elif scales is not None:
        scales = idioms.with_entries(op, op([1.0] * x.rank), op(places), scales)
    return op(op.Resize(x, roi, scales, sizes, **settings))


@up("RoiAlign")
def _raise_roi_align(op: Builder, node: ir.Node) -> None:
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))


@down("RoiAlign")
def _lower_roi_align(draft: NodeDraft) -> None:
    draft.refuse_values("coordinate_transformation_mode", ("half_pixel",))
    draft.drop("coordinate_transformation_mode")


@up("GridSample")
def _raise_grid_sample(op: Builder, node: ir.Node) -> None:
    mode = walk.attribute(node, "mode", "bilinear").removeprefix("bi")
    node.attributes.add(ir.AttrString("mode", mode))


@down("GridSample")
def _lower_grid_sample(draft: NodeDraft) -> None:
    if len(draft.sizes()) != 4:
        raise Error("it does not sample an image of two dimensions")
    mode = draft.get("mode")
    draft.set("mode", mode if mode == "nearest" else f"bi{mode}")


@down("LpPool", at=18)
@down("AveragePool", at=19)
def _lower_dilations(draft: NodeDraft) -> None:
    if set(draft.get("dilations") or ()) <= {1}:
        draft.drop("dilations")


@down("AveragePool", at=19)
def _lower_negative_padding(draft: NodeDraft) -> None:
    steps = zip(draft.get("strides") or (), draft.get("kernel_shape"), strict=False)
    if draft.get("auto_pad").startswith("SAME") and any(stride > size for stride, size in steps):
        raise Error("its padding may be negative, on which onnxruntime's older kernel fails")


@down("AveragePool", "MaxPool", at=22)
def _lower_last_window(draft: NodeDraft) -> None:
    """Drops or refuses `ceil_mode` where the old op would keep a window past the input's end."""
    if not draft.get("ceil_mode") or draft.get("auto_pad").startswith("SAME"):
        return
    kernel, shape = draft.get("kernel_shape"), draft.inputs[0].shape
    ones, pads = [1] * len(kernel), draft.get("pads") or [0] * 2 * len(kernel)
    strides, dilations = draft.get("strides") or ones, draft.get("dilations") or ones
    differs, rounds_up = False, False
    for axis, stride in enumerate(strides):
        reach, after = (kernel[axis] - 1) * dilations[axis] + 1, pads[len(kernel) + axis]
        size = None if shape is None else shape[axis + 2]
        # Only the remainder by the stride matters, so these stand for an open size.
        for length in [size] if isinstance(size, int) else range(reach, reach + stride):
            span = pads[axis] + length + after - reach
            starts_past = -(-span // stride) * stride >= pads[axis] + length
            differs |= starts_past
            rounds_up |= span % stride != 0 and not starts_past
    if differs and rounds_up:
        raise Error("its last window may start in the padding, where the old op keeps it")
    if differs:
        draft.drop("ceil_mode")


@up("DFT")
def _raise_dft(op: Builder, node: ir.Node) -> None:
    node.attributes.add(ir.AttrInt64("axis", walk.attribute(node, "axis", 1)))


@down("DFT")
def _lower_dft(draft: NodeDraft) -> None:
    axis = int(draft.take_constant(2).item()) if 2 in draft.inputs else -2
    draft.set("axis", axis if axis >= 0 else axis + len(draft.sizes()))


@up("HammingWindow", at=29)
def _raise_hamming_window(op: Builder, node: ir.Node) -> None:
    for name, value in _OLD_HAMMING.items():
        node.attributes.add(ir.AttrFloat32(name, value))


@down("HammingWindow", at=29)
def _lower_hamming_window(draft: NodeDraft) -> None:
    if any(np.float32(draft.get(name)) != np.float32(old) for name, old in _OLD_HAMMING.items()):
        raise Error("the old op has other coefficients")
    draft.drop(*_OLD_HAMMING)
