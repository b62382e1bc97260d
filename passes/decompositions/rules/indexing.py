"""Ops that pick elements by their position."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.build.idioms import INT64, Extent
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import fallback
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.elements import (
    element_type,
    is_float,
    select,
)

_LONGEST_STORED_RANGE = 2**16


def along(op: Builder, vector: Expr, axis: int, rank: int) -> Expr:
    """A vector, shaped to lie along one axis of a tensor of that rank."""
    after = rank - 1 - axis % rank
    return op.Unsqueeze(vector, list(range(1, after + 1))) if after else vector


def coordinates(op: Builder, x: Expr, axis: int) -> Expr:
    """Each element's position along an axis, shaped to broadcast against `x`."""
    trailing = -axis if axis < 0 else x.rank - axis
    return along(op, idioms.positions(op, idioms.extent(op, x, axis)), 0, trailing)


def _from_start(op: Builder, indices: Expr, size: idioms.Extent) -> Expr:
    wide = idioms.cast(op, indices, idioms.INT64)
    return wide + idioms.cast(op, wide < 0, wide) * _scalar(op, size)


def _scalar(op: Builder, size: idioms.Extent) -> Expr:
    return op(size) if isinstance(size, int) else op.Squeeze(size, [0])


def _row_numbers(op: Builder, places: Sequence[Expr], sizes: Sequence[idioms.Extent]) -> Expr:
    total = places[0]
    for place, size in zip(places[1:], sizes[1:], strict=True):
        total = total * _scalar(op, size) + place
    return total


@decomposition("GatherElements")
def gather_elements(op: Builder, x: Expr, indices: Expr, *, axis: int) -> Results:
    sizes = idioms.extents(op, x)
    places = [coordinates(op, indices, a - x.rank) for a in range(x.rank)]
    places[axis] = _from_start(op, indices, sizes[axis])
    return op.Gather(op.Reshape(x, [-1]), _row_numbers(op, places, sizes))


@decomposition("GatherND")
def gather_nd(op: Builder, x: Expr, indices: Expr, *, batch_dims: int) -> Results:
    depth, sizes = indices.shape[-1], idioms.extents(op, x)
    if not isinstance(depth, int):
        raise Error("the last size of its indices is not known")
    picked = [op.Gather(indices, i, axis=-1) for i in range(depth)]
    places = [coordinates(op, picked[0], axis) for axis in range(batch_dims)]
    places += (_from_start(op, i, n) for i, n in zip(picked, sizes[batch_dims:], strict=False))
    outer, inner = sizes[: len(places)], sizes[len(places) :]
    rows = idioms.reshape(op, x, [idioms.volume(outer), *inner])
    return op.Gather(rows, _row_numbers(op, places, outer))


@decomposition("ReverseSequence")
def reverse_sequence(
    op: Builder, x: Expr, lengths: Expr, *, batch_axis: int, time_axis: int
) -> Results:
    times, ends = coordinates(op, x, time_axis), along(op, lengths, batch_axis, x.rank)
    sources = op.Where(times < ends, ends - 1 - times, times)
    return op.GatherElements(x, op.Expand(sources, idioms.shape_of(op, x)), axis=time_axis)


@decomposition("Trilu", "com.microsoft::Trilu")
def trilu(op: Builder, x: Expr, k: Expr | None = None, *, upper: int) -> Results:
    diagonal = coordinates(op, x, -2) if k is None else coordinates(op, x, -2) + k
    columns = coordinates(op, x, -1)
    return select(op, columns < diagonal if upper else columns > diagonal, op(0, x), x)


@decomposition("EyeLike")
def eye_like(op: Builder, x: Expr, *, k: int, dtype: int | None) -> Results:
    on_diagonal = op.Equal(coordinates(op, x, -2) + k, coordinates(op, x, -1))
    return idioms.cast(op, on_diagonal, x if dtype is None else ir.DataType(dtype))


@decomposition("OneHot")
def one_hot(op: Builder, indices: Expr, depth: Expr, values: Expr, *, axis: int) -> Results:
    count = idioms.as_extent(op, depth)
    classes = along(op, idioms.positions(op, count), axis, indices.rank + 1)
    chosen = op.Unsqueeze(_from_start(op, indices, count), [axis % (indices.rank + 1)])
    return op.Gather(values, idioms.cast(op, op.Equal(chosen, classes), idioms.INT64))


@decomposition("Hardmax")
def hardmax(op: Builder, x: Expr, *, axis: int) -> Results:
    return idioms.cast(op, op.Equal(op.ArgMax(x, axis=axis), coordinates(op, x, axis)), x)


@decomposition("Range")
def known_range(op: Builder, start: Expr, limit: Expr, delta: Expr) -> Results:
    if is_float(start):
        raise Error("that is for integers")
    bounds = [idioms.integers(x, "bounds")[0] for x in (start, limit, delta)]
    if not bounds[2] or len(range(*bounds)) > _LONGEST_STORED_RANGE:
        raise Error("it is too long to store")
    return op(np.array(range(*bounds)), start)


