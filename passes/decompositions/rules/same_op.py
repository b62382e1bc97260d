"""The same op on operands of plainer shapes, for the runtimes that stumble on some."""

import math
from typing import Any

import onnx_ir as ir

from acdc.ir import families
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import without
from acdc.passes.decompositions.rules.elements import is_float

SMALL_TABLE = 16
"""The rows below which a table is small: a converter's made-up indices may overrun it."""


@without("Gather", "small-table")
def from_a_longer_table(op: Builder, x: Expr, indices: Expr, *, axis: int) -> Expr:
    """Gathers from several whole copies, so that an index from the end still finds its row."""
    if not isinstance(rows := x.shape[axis], int) or not rows:
        raise Error("its table is empty")
    return op.Gather(op.Concat(*[x] * math.ceil(SMALL_TABLE / rows), axis=axis), indices, axis=axis)


@without("Reshape", "inferred-size")
def with_all_sizes(op: Builder, x: Expr, shape: Expr, **settings: Any) -> Expr:
    if (sizes := op.Reshape(x, shape, **settings).fact.static_shape) is None:
        raise Error("its sizes are open")
    return op.Reshape(x, op(sizes, idioms.INT64))


def has_leading_ones(value: ir.Value) -> bool:
    """Whether a value is a constant that broadcasts as a scalar or a vector would."""
    tensor = stored_tensor(value)
    return tensor is not None and set(tensor.shape.numpy()[:-1]) == {1}


def _without_leading_ones(op: Builder, x: Expr) -> Expr:
    if not has_leading_ones(x.value):
        return x
    return op.Reshape(x, op([n for n in x.shape[-1:] if n != 1], idioms.INT64))


@without("Gemm", "leading-ones")
def with_a_vector_as_bias(op: Builder, a: Expr, b: Expr, c: Expr, **settings: Any) -> Expr:
    return op(op.Gemm(a, b, _without_leading_ones(op, c), **settings))


@without("Where", "one-element")
def on_two_copies(op: Builder, *operands: Expr) -> Expr:
    pairs = (op.Concat(*[op.Reshape(x, [1])] * 2, axis=0) for x in operands)
    ones = op([1] * max(x.rank for x in operands), idioms.INT64)
    return op.Reshape(op.Slice(op.Where(*pairs), [0], [1], [0]), ones)


@without("Slice", "strided")
def by_unit_steps(
    op: Builder, x: Expr, starts: Expr, ends: Expr, axes: Expr | None, steps: Expr
) -> Expr:
    """Slices without a step, by reshaping each step into a row and keeping its first elements."""
    if x.fact.static_shape is None or 0 in (sizes := list(x.fact.static_shape)):
        raise Error("its sizes are open, or 0")
    bounds = [idioms.integers(one, "bounds") for one in (starts, ends, steps)]
    named = range(len(bounds[0])) if axes is None else idioms.integers(axes, "axes")
    for axis, *bound in zip((axis % x.rank for axis in named), *bounds, strict=True):
        picked = range(sizes[axis])[slice(*bound)]
        if picked.step < 0 or not picked:
            raise Error("it runs backwards, or picks nothing")
        step = picked.step if len(picked) > 1 else 1
        span = len(picked) * step
        if span > sizes[axis]:  # the last row is short
            x = op.Concat(x, op.Slice(x, [0], [span - sizes[axis]], [axis]), axis=axis)
        start = min(picked.start, max(sizes[axis] - span, 0))
        x = op.Slice(x, [start], [start + span], [axis])
        sizes[axis], after = len(picked), math.prod(sizes[axis + 1 :])
        if step > 1:
            rows = op.Reshape(x, [math.prod(sizes[:axis]), len(picked), step * after])
            first = (picked.start - start) * after
            x = op.Reshape(op.Slice(rows, [first], [first + after], [2]), sizes)
    return x


def _register_reduction(op_type: str) -> None:
    @without(op_type, "several-axes")
    def axis_by_axis(op: Builder, x: Expr, axes: Expr, *, keepdims: int, **_: Any) -> Expr:
        for axis in sorted({axis % x.rank for axis in idioms.integers(axes, "axes")}, reverse=True):
            x = op(op[op_type](x, [axis], keepdims=keepdims))
        return x


for _op_type in ("ReduceMax", "ReduceMin"):
    _register_reduction(_op_type)


def _register(op_type: str) -> None:
    def shape_of_result(op: Builder, inputs: tuple[Expr, ...], settings: Any) -> tuple[int, ...]:
        if (shape := op[op_type](*inputs, **settings).fact.static_shape) is None:
            raise Error("its sizes are open")
        return tuple(shape)

    @without(op_type, "rank", "scalar")
    def as_matrices(op: Builder, *inputs: Expr, **settings: Any) -> Expr:
        if len(shape := shape_of_result(op, inputs, settings)) > 1:
            raise Error("that is for scalars and vectors")
        rows = (op.Reshape(x, [1, -1]) for x in inputs)
        return op(op.Reshape(op[op_type](*rows, **settings), op(shape, idioms.INT64)))

    @without(op_type, "scalar", "mixed-ranks")
    def with_equal_ranks(op: Builder, *inputs: Expr, **settings: Any) -> Expr:
        rank = len(shape_of_result(op, inputs, settings))
        raised = (
            op.Reshape(x, [*[1] * (rank - x.rank), *x.shape]) if x.rank < rank else x
            for x in inputs
        )
        return op(op[op_type](*raised, **settings))

    @without(op_type, "leading-ones")
    def with_vectors(op: Builder, *inputs: Expr, **settings: Any) -> Expr:
        return op(op[op_type](*(_without_leading_ones(op, x) for x in inputs), **settings))

    @without(op_type, "broadcast")
    def expanded(op: Builder, *inputs: Expr, **settings: Any) -> Expr:
        shape = shape_of_result(op, inputs, settings)
        whole = (x if x.shape == shape else op.Expand(x, shape) for x in inputs)
        return op(op[op_type](*whole, **settings))


for _op_type in sorted(families.ELEMENTWISE - {"Clip", "Identity"}):
    _register(_op_type)


@without("Conv", "channels-in-threes")
def with_idle_channels(op: Builder, x: Expr, w: Expr, *bias: Expr | None, **settings: Any) -> Expr:
    """Pads the channels of both operands with zeros, up to a multiple of four."""
    if not isinstance(channels := w.shape[1], int):
        raise Error("the number of its channels is not known")
    pads = [0] * (w.rank + 1) + [-channels % 4] + [0] * (w.rank - 2)
    return op(op.Conv(op.Pad(x, pads), op.Pad(w, pads), *bias, **settings))


@without("Cast", "after")
def past_the_bytes(op: Builder, x: Expr, *, to: int) -> Expr:
    """Bypasses a cast to uint8, for a runtime that has it only at its borders. Integers wrap."""
    maker = x.value.producer()
    if x.dtype != ir.DataType.UINT8 or maker is None or maker.op_type != "Cast":
        raise Error("that is for a value that was cast to uint8")
    source = op(maker.inputs[0])
    whole = idioms.cast(op, source, ir.DataType.INT32)
    return idioms.cast(op, whole if is_float(source) else op.Mod(whole, 256), ir.DataType(to))
