"""How the ops that hold, reshape, cut and pad tensors changed."""

from collections.abc import Sequence
from itertools import accumulate

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.build.idioms import INT64, Extent
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error
from acdc.ir.opsets.draft import NodeDraft
from acdc.ir.opsets.registry import around, down, up


@down("Constant", at=12)
def _lower_constant(draft: NodeDraft) -> None:
    tensor = stored_tensor(draft.node.outputs[0])
    draft.attributes.clear()
    draft.set("value", tensor)


@around("Identity")
def bypass(op: Builder, x: Expr) -> Results:
    return x


@around("Shape")
def sliced_shape(op: Builder, x: Expr, *, start: int, end: int | None) -> Results:
    return op.Slice(op.Shape(x), [start], [idioms.END if end is None else end])


@down("Reshape", at=14)
def _lower_reshape(draft: NodeDraft) -> None:
    """Drops `allowzero` where that is safe: in the old op, 0 stands for the input's size."""
    x, wanted = draft.inputs[0], draft.inputs[1].contents
    if x.static_shape is not None and 0 not in x.static_shape:
        draft.drop("allowzero")
    elif wanted is not None:
        sizes, own = list(wanted.flat), dict(enumerate(x.shape or ()))
        is_safe = all(
            size is not None and (size == own.get(axis) or (isinstance(size, int) and size != 0))
            for axis, size in enumerate(sizes)
        )
        if is_safe or -1 in sizes:  # the standard forbids a 0 beside a -1
            draft.drop("allowzero")


@around("Reshape")
def inferred_zero(op: Builder, x: Expr, shape: Expr) -> Results:
    """Reshapes with -1 in place of a size of 0, which an empty tensor infers. Two would fail."""
    sizes = shape.fact.integers
    if sizes is not None and sizes.count(0) > 1:
        return idioms.filled(op, sizes, 0, x)
    return op.Reshape(x, shape - op.Cast(op.Equal(shape, 0), to=INT64))


@around("Unsqueeze")
def no_new_axes(op: Builder, x: Expr, axes: Expr) -> Results:
    if idioms.integers(axes, "axes"):
        raise Error("it has axes to add")
    return x


@up("Split", at=18)
def _raise_split(op: Builder, node: ir.Node) -> None:
    if "split" not in node.attributes and walk.input_at(node, 1) is None:
        node.attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))


@down("Split", at=18)
def _lower_split(draft: NodeDraft) -> None:
    """Drops `num_outputs` if the parts are equal, which is all that the old op makes."""
    if "num_outputs" in draft.attributes and (shape := draft.inputs[0].shape) is not None:
        size = shape[draft.get("axis")]
        if isinstance(size, int) and size % draft.get("num_outputs") == 0:
            draft.drop("num_outputs")


@around("Split")
def explicit_parts(
    op: Builder, x: Expr, split: Expr | None = None, *, axis: int, outputs: int
) -> Results:
    sizes: Sequence[Extent]
    if split is None:
        total = idioms.extent(op, x, axis)
        part = idioms.divided(total + (outputs - 1), outputs)
        sizes = [*[part] * (outputs - 1), total - part * (outputs - 1)]
    else:
        sizes = split.fact.integers or [op.Gather(split, [index]) for index in range(outputs)]
    if not any(isinstance(size, Expr) for size in sizes):
        return op.Split(x, sizes, axis=axis, outputs=outputs)
    ends = list(accumulate(sizes))
    bounds = zip([0, *ends], ends, strict=False)
    return tuple(op.Slice(x, [start], [end], [axis]) for start, end in bounds)


@down("Pad", at=19)
def _lower_pad(draft: NodeDraft) -> None:
    draft.refuse_values("mode", ("wrap",))


@around("Pad")
def pad_every_axis(
    op: Builder,
    x: Expr,
    pads: Expr,
    fill: Expr | None = None,
    axes: Expr | None = None,
    *,
    mode: str,
) -> Results:
    if axes is not None:
        places = _from_start(op, axes, x)
        pads = idioms.with_entries(op, op([0] * 2 * x.rank), op([places, places + x.rank]), pads)
    if mode != "wrap":
        return op.Pad(x, pads, fill, mode=mode)
    for axis in range(x.rank):
        before, after = (op.Gather(pads, index) for index in (axis, axis + x.rank))
        if before.fact.integers == after.fact.integers == [0]:
            continue
        # A negative amount cuts, and what is left wraps around.
        size = op.Gather(op.Shape(x), axis)
        start, cut = (op.Where(amount < 0, -amount, 0) for amount in (before, after))
        steps = op.Range(-before, size + after, 1) - start
        x = op.Gather(x, op.Mod(steps, size - start - cut) + start, axis=axis)
    return x


def _from_start(op: Builder, axes: Expr, x: Expr) -> Expr:
    known = axes.fact.integers
    if known is None:
        return op.Mod(idioms.cast(op, axes, INT64), x.rank)
    return op([axis % x.rank for axis in known], INT64)
