"""Reductions, and running sums and products."""

import math
from typing import Any

import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.doubling import doubling, shifted
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import fallback
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.elements import (
    is_float,
    mirrored,
    require_float,
)
from acdc.passes.decompositions.rules.indexing import coordinates
from acdc.passes.decompositions.rules.layout import entries


@decomposition("CumProd")
def cumprod(op: Builder, x: Expr, axis: Expr, *, exclusive: int, reverse: int) -> Results:
    products = running_product(
        op, idioms.widened(op, x), idioms.as_extent(op, axis), exclusive, reverse
    )
    return idioms.cast(op, products, x)


def running_product(
    op: Builder, x: Expr, axis: idioms.Extent, exclusive: int, reverse: int
) -> Expr:
    """A running product without division, so that all its derivatives are right at zeros."""

    def step(distance: idioms.Extent, t: Expr) -> list[Expr]:
        return [t * shifted(op, t, axis, distance, reverse, 1)]

    start = shifted(op, x, axis, 1, reverse, 1) if exclusive else x
    return doubling(op, idioms.extent(op, x, axis), step, [start])[0]


@decomposition("CumSum")
def cumsum(op: Builder, x: Expr, axis: Expr, *, exclusive: int, reverse: int) -> Results:
    """Sums by doubling. A product with a triangle of ones would spread an infinity backwards."""
    wide, along = idioms.widened(op, x), idioms.as_extent(op, axis)

    def step(distance: idioms.Extent, t: Expr) -> list[Expr]:
        return [t + shifted(op, t, along, distance, reverse, 0)]

    start = shifted(op, wide, along, 1, reverse, 0) if exclusive else wide
    return idioms.cast(op, doubling(op, idioms.extent(op, x, along), step, [start])[0], x)


@decomposition("LogCumSumExp")
def log_cumsum_exp(op: Builder, x: Expr, *, axis: int) -> Results:
    """Adds in pairs, each with its own shift: one for the whole axis would lose the early sums."""

    def step(distance: idioms.Extent, t: Expr) -> list[Expr]:
        earlier = shifted(op, t, axis, distance, 0, -math.inf)
        shift = _finite_or_zero(op, op.Max(t, earlier))
        return [op.Log(op.Exp(t - shift) + op.Exp(earlier - shift)) + shift]

    sums = doubling(op, idioms.extent(op, x, axis), step, [idioms.widened(op, x)])
    return idioms.cast(op, sums[0], x)


def _finite_or_zero(op: Builder, x: Expr) -> Expr:
    return op.Where(op.Abs(x) < math.inf, x, 0)


def _real(op: Builder, x: Expr) -> Expr:
    """Casts `x` to a type that has roots and logarithms."""
    return idioms.widened(op, x) if is_float(x) else idioms.cast(op, x, ir.DataType.DOUBLE)


@decomposition("ReduceL1")
def reduce_l1(op: Builder, x: Expr, axes: Expr | None = None, **settings: Any) -> Results:
    return idioms.cast(op, op.ReduceSum(op.Abs(idioms.widened(op, x)), axes, **settings), x)


@decomposition("ReduceSumSquare")
def reduce_sum_square(op: Builder, x: Expr, axes: Expr | None = None, **settings: Any) -> Results:
    wide = idioms.widened(op, x)
    return idioms.cast(op, op.ReduceSum(wide * wide, axes, **settings), x)


@decomposition("ReduceL2")
def reduce_l2(op: Builder, x: Expr, axes: Expr | None = None, **settings: Any) -> Results:
    wide = _real(op, x)
    return idioms.cast(op, op.Sqrt(op.ReduceSum(wide * wide, axes, **settings)), x)


@decomposition("ReduceLogSum")
def reduce_log_sum(op: Builder, x: Expr, axes: Expr | None = None, **settings: Any) -> Results:
    return idioms.cast(op, op.Log(op.ReduceSum(_real(op, x), axes, **settings)), x)


@decomposition("ReduceLogSumExp")
def reduce_log_sum_exp(op: Builder, x: Expr, axes: Expr | None = None, **settings: Any) -> Results:
    wide = _real(op, x)
    shift = _finite_or_zero(
        op, op.ReduceMax(wide, axes, noop_with_empty_axes=settings["noop_with_empty_axes"])
    )
    rest = op.Log(op.ReduceSum(op.Exp(wide - shift), axes, **settings))
    return idioms.cast(op, rest + idioms.reshape_like(op, shift, rest), x)


