"""Pooling."""

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.passes.decompositions.registry import register_decomposition as decomposition


@decomposition("GlobalAveragePool")
def global_average_pool(op: Builder, x: Expr) -> Results:
    return op.ReduceMean(x, list(range(2, x.rank)))


@decomposition("GlobalMaxPool")
def global_max_pool(op: Builder, x: Expr) -> Results:
    return op.ReduceMax(x, list(range(2, x.rank)))


@decomposition("LRN")
def local_response_norm(
    op: Builder, x: Expr, *, size: int, alpha: float, beta: float, bias: float
) -> Results:
    """Pools the squares along the channels, as if those were the rows of one image."""
    wide, (batch, channels, *image) = idioms.widened(op, x), idioms.extents(op, x)
    squares = idioms.reshape(op, wide * wide, [batch, 1, channels, idioms.volume(image)])
    pads = [(size - 1) // 2, 0, size // 2, 0]
    means = op.AveragePool(squares, kernel_shape=[size, 1], pads=pads, count_include_pad=1)
    divisor = idioms.reshape_like(op, means, x) * alpha + bias
    return idioms.cast(op, wide * op.Pow(divisor, -beta), x)


@decomposition("GlobalLpPool")
def global_lp_pool(op: Builder, x: Expr, *, p: int) -> Results:
    wide = op.Abs(idioms.widened(op, x))
    total = op.ReduceSum(op.Pow(wide, op(p, wide)), list(range(2, x.rank)))
    return idioms.cast(op, op.Pow(total, op(1 / p, wide)), x)
