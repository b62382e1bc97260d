"""Gradients of convolutions. Conv and ConvTranspose are each other's transpose."""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import Extent, tuned_for
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error
from acdc.passes.gradients.registry import Gradients
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.gradients.rules import patches, winograd
from acdc.passes.gradients.rules.windows import Settings, Window, as_attribute

# Where one form of a gradient overtakes another on onnxruntime's CPU kernels.
_WINOGRAD_CHANNELS, _WINOGRAD_PIXELS, _USUAL_BATCH = 64, 384, 8
_PATCH_CHANNELS, _PATCH_TAPS = 16, 27  # the patches take a copy of the image for each tap


@vjp("Conv")
def conv(
    op: Builder, g: Expr, y: Expr, x: Expr, w: Expr, bias: Expr | None = None, **settings: Any
) -> Gradients:
    window, group = Window.between(op, x, y, _kernel(op, w, settings), settings), settings["group"]
    if settings["auto_pad"].startswith("SAME"):
        # Where the windows leave elements over, onnxruntime crops all but one of them.
        totals = [
            _larger(op, total, -_larger(op, -total - 1, 0))
            for total in window.shortfalls(window.spans)
        ]
        window = window.padded_by(totals, settings["auto_pad"])
    is_on_cpu = tuned_for(op) == "cpu"
    if group == 1 and window.margins is not None and is_on_cpu and _suits_winograd(window, x, w):
        return *winograd.gradients(op, g, x, w, window.margins), _to_bias(op, g, window)
    to_w = _to_filters(window, x, g, w, group)
    return window.spread(g, w, group), to_w, _to_bias(op, g, window)


@vjp("ConvTranspose")
def conv_transpose(
    op: Builder, g: Expr, y: Expr, x: Expr, w: Expr, bias: Expr | None = None, **settings: Any
) -> Gradients:
    window, group = Window.between(op, y, x, _kernel(op, w, settings), settings), settings["group"]
    if settings["output_shape"] or settings["auto_pad"].startswith("SAME"):
        window = window.padded_by(_excess(op, window, settings), settings["auto_pad"])
    to_w = _to_filters(window, g, x, w, group)
    return window.collect(g, w, group), to_w, _to_bias(op, g, window)


def _suits_winograd(window: Window, x: Expr, w: Expr) -> bool:
    """Whether Winograd's method pays off: over many channels and pixels, with trained filters."""
    sizes, filters = as_attribute([*window.wide, *window.narrow]), w.fact.static_shape
    if x.dtype != ir.DataType.FLOAT or sizes is None or filters is None:
        return False
    batch = x.shape[0] if isinstance(x.shape[0], int) else _USUAL_BATCH
    return (
        (*filters[2:], *window.dilations) == (3, 3, 1, 1)
        and min(filters[:2]) >= _WINOGRAD_CHANNELS
        and batch * math.prod(sizes[:2]) >= _WINOGRAD_PIXELS
        and stored_tensor(w.value) is None
    )


def _to_filters(window: Window, wide: Expr, narrow: Expr, w: Expr, group: int) -> Expr:
    shape, area = w.fact.static_shape, idioms.volume(window.wide)
    if shape is None:
        return window.correlate(wide, narrow, group)
    taps = math.prod(shape[2:])
    is_pointwise = taps == group == 1 and window.margins is not None and not any(window.margins)
    if is_pointwise and isinstance(area, int) and area >= min(shape[:2]):
        return patches.pointwise_filter_gradient(window.op, wide, narrow, w, area)
    if tuned_for(window.op) == "cuda":  # no op reaches cuDNN's own, so it goes to cuBLAS
        return patches.shared_shifts(window, wide, narrow, shape, group)
    if group == 1 and shape[1] >= _PATCH_CHANNELS and taps <= _PATCH_TAPS:
        return patches.filter_gradient(window, wide, narrow)
    return window.correlate(wide, narrow, group)


@vjp("Col2Im")
def col2im(
    op: Builder, g: Expr, y: Expr, x: Expr, image: Expr, block: Expr, **settings: Any
) -> Gradients:
    """Cut the image into its blocks again, one axis at a time."""
    rank = y.rank - 2
    pads = settings["pads"] or [0] * 2 * rank
    strides, dilations = (settings[name] or [1] * rank for name in ("strides", "dilations"))
    if rank != 2 and set(dilations) != {1}:
        raise Error("onnxruntime computes Col2Im with dilations wrongly, except in two dimensions.")
    blocks = op.Pad(g, [0, 0, *pads[:rank], 0, 0, *pads[rank:]]) if any(pads) else g
    for axis in reversed(range(rank)):
        last = (op.Gather(block, axis) - 1) * dilations[axis]
        size = op.Gather(image, axis) + (pads[axis] + pads[rank + axis])
        offsets = op.Range(0, last + 1, dilations[axis])
        starts = op.Range(0, size - last, strides[axis])
        blocks = op.Gather(blocks, op.Unsqueeze(offsets, [1]) + starts, axis=2 + axis)
    order = [0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2)]
    return idioms.reshape_like(op, idioms.transpose(op, blocks, order), x)


def _kernel(op: Builder, w: Expr, settings: Settings) -> Sequence[Extent]:
    return settings["kernel_shape"] or idioms.extents(op, w)[2:]


def _excess(op: Builder, window: Window, settings: Settings) -> list[Extent]:
    """How much of the full result ConvTranspose crops to reach the size that it is asked for."""
    added = settings["output_padding"] or [0] * len(window.kernel)
    if settings["output_shape"]:
        full, asked = window.covered, settings["output_shape"][-len(added) :]
    else:  # a stride for each element: only the last window's span goes beyond that
        full, asked = window.spans, window.strides
    return [_larger(op, n + more - m, 0) for n, more, m in zip(full, added, asked, strict=True)]


def _to_bias(op: Builder, g: Expr, window: Window) -> Expr:
    wide = op.ReduceSum(idioms.widened(op, g), [0, *window.axes], keepdims=0)
    return idioms.cast(op, wide, g)


def _larger(op: Builder, a: Extent, b: Extent) -> Extent:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else op.Max(a, b)
