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

SMALL_TABLE = 16
"""In rows. A converter may trace a model on made-up indices, which must not be out of range."""


@without("Gather", "small-table")
def from_a_longer_table(op: Builder, x: Expr, indices: Expr, *, axis: int) -> Expr:
    """Whole copies, so that an index from the end still finds its row."""
    if not isinstance(rows := x.shape[axis], int) or not rows:
        raise Error("its table is empty")
    return op.Gather(op.Concat(*[x] * math.ceil(SMALL_TABLE / rows), axis=axis), indices, axis=axis)


@without("Reshape", "inferred-size")
def with_all_sizes(op: Builder, x: Expr, shape: Expr, **settings: Any) -> Expr:
    if (sizes := op.Reshape(x, shape, **settings).fact.static_shape) is None:
        raise Error("its sizes are open")
    return op.Reshape(x, op(sizes, idioms.INT64))


def has_leading_ones(value: ir.Value) -> bool:
    """Whether it is a constant that broadcasts as a scalar or a vector would."""
    tensor = stored_tensor(value)
    return tensor is not None and set(tensor.shape.numpy()[:-1]) == {1}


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
        def plain(x: Expr) -> Expr:
            if not has_leading_ones(x.value):
                return x
            return op.Reshape(x, op([n for n in x.shape[-1:] if n != 1], idioms.INT64))

        return op(op[op_type](*map(plain, inputs), **settings))

    @without(op_type, "broadcast")
    def expanded(op: Builder, *inputs: Expr, **settings: Any) -> Expr:
        shape = shape_of_result(op, inputs, settings)
        whole = (x if x.shape == shape else op.Expand(x, shape) for x in inputs)
        return op(op[op_type](*whole, **settings))


for _op_type in sorted(families.ELEMENTWISE - {"Clip", "Identity"}):
    _register(_op_type)
