"""One vector for each row of a batch, from an encoder's result."""

from acdc.ir import exporters
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error


def pooled(op: Builder, x: Expr) -> Expr:
    """The mean over a sequence's positions, without its padding, or over an image's pixels."""
    if x.rank < 2:
        raise Error(f"{x.value.name!r} holds no vector for each row. Name another with --grad.")
    if x.rank != 3:
        return x if x.rank == 2 else op.ReduceMean(x, list(range(2, x.rank)), keepdims=0)
    inputs = {value.name: value for value in op.model.graph.inputs}
    if exporters.MASK not in inputs or exporters.TOKENS not in inputs:
        return op.ReduceMean(x, [1], keepdims=0)
    wide = idioms.widened(op, x)
    shares = op.Unsqueeze(idioms.cast(op, op(inputs[exporters.MASK]), wide), [2])
    total, count = (op.ReduceSum(terms, [1], keepdims=0) for terms in (wide * shares, shares))
    return idioms.cast(op, total / op.Max(count, 1), x)
