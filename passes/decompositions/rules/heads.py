"""What all attention ops share. Tensors have the axes batch, head, position and feature."""

import math
from typing import NamedTuple

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import Extent, divided

HEADS, POSITIONS, FEATURES = 1, 2, 3


class Attended(NamedTuple):
    y: Expr
    # The scores at each stage, in float32 at least.
    products: Expr
    capped: Expr
    biased: Expr
    weights: Expr


def attend(
    op: Builder,
    q: Expr,
    k: Expr,
    v: Expr,
    bias: Expr | None,
    scale: float | None,
    softcap: float | None = None,
    sinks: Expr | None = None,
    floor: float = -math.inf,
) -> Attended:
    """Scaled dot-product attention. A query whose bias is nowhere above `floor` gets zeros.

    `sinks` has one more score for each head, which takes its share of the weight and adds nothing.
    """
    queries, keys, values = (idioms.widened(op, x) for x in (q, k, v))
    queries *= scale or inverse_root(op, idioms.extent(op, q, FEATURES), queries)
    products = _by_group(op, queries, idioms.swap_axes(op, keys, POSITIONS, FEATURES))
    capped = op.Tanh(products / softcap) * softcap if softcap else products
    if bias is None:
        weights = _softmax(op, capped, sinks)
        y = _by_group(op, weights, values)
        return Attended(idioms.cast(op, y, q), products, capped, capped, weights)
    # Such rows are mended in the bias and in the result, which are smaller than the scores.
    is_blind = op.LessOrEqual(op.ReduceMax(bias, [-1]), floor)
    sees = idioms.cast(op, op.Not(is_blind), products)
    weights = _softmax(op, capped + op.Where(is_blind, 0, bias), sinks)
    y = _by_group(op, weights, values) * sees
    return Attended(idioms.cast(op, y, q), products, capped, capped + bias, weights * sees)


def inverse_root(op: Builder, size: Extent, like: Expr) -> float | Expr:
    return size**-0.5 if isinstance(size, int) else 1.0 / op.Sqrt(idioms.cast(op, size, like))


def _by_group(op: Builder, a: Expr, b: Expr) -> Expr:
    """Computes `a @ b` where adjacent heads of `a` share one of `b`, by stacking their rows."""
    if a.shape[HEADS] == b.shape[HEADS]:
        return a @ b
    batch, heads, rows, inner = idioms.extents(op, a)
    groups = idioms.extent(op, b, HEADS)
    stacked = idioms.reshape(op, a, [batch, groups, divided(heads, groups) * rows, inner])
    return idioms.reshape(op, stacked @ b, [batch, heads, rows, idioms.extent(op, b, FEATURES)])


def _softmax(op: Builder, scores: Expr, sinks: Expr | None) -> Expr:
    if sinks is None:
        return op.Softmax(scores, axis=-1)
    *outer, keys = idioms.extents(op, scores)
    column = op.Expand(op.Reshape(idioms.cast(op, sinks, scores), [-1, 1, 1]), [*outer, 1])
    weights = op.Softmax(op.Concat(scores, column, axis=-1), axis=-1)
    return op.Split(weights, [keys, 1], axis=-1, outputs=2)[0]


def split_heads(op: Builder, x: Expr, heads: Extent) -> Expr:
    """Splits [batch, position, features] into heads, unless it has four axes already."""
    if x.rank == 4:
        return x
    batch, length, width = idioms.extents(op, x)
    by_position = idioms.reshape(op, x, [batch, length, heads, divided(width, heads)])
    return idioms.swap_axes(op, by_position, HEADS, POSITIONS)


def merge_heads(op: Builder, x: Expr) -> Expr:
    batch, heads, length, width = idioms.extents(op, x)
    by_position = idioms.swap_axes(op, x, HEADS, POSITIONS)
    return idioms.reshape(op, by_position, [batch, length, heads * width])


def after(op: Builder, past: Expr | None, x: Expr) -> Expr:
    return x if past is None else op.Concat(past, x, axis=POSITIONS)


def places(op: Builder, x: Expr) -> Expr:
    """The positions of `x`, as a row."""
    return idioms.positions(op, idioms.extent(op, x, POSITIONS))


def per_batch(op: Builder, numbers: Expr) -> Expr:
    """An integer for each batch entry, shaped to broadcast against the scores."""
    return op.Reshape(idioms.cast(op, numbers, idioms.INT64), [-1, 1, 1, 1])


def no_bias(op: Builder, like: Expr) -> Expr:
    return op(0, idioms.widened(op, like))


def hiding(op: Builder, hidden: Expr, like: Expr, fill: float = -math.inf) -> Expr:
    """The bias that takes the `hidden` keys away from the queries `like`."""
    return op.Where(hidden, fill, no_bias(op, like))


def write_rows(op: Builder, cache: Expr, update: Expr, rows: Expr, axis: int) -> Expr:
    """Writes `update` into `cache` at the positions `rows[b]` of an axis, in batch entry b."""
    sizes, count = idioms.extents(op, cache), idioms.extent(op, update, axis)
    leading, rest = idioms.volume(sizes[:axis]), sizes[axis + 1 :]
    starts = idioms.positions(op, leading) * sizes[axis]
    by_batch = idioms.reshape(op, starts, [sizes[0], idioms.volume(sizes[1:axis]), 1])
    at = idioms.reshape(op, by_batch + op.Unsqueeze(rows, [1]), [leading * count, 1])
    table = idioms.reshape(op, cache, [leading * sizes[axis], *rest])
    written = op.ScatterND(table, at, idioms.reshape(op, update, [leading * count, *rest]))
    return idioms.reshape(op, written, sizes)


def rotate(op: Builder, x: Expr, cos: Expr, sin: Expr, interleaved: int | None) -> Expr:
    """Turn the leading pairs of features. The angles have the axes batch, position and pair."""
    *outer, width = idioms.extents(op, x)
    pairs = idioms.extent(op, cos, -1)
    rest = width - pairs * 2
    is_whole = isinstance(rest, int) and rest == 0
    turning, still = (x, x) if is_whole else op.Split(x, [pairs * 2, rest], axis=-1, outputs=2)
    if interleaved:
        turning = idioms.reshape(op, turning, [*outer, pairs, 2])
    added_axes, part = ([HEADS, -1], 1) if interleaved else ([HEADS], pairs)
    cos, sin = op.Unsqueeze(cos, added_axes), op.Unsqueeze(sin, added_axes)
    a, b = op.Split(turning, [part, part], axis=-1, outputs=2)
    turned = op.Concat(a * cos - b * sin, a * sin + b * cos, axis=-1)
    if interleaved:
        turned = idioms.reshape(op, turned, [*outer, pairs * 2])
    return turned if is_whole else op.Concat(turned, still, axis=-1)
