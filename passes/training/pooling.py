"""One vector for each row of a batch, from an encoder's result."""

from acdc.ir import exporters
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error


def pooled(op: Builder, x: Expr, pooling: str | None = None) -> Expr:
    """Pools a sequence's positions, without its padding, or averages an image's pixels."""
    if x.rank < 2:
        raise Error(f"{x.value.name!r} holds no vector for each row. Name another with --grad.")
    if x.rank != 3:
        return x if x.rank == 2 else op.ReduceMean(x, list(range(2, x.rank)), keepdims=0)
    inputs = {value.name: value for value in op.model.graph.inputs}
    has_mask = exporters.MASK in inputs and exporters.TOKENS in inputs
    if pooling == "cls" or (pooling == "last" and not has_mask):
        return op.Gather(x, 0 if pooling == "cls" else -1, axis=1)
    if not has_mask:
        return (op.ReduceMax if pooling == "max" else op.ReduceMean)(x, [1], keepdims=0)
    wide = idioms.widened(op, x)
    shares = op.Unsqueeze(idioms.cast(op, op(inputs[exporters.MASK]), wide), [2])
    if pooling == "max":
        return idioms.cast(op, op.ReduceMax(op.Where(shares > 0, wide, -1e9), [1], keepdims=0), x)
    if pooling == "last":  # on whichever side the padding is
        shares *= idioms.cast(op, op.CumSum(shares, 1, exclusive=1, reverse=1) < 1, shares)
    total, count = (op.ReduceSum(terms, [1], keepdims=0) for terms in (wide * shares, shares))
    return idioms.cast(op, total / op.Max(count, 1), x)


def unit(op: Builder, vectors: Expr) -> Expr:
    return vectors / op.Sqrt(op.Max(op.ReduceSum(vectors * vectors, [-1]), 1e-24))
