"""Elementwise ops on operands of plainer shapes, for the runtimes that stumble on some."""

from typing import Any

from acdc.ir import families
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import without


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

    @without(op_type, "scalar")
    def with_equal_ranks(op: Builder, *inputs: Expr, **settings: Any) -> Expr:
        rank = len(shape_of_result(op, inputs, settings))
        raised = (op.Reshape(x, [1] * rank) if rank and x.shape == () else x for x in inputs)
        return op(op[op_type](*raised, **settings))

    @without(op_type, "broadcast")
    def expanded(op: Builder, *inputs: Expr, **settings: Any) -> Expr:
        shape = shape_of_result(op, inputs, settings)
        whole = (x if x.shape == shape else op.Expand(x, shape) for x in inputs)
        return op(op[op_type](*whole, **settings))


for _op_type in sorted(families.ELEMENTWISE - {"Clip", "Identity"}):
    _register(_op_type)
