"""Batching rules for the ops that read or state sizes, or pick from two batched inputs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from acdc.ir import ops
from acdc.ir.build import idioms
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import Extent
from acdc.ir.errors import Error
from acdc.ir.schemas import OpKey
from acdc.ir.shapes import Fact, Size
from acdc.ir.shapes.sizes import product
from acdc.passes.batching.rows import Batch, Rows

Function = TypeVar("Function", bound=Callable[..., Any])
Mapped = Rows | Expr

RULES: dict[OpKey, Callable[..., Mapped]] = {}


def rule(op_name: str) -> Callable[[Function], Function]:
    """Registers `rule(batch, node, y, *inputs, **attributes)`. `y` is one row's result Fact."""
    return lambda function: RULES.setdefault(ops.parse(op_name), function)  # type: ignore[return-value]


@rule("Shape")
def shape(b: Batch, node: ir.Node, y: Fact, x: Rows, *, start: int, end: int | None) -> Expr:
    return b.op(b.extents(x)[start:end], idioms.INT64)


@rule("Size")
def size(b: Batch, node: ir.Node, y: Fact, x: Rows) -> Expr:
    total = idioms.volume(b.extents(x))
    return b.op(total, idioms.INT64) if isinstance(total, int) else b.op.Squeeze(total, [0])


@rule("Reshape")
def reshape(b: Batch, node: ir.Node, y: Fact, x: Mapped, target: Mapped, *, allowzero: int) -> Rows:
    if not isinstance(x, Rows) or isinstance(target, Rows):
        raise Error("each row has its own shape")
    op, contents = b.op, b.op(node.inputs[1]).fact.contents

    def entry(axis: int, size: Size) -> Extent:
        known = None if contents is None else contents[axis]
        if isinstance(size, int) or known == -1:
            return size if isinstance(size, int) else -1
        if known == 0 and not allowzero:
            return b.extent(x, axis)
        given = op.Gather(target, [axis])
        if allowzero or known == size or axis >= len(x.shape):
            return given
        return op.Where(op.Equal(given, 0), op([b.extent(x, axis)]), given)

    return _viewed(b, x, y, [entry(axis, size) for axis, size in enumerate(_shape(y))])


@rule("Flatten")
def flatten(b: Batch, node: ir.Node, y: Fact, x: Rows, *, axis: int) -> Rows:
    sizes = b.extents(x)
    return _viewed(b, x, y, [idioms.volume(sizes[:axis]), idioms.volume(sizes[axis:])])


@rule("Squeeze")
def squeeze(b: Batch, node: ir.Node, y: Fact, x: Mapped, axes: Mapped | None = None) -> Rows:
    if not isinstance(x, Rows) or y.static_shape is None:
        raise Error("its axes are not known")
    return _viewed(b, x, y, y.static_shape)


def _viewed(b: Batch, x: Rows, y: Fact, sizes: Sequence[Extent]) -> Rows:
    """Reshapes each row. The batch axis stays in place if it can, or else moves to the front."""
    after, ahead = _shape(y), product(x.shape[: x.axis or 0])
    places = [axis for axis in range(len(after)) if product(after[:axis]) == ahead]
    if not places and ahead != 1:
        return _viewed(b, Rows(b.stacked(x), None, x.shape), y, sizes)
    if not places:
        return b.rows(b.reshaped(x.data, [1], 0), None, y)
    free = [axis for axis in places if after[axis] == 1] or places
    axis = min(free, key=lambda axis: abs(axis - (x.axis or 0)))
    return b.rows(b.reshaped(x.data, sizes, axis), axis, y)


@rule("Expand")
def expand(b: Batch, node: ir.Node, y: Fact, x: Mapped, target: Mapped) -> Rows:
    if not isinstance(x, Rows) or isinstance(target, Rows):
        raise Error("each row has its own shape")
    op, after, (length,) = b.op, _shape(y), b.op(node.inputs[1]).shape
    axis = None if x.axis is None else x.axis - len(x.shape)
    if axis is None or after[axis] != x.shape[axis] or not isinstance(length, int):
        return b.rows(op.Expand(b.stacked(x, len(after)), target), None, y)
    if -axis <= length:
        others = [int(a != length + axis) for a in range(length)]
        target = target * others + [1 - n for n in others]
    return b.rows(op.Expand(x.data, target), axis % len(after), y)


@rule("Gather")
def gather(b: Batch, node: ir.Node, y: Fact, x: Mapped, indices: Mapped, *, axis: int) -> Rows:
    assert isinstance(indices, Rows)
    op, rank = b.op, len(x.shape)
    axis %= rank
    if isinstance(x, Expr):
        return b.rows(
            idioms.move_axis(op, op.Gather(x, b.stacked(indices), axis=axis), axis, 0), None, y
        )
    places = op.Unsqueeze(
        idioms.cast(op, b.stacked(indices), idioms.INT64), [len(indices.shape) + 1]
    )
    picked = op.GatherND(idioms.move_axis(op, b.stacked(x), axis + 1, 1), places, batch_dims=1)
    own = list(range(1, len(indices.shape) + 1))
    others = list(range(len(own) + 1, len(own) + rank))
    return b.rows(idioms.transpose(op, picked, [0, *others[:axis], *own, *others[axis:]]), None, y)


@rule("ScatterND")
def scatter_nd(
    b: Batch, node: ir.Node, y: Fact, x: Mapped, indices: Mapped, updates: Mapped, *, reduction: str
) -> Rows:
    op, places, rank = b.op, b.stacked(indices), len(indices.shape)
    numbers = op.Unsqueeze(idioms.positions(op, b.count), list(range(1, rank + 1)))
    rows = op.Expand(numbers, [*idioms.extents(op, places)[:-1], 1])
    places = op.Concat(rows, places, axis=rank)
    return b.rows(
        op.ScatterND(b.stacked(x), places, b.stacked(updates), reduction=reduction), None, y
    )


@rule("MatMulInteger")
def matmul_integer(
    b: Batch,
    node: ir.Node,
    y: Fact,
    x: Mapped,
    w: Mapped,
    zero: Mapped | None = None,
    w_zero: Mapped | None = None,
) -> Rows:
    """Subtracts each row's zero point from its result, since the kernel takes only one."""
    if not (isinstance(x, Rows) and isinstance(zero, Rows) and isinstance(w, Expr)) or isinstance(
        w_zero, Rows
    ):
        raise Error("each row has its own matrix")
    if zero.shape or w.rank != 2:
        raise Error("its zero point is no scalar")
    op, rank = b.op, len(x.shape)
    ones = idioms.filled(op, [1, idioms.extent(op, w, 0)], 1, x.data)
    zeros = op.Cast(b.stacked(zero, rank), to=ir.DataType.INT32)
    products = op.MatMulInteger(b.stacked(x), w, None, w_zero)
    return b.rows(products - zeros * op.MatMulInteger(ones, w, None, w_zero), None, y)


def _shape(y: Fact) -> tuple[Size, ...]:
    if y.shape is None:
        raise Error("the rank of its result is not known")
    return y.shape
