"""Gradients of reductions. Tied extremes share the gradient, as in PyTorch's `amax`."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.doubling import doubling, shifted
from acdc.ir.build.expr import Expr
from acdc.ir.shapes.sizes import product, quotient
from acdc.passes.decompositions.rules.reductions import running_product
from acdc.passes.gradients.registry import Gradients
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.gradients.rules.elementwise import only_where

Total = Callable[[Expr], Expr]
Formula = Callable[[Builder, Expr, Expr, Expr, Total], Expr]


def _reduction(*op_names: str) -> Callable[[Formula], Formula]:
    """Registers a formula that sees `g` and `y` with the reduced axes kept, and sums by `total`."""

    def register(formula: Formula) -> Formula:
        @vjp(*op_names)
        def rule(
            op: Builder, g: Expr, y: Expr, x: Expr, axes: Expr | None = None, **settings: Any
        ) -> Gradients:
            g, y = (_with_axes(op, t, axes, settings["keepdims"]) for t in (g, y))

            def total(t: Expr) -> Expr:
                noop = settings["noop_with_empty_axes"]
                return op.ReduceSum(t, axes, noop_with_empty_axes=noop)

            return formula(op, g, y, x, total)

        return formula

    return register


def _with_axes(op: Builder, t: Expr, axes: Expr | None, keepdims: int) -> Expr:
    if axes is None or keepdims:
        return t
    return type(t)(op, op.Unsqueeze(t, axes).value)  # a masked gradient stays one


def _mean(op: Builder, g: Expr, y: Expr, x: Expr) -> Expr:
    sizes = x.fact.shape, y.fact.shape
    count = None if None in sizes else quotient(product(x.shape), product(y.shape))
    wide = idioms.widened(op, g)
    if isinstance(count, int):
        share = wide * (1 / max(count, 1))
    else:
        share = wide / idioms.cast(op, op.Size(x) / op.Max(op.Size(y), 1), wide)
    return idioms.expand_like(op, idioms.cast(op, share, g), x)


@_reduction("ReduceSum")
def reduce_sum(op: Builder, g: Expr, y: Expr, x: Expr, total: Total) -> Expr:
    return idioms.expand_like(op, g, x)


@_reduction("ReduceMean")
def reduce_mean(op: Builder, g: Expr, y: Expr, x: Expr, total: Total) -> Expr:
    return _mean(op, g, y, x)


@vjp("GlobalAveragePool")
def global_average_pool(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return _mean(op, g, y, x)


@_reduction("ReduceMax", "ReduceMin")
def reduce_extreme(op: Builder, g: Expr, y: Expr, x: Expr, total: Total) -> Expr:
    winners = op.Equal(x, y)
    return only_where(op, winners, g / total(idioms.cast(op, winners, g)))


@_reduction("ReduceSumSquare")
def reduce_sum_square(op: Builder, g: Expr, y: Expr, x: Expr, total: Total) -> Expr:
    return x * (g * 2)


@_reduction("ReduceL1")
def reduce_l1(op: Builder, g: Expr, y: Expr, x: Expr, total: Total) -> Expr:
    return g * op.Sign(x)


@_reduction("ReduceL2")
def reduce_l2(op: Builder, g: Expr, y: Expr, x: Expr, total: Total) -> Expr:
    return x * (g / op.Where(y > 0, y, 1))  # zero at the zero vector


@_reduction("ReduceLogSum")
def reduce_log_sum(op: Builder, g: Expr, y: Expr, x: Expr, total: Total) -> Expr:
    return idioms.expand_like(op, g / total(x), x)


@_reduction("ReduceLogSumExp")
def reduce_log_sum_exp(op: Builder, g: Expr, y: Expr, x: Expr, total: Total) -> Expr:
    wide, peak = idioms.widened(op, x), idioms.widened(op, y)
    is_masked = op.Equal(peak, -math.inf)
    weights = op.Exp(wide - op.Where(is_masked, 0, peak))
    # They sum to 1 only as far as `y` is exact, which it is not for large values.
    return g * idioms.cast(op, weights / op.Where(is_masked, 1, total(weights)), g)


@vjp("ReduceProd")
def reduce_prod(
    op: Builder,
    g: Expr,
    y: Expr,
    x: Expr,
    axes: Expr | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int,
) -> Gradients:
    along = [] if axes is None else axes.fact.integers
    if along == [] and noop_with_empty_axes:
        return g
    wide = idioms.widened(op, x)
    if along:
        others = _product_of_others(op, wide, along)
    elif along is not None:
        others = _product_of_others(op, op.Reshape(wide, [-1]), [0])
    else:  # each axis is split into what stays of it and what is reduced, one of which is 1
        kept = op.Shape(op.ReduceSum(x, axes, noop_with_empty_axes=noop_with_empty_axes))
        pairs = [op.Unsqueeze(sizes, [1]) for sizes in (kept, op.Shape(x) / op.Max(kept, 1))]
        split = idioms.reshape(op, wide, op.Reshape(op.Concat(*pairs, axis=1), [2 * x.rank]))
        others = _product_of_others(op, split, range(1, 2 * x.rank, 2))
    slope = idioms.reshape_like(op, idioms.cast(op, others, x), x)
    return _with_axes(op, g, axes, keepdims) * slope


def _product_of_others(op: Builder, x: Expr, axes: Iterable[int]) -> Expr:
    """The product of all elements but each, without `y / x`, which fails at zero."""
    others = op(1, x)
    for axis in axes:
        before, after = (running_product(op, x, axis, True, reverse) for reverse in (False, True))
        others *= before * after
        x = op.ReduceProd(x, [axis])
    return others


@vjp("CumSum")
def cumsum(
    op: Builder, g: Expr, y: Expr, x: Expr, axis: Expr, *, exclusive: int, reverse: int
) -> Gradients:
    return op.CumSum(g, axis, exclusive=exclusive, reverse=not reverse)


@vjp("CumProd")
def cumprod(
    op: Builder, g: Expr, y: Expr, x: Expr, axis: Expr, *, exclusive: int, reverse: int
) -> Gradients:
    """The product before each element, times `s[i] = g[i] + x[i + 1] * s[i + 1]`: no division."""
    along = idioms.as_extent(op, axis)

    def later(t: Expr, distance: idioms.Extent) -> Expr:
        return shifted(op, t, along, distance, not reverse, 0)

    def step(distance: idioms.Extent, sums: Expr, factors: Expr) -> list[Expr]:
        return [sums + factors * later(sums, distance), factors * later(factors, distance)]

    pull = later(idioms.widened(op, g), 1) if exclusive else idioms.widened(op, g)
    sums, _ = doubling(
        op, idioms.extent(op, x, along), step, [pull, later(idioms.widened(op, x), 1)]
    )
    before = y if exclusive else shifted(op, y, along, 1, reverse, 1)
    return idioms.cast(op, idioms.widened(op, before) * sums, x)
