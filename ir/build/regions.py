"""If and Loop, built from Python functions."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.shapes import Fact

ITERATION = Fact(ir.TensorType(ir.DataType.INT64), ())
CONDITION = Fact(ir.TensorType(ir.DataType.BOOL), ())

_CARRIES_NOTHING_SINCE = 11

Block = Callable[..., Sequence[Expr]]


def branch(op: Builder, condition: Expr, then: Block, otherwise: Block) -> tuple[Expr, ...]:
    """Builds an If from two blocks, which take no arguments, and returns its results."""
    yes, no = op.body(then), op.body(otherwise)
    return op.If(condition, then_branch=yes, else_branch=no, outputs=len(yes.outputs))


def repeat(
    op: Builder,
    count: int | Expr,
    step: Block,
    initial: Sequence[Expr] = (),
    like: Sequence[Fact] | None = None,
    shares_constants: bool = False,
) -> tuple[Expr, ...]:
    """Run `step(i, *carried)` for each i below the scalar `count`.

    It returns the next carried values, and after them those to stack. Each carried value must
    keep the shape of its initial one, unless `like` says what else holds in every iteration.
    With a count of 0, a stack is empty, and its other sizes may be 0 too.
    """

    if not initial and op.opset < _CARRIES_NOTHING_SINCE:
        return repeat(op, count, lambda i, idle: [idle, *step(i)], [op(0)])[1:]

    def iteration(i: Expr, go_on: Expr, *carried: Expr) -> list[Expr]:
        return [go_on, *step(i, *carried)]

    facts = [x.fact for x in initial] if like is None else like
    body = op.body(iteration, ITERATION, CONDITION, *facts, shares_constants=shares_constants)
    return op.Loop(count, True, *initial, body=body, outputs=len(body.outputs) - 1)