def _count(op: Builder, x: Expr, axes: Expr | None, reduced: Expr) -> Expr:
    """How many elements of `x` go into each of `reduced`, or 1 if there are none."""
    before, after = x.fact.static_shape, reduced.fact.static_shape
    if before is not None and after is not None:
        return op(max(math.prod(before) // max(math.prod(after), 1), 1), reduced)
    if axes is not None and (known := axes.fact.integers):
        count = idioms.volume(idioms.extent(op, x, axis) for axis in known)
        if isinstance(count, int):
            return op(max(count, 1), reduced)
    return idioms.cast(op, op.Max(op.Size(x) / op.Max(op.Size(reduced), 1), 1), reduced)


@decomposition("ReduceMean")
def reduce_mean(op: Builder, x: Expr, axes: Expr | None = None, **settings: Any) -> Results:
    wide = idioms.widened(op, x) if is_float(x) else idioms.cast(op, x, idioms.INT64)
    total = op.ReduceSum(wide, axes, **settings)
    return idioms.cast(op, total / _count(op, x, axes, total), x)


@decomposition("ReduceSum")
def sum_by_matmul(
    op: Builder, x: Expr, axes: Expr | None = None, *, keepdims: int, noop_with_empty_axes: int
) -> Results:
    named = [] if axes is None else idioms.integers(axes, "axes")
    if not named and noop_with_empty_axes:
        return x
    summed = sorted({axis % x.rank for axis in named} or range(x.rank))
    kept = [axis for axis in range(x.rank) if axis not in summed]
    total = idioms.transpose(op, idioms.widened(op, x), kept + summed)
    for axis in reversed(summed):
        column = idioms.filled(op, [idioms.extent(op, x, axis), 1], 1, total)
        total = op.Squeeze(total @ column, [-1])
    return idioms.cast(op, op.Unsqueeze(total, summed) if keepdims and summed else total, x)


@fallback("ReduceSum")
def sum_by_mean(op: Builder, x: Expr, axes: Expr | None = None, **settings: Any) -> Results:
    require_float(x)
    mean = op.ReduceMean(idioms.widened(op, x), axes, **settings)
    return idioms.cast(op, mean * _count(op, x, axes, mean), x)


@decomposition("ReduceMin")
def reduce_min(op: Builder, x: Expr, axes: Expr | None = None, **settings: Any) -> Results:
    return mirrored(op, op.ReduceMax(mirrored(op, x), axes, **settings))


@decomposition("ReduceMax")
def reduce_max(op: Builder, x: Expr, axes: Expr | None = None, **settings: Any) -> Results:
    return mirrored(op, op.ReduceMin(mirrored(op, x), axes, **settings))


@decomposition("ArgMin")
def argmin(op: Builder, x: Expr, *, axis: int, keepdims: int, select_last_index: int) -> Results:
    return op.ArgMax(
        mirrored(op, x), axis=axis, keepdims=keepdims, select_last_index=select_last_index
    )


@decomposition("ArgMax")
def argmax(op: Builder, x: Expr, *, axis: int, keepdims: int, select_last_index: int) -> Results:
    return op.ArgMin(
        mirrored(op, x), axis=axis, keepdims=keepdims, select_last_index=select_last_index
    )


@fallback("ArgMax")
def argmax_by_comparison(
    op: Builder, x: Expr, *, axis: int, keepdims: int, select_last_index: int
) -> Results:
    """Finds the first or last index that is not below the maximum. A NaN leaves one too."""
    wide, places = idioms.widened(op, x), coordinates(op, x, axis)
    is_below = wide < op.ReduceMax(wide, [axis])
    if select_last_index:
        return op.ReduceMax(op.Where(is_below, 0, places), [axis], keepdims=keepdims)
    last = op(idioms.extent(op, x, axis) - 1)
    return op.ReduceMin(op.Where(is_below, last, places), [axis], keepdims=keepdims)


@decomposition("ReduceProd")
def reduce_prod(
    op: Builder, x: Expr, axes: Expr | None = None, *, keepdims: int, noop_with_empty_axes: int
) -> Results:
    """Takes the last of the running products, after a 1 that stands for an empty axis."""
    if not isinstance(count := 0 if axes is None else axes.shape[0], int):
        raise Error("the number of its axes is not known")
    named = [] if axes is None else entries(op, axes, count)
    y = idioms.widened(op, x)
    for axis in named or range(x.rank * (not noop_with_empty_axes)):
        products = running_product(op, idioms.pad_axis(op, y, axis, 1, 0, 1), axis, 0, 0)
        y = op.Slice(products, [-1], [idioms.END], [axis])
    if not keepdims and (named or not noop_with_empty_axes):
        y = op.Squeeze(y, axes if named else None)
    return idioms.cast(op, y, x)
