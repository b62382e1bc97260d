"""Pooling."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.registry import without
from acdc.passes.decompositions.rules.elements import element_type, is_float, select
from acdc.passes.decompositions.rules.sliding import Settings, Sliding, pad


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


def _sliding(op: Builder, x: Expr, settings: Settings) -> Sliding:
    return Sliding.of(
        op, idioms.extents(op, x)[2:], settings["kernel_shape"], settings, is_pool=True
    )


def _lowest(x: Expr) -> float:
    return -math.inf if is_float(x) else int(element_type(x).min)


def _pooled(window: Sliding, padded: Expr, join: Callable[[Expr, Expr], Expr]) -> Expr:
    for axis in range(len(window.kernel)):
        padded = reduce(join, window.taps(padded, axis))
    return padded


def _unpadded(settings: Settings) -> Settings:
    return {name: settings[name] for name in ("kernel_shape", "strides", "dilations")}


@without("MaxPool", "auto_pad", "ceil_mode", "pads")
def padded_max_pool(op: Builder, x: Expr, **settings: Any) -> Results:
    return op.MaxPool(_sliding(op, x, settings).padded(x, _lowest(x)), **_unpadded(settings))


@decomposition("MaxPool")
def max_pool(op: Builder, x: Expr, *, outputs: int, storage_order: int, **settings: Any) -> Results:
    window = _sliding(op, x, settings)
    best = window.padded(x, _lowest(x))
    if outputs == 1:
        return _pooled(window, best, op.Max)
    order = [0, 1, *reversed(window.axes)] if storage_order else list(range(x.rank))
    numbers = idioms.element_numbers(op, op([idioms.extent(op, x, axis) for axis in order]))
    places = window.padded(idioms.transpose(op, numbers, order), -1)
    for axis in reversed(range(len(window.kernel))):  # so that the first of equals wins
        (best, places), *rivals = zip(
            window.taps(best, axis), window.taps(places, axis), strict=True
        )
        for rival, place in rivals:
            wins = op.Or(rival > best, places < 0)
            best, places = select(op, wins, rival, best), op.Where(wins, place, places)
    return best, places


def _divisors(op: Builder, x: Expr, window: Sliding, counts_pads: int) -> Expr:
    """How many elements each window averages. What rounding up adds never counts."""
    ones = idioms.filled(op, [1, 1, *window.sizes], 1, x)
    rest = [tight - after for tight, after in zip(window.tight_after, window.after, strict=True)]
    asked = pad(op, ones, window.before, window.after, float(counts_pads))
    return _pooled(window, pad(op, asked, [0] * len(rest), rest), Expr.__add__)


@without("AveragePool", "auto_pad", "ceil_mode", "count_include_pad", "pads")
def padded_average_pool(
    op: Builder, x: Expr, *, count_include_pad: int, **settings: Any
) -> Results:
    window = _sliding(op, x, settings)
    means = op.AveragePool(window.padded(x), **_unpadded(settings))
    return means * (math.prod(window.kernel) / _divisors(op, x, window, count_include_pad))


@decomposition("AveragePool")
def average_pool(op: Builder, x: Expr, *, count_include_pad: int, **settings: Any) -> Results:
    window, wide = _sliding(op, x, settings), idioms.widened(op, x)
    sums = _pooled(window, window.padded(wide), Expr.__add__)
    return idioms.cast(op, sums / _divisors(op, wide, window, count_include_pad), x)


@decomposition("LpPool")
def lp_pool(op: Builder, x: Expr, *, p: int, **settings: Any) -> Results:
    window, wide = _sliding(op, x, settings), op.Abs(idioms.widened(op, x))
    sums = _pooled(window, window.padded(op.Pow(wide, op(p, wide))), Expr.__add__)
    return idioms.cast(op, op.Pow(sums, op(1 / p, wide)), x)


@decomposition("MaxUnpool")
def max_unpool(
    op: Builder, x: Expr, indices: Expr, shape: Expr | None = None, **settings: Any
) -> Results:
    if shape is None:
        batch, channels, *sizes = idioms.extents(op, x)
        rank, pads = len(sizes), settings["pads"] or [0] * 2 * len(sizes)
        steps = zip(sizes, settings["strides"] or [1] * rank, settings["kernel_shape"], strict=True)
        grown = [(n - 1) * s + k - sum(pads[axis::rank]) for axis, (n, s, k) in enumerate(steps)]
        shape = op([batch, channels, *grown])
    zeros = idioms.filled(op, op.ReduceProd(shape), 0, x)
    flat = op.ScatterElements(zeros, op.Reshape(indices, [-1]), op.Reshape(x, [-1]))
    return idioms.reshape(op, flat, shape)