@fallback("Range")
def range_by_cumsum(op: Builder, start: Expr, limit: Expr, delta: Expr) -> Results:
    first, end, step = (idioms.cast(op, x, ir.DataType.DOUBLE) for x in (start, limit, delta))
    if is_float(start):
        count = idioms.cast(op, op.Ceil((end - first) / step), idioms.INT64)
    else:
        first, end, step = (idioms.cast(op, x, idioms.INT64) for x in (start, limit, delta))
        count = (end - first + step - op.Sign(step)) / step
    ones = idioms.filled(op, op.Reshape(op.Max(count, 0), [1]), 1, step)
    return idioms.cast(op, op.CumSum(ones, 0, exclusive=1) * step + first, start)


@decomposition("Gather")
def gather_by_slices(op: Builder, x: Expr, indices: Expr, *, axis: int) -> Results:
    picks = idioms.integers(indices, "indices")
    if not picks or indices.rank > 1:
        raise Error("that is for one index, or a few")
    runs = [[picks[0]]]
    for last, pick in pairwise(picks):
        runs += [[*runs.pop(), pick]] if pick == last + 1 and pick else [[pick]]
    parts = [op.Slice(x, [run[0]], [run[-1] + 1 or idioms.END], [axis]) for run in runs]
    joined = op.Concat(*parts, axis=axis) if len(parts) > 1 else parts[0]
    return joined if indices.rank else op.Squeeze(joined, [axis])


@fallback("Gather")
def gather_by_elements(op: Builder, x: Expr, indices: Expr, *, axis: int) -> Results:
    sizes, axis = _sizes(op, x), axis % x.rank
    picks = _sizes(op, indices)
    before, after = idioms.volume(sizes[:axis]), idioms.volume(sizes[axis + 1 :])
    each = op.Expand(op.Reshape(indices, [-1, 1]), [before, idioms.volume(picks), after])
    picked = op.GatherElements(idioms.reshape(op, x, [before, sizes[axis], after]), each, axis=1)
    return idioms.reshape(op, picked, op([*sizes[:axis], *picks, *sizes[axis + 1 :]], INT64))


def _sizes(op: Builder, x: Expr) -> list[Extent]:
    """The sizes of `x`, computed without a Gather."""
    return [
        n if isinstance(n, int) else op.Slice(op.Shape(x), [a], [a + 1])
        for a, n in enumerate(x.shape)
    ]


@decomposition("Slice")
def slice_by_gather(
    op: Builder,
    x: Expr,
    starts: Expr,
    ends: Expr,
    axes: Expr | None = None,
    steps: Expr | None = None,
) -> Results:
    if not isinstance(count := starts.shape[0], int):
        raise Error("the number of its axes is not known")
    named = (
        op(list(range(count)), INT64)
        if axes is None
        else op.Mod(idioms.cast(op, axes, INT64), x.rank)
    )
    sizes = idioms.shape_of(op, x)

    def for_all_axes(given: Expr | None, others: Expr) -> Expr:
        return (
            others
            if given is None
            else idioms.with_entries(op, others, named, idioms.cast(op, given, INT64))
        )

    def bound(given: Expr, least: Expr) -> Expr:
        return op.Min(op.Max(op.Where(given < 0, given + sizes, given), least), sizes + lowest)

    strides = for_all_axes(steps, op([1] * x.rank))
    lowest = op.Min(op.Sign(strides), 0)
    first = bound(for_all_axes(starts, op([0] * x.rank)), op(0))
    last = bound(for_all_axes(ends, sizes), lowest)
    for axis in named.fact.integers or range(x.rank):
        x = op.Gather(x, op.Range(*(op.Gather(t, axis) for t in (first, last, strides))), axis=axis)
    return x


@decomposition("Compress")
def compress(op: Builder, x: Expr, condition: Expr, *, axis: int | None) -> Results:
    whole = op.Reshape(x, [-1]) if axis is None else x
    within = op.Slice(condition, [0], [idioms.extent(op, whole, axis or 0)])
    return op.Gather(whole, op.Squeeze(op.NonZero(within), [0]), axis=axis or 0)


@decomposition("NonZero")
def nonzero(op: Builder, x: Expr) -> Results:
    if not x.rank or element_type(x).is_string():
        raise Error("that is for numbers with an axis")
    sizes, is_set = idioms.extents(op, x), op.Reshape(idioms.cast(op, x, ir.DataType.BOOL), [-1])
    numbers = op.Compress(idioms.positions(op, idioms.volume(sizes)), is_set, axis=0)
    strides = op([idioms.volume(sizes[axis + 1 :]) for axis in range(x.rank)])
    stride, size = (op.Unsqueeze(op.Max(t, 1), [1]) for t in (strides, op(sizes)))
    return op.Mod(numbers / stride, size)
