"""Gradients of the ops that pick elements: by index, by a condition, or by their values."""

from collections.abc import Sequence

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.passes.gradients.registry import Gradients, Outputs
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.gradients.rules.layout import by_position, put_back

_FEW_ROWS = 512
"""The most rows for which a product with a one-hot matrix is faster than a scatter."""


@vjp("Gather")
def gather(op: Builder, g: Expr, y: Expr, x: Expr, indices: Expr, *, axis: int) -> Gradients:
    if axis == 0 and x.fact.shape is not None:
        return _sum_into_rows(op, g, x, indices)
    if x.fact.shape is None or indices.fact.shape is None:
        return by_position(op, g, x, lambda at: op.Gather(at, indices, axis=axis))
    axis %= x.rank
    picked = range(axis, axis + indices.rank)
    rows = idioms.transpose(op, g, [*picked, *(a for a in range(g.rank) if a not in picked)])
    table = idioms.transpose(op, x, [axis, *range(axis), *range(axis + 1, x.rank)])
    summed = _sum_into_rows(op, rows, table, indices)
    return idioms.transpose(op, summed, [*range(1, axis + 1), 0, *range(axis + 1, x.rank)])


def _sum_into_rows(op: Builder, rows: Expr, table: Expr, indices: Expr) -> Expr:
    sizes = idioms.extents(op, table)
    count = sizes[0]
    if indices.fact.shape == ():
        at = op.Reshape(idioms.cast(op, indices, idioms.INT64), [1])
        return op.ScatterND(idioms.filled(op, sizes, 0, rows), at, rows)
    if isinstance(count, int) and 0 < count <= _FEW_ROWS:
        flat = op.Reshape(idioms.cast(op, indices, idioms.INT64), [-1])
        hits = op.Equal(op.Unsqueeze(idioms.positions(op, count), [1]), op.Mod(flat, count))
        matrix = idioms.as_matrix(op, rows, len(sizes) - 1)
        return idioms.reshape(op, idioms.cast(op, hits, rows) @ matrix, sizes)
    flat, matrix = (
        op.Reshape(idioms.cast(op, indices, idioms.INT64), [-1]),
        idioms.as_matrix(op, rows, len(sizes) - 1),
    )
    picks, width = idioms.extent(op, flat, 0), idioms.extent(op, matrix, 1)
    # One of the places that picked a row collects its sum. Each row then fetches that, or a last
    # row of zeros: the large result is written once, not twice.
    slots = op.ScatterElements(op.Expand([picks], [count]), flat, idioms.positions(op, picks))
    targets = idioms.expand_like(op, op.Unsqueeze(op.Gather(slots, flat), [1]), matrix)
    sums = idioms.add_at(op, idioms.filled(op, [picks + 1, width], 0, rows), targets, matrix, 0)
    return op.Gather(idioms.reshape(op, sums, [picks + 1, *sizes[1:]]), slots)


@vjp("GatherElements")
def gather_elements(
    op: Builder, g: Expr, y: Expr, x: Expr, indices: Expr, *, axis: int
) -> Gradients:
    return idioms.add_at(op, idioms.zeros_like(op, x), indices, g, axis)


@vjp("GatherND")
def gather_nd(
    op: Builder, g: Expr, y: Expr, x: Expr, indices: Expr, *, batch_dims: int
) -> Gradients:
    table, rows = as_table(op, x, indices, batch_dims)
    picked = as_rows(op, g, table, indices)
    sums = idioms.add_at(op, idioms.zeros_like(op, table), each_column(op, rows, picked), picked, 0)
    return idioms.reshape_like(op, sums, x)


def as_table(op: Builder, x: Expr, indices: Expr, batch_dims: int = 0) -> tuple[Expr, Expr]:
    """`x` as a matrix with a row for all that one index tuple names, and the rows of `indices`."""
    depth, shape = idioms.extent(op, indices, -1) + batch_dims, idioms.shape_of(op, x)
    outer, inner = op.Slice(shape, [0], [depth]), op.Slice(shape, [depth], [idioms.END])
    if isinstance(depth, int):
        table = op.Flatten(x, axis=depth)
    else:
        table = idioms.reshape(op, x, [op.ReduceProd(outer), op.ReduceProd(inner)])
    rows = op.GatherND(idioms.element_numbers(op, outer), indices, batch_dims=batch_dims)
    return table, op.Reshape(rows, [-1])


def as_rows(op: Builder, slices: Expr, table: Expr, indices: Expr) -> Expr:
    if indices.fact.shape is None:
        return op.Reshape(slices, [-1, idioms.extent(op, table, 1)])
    return op.Flatten(slices, axis=indices.rank - 1)


def each_column(op: Builder, rows: Expr, matrix: Expr) -> Expr:
    return idioms.expand_like(op, op.Unsqueeze(rows, [1]), matrix)


@vjp("Compress")
def compress(
    op: Builder, g: Expr, y: Expr, x: Expr, condition: Expr, *, axis: int | None
) -> Gradients:
    size = _length(op, x, axis)
    picked = op.Compress(idioms.positions(op, size), condition, axis=0)
    return idioms.reshape_like(op, put_back(op, g, picked, size, axis or 0), x)


@vjp("Unique")
def unique(op: Builder, g: Sequence[Expr], y: Outputs, x: Expr, *, axis: int | None) -> Gradients:
    """Of equal elements, the first takes the gradient."""
    return idioms.reshape_like(op, put_back(op, g[0], y[1], _length(op, x, axis), axis or 0), x)


def _length(op: Builder, x: Expr, axis: int | None) -> idioms.Extent:
    return idioms.as_extent(op, op.Size(x)) if axis is None else idioms.extent(op, x, axis)


@vjp("TopK")
def top_k(op: Builder, g: Sequence[Expr], y: Outputs, x: Expr, k: Expr, *, axis: int) -> Gradients:
    return op.ScatterElements(idioms.zeros_like(op, x), y[1], g[0], axis=axis)


@vjp("OneHot")
def one_hot(
    op: Builder, g: Expr, y: Expr, indices: Expr, depth: Expr, values: Expr, *, axis: int
) -> Gradients:
    hot = op.OneHot(indices, depth, op([0, 1], values), axis=axis)
    totals = [op.Reshape(op.ReduceSum(g * chosen), [1]) for chosen in (1 - hot, hot)]
    return None, None, op(totals)


@vjp("Range")
def range_(op: Builder, g: Expr, y: Expr, start: Expr, limit: Expr, delta: Expr) -> Gradients:
    wide = idioms.widened(op, g)
    steps = idioms.cast(op, idioms.positions(op, idioms.extent(op, y, 0)), wide)
    to_start, to_delta = (idioms.cast(op, op.ReduceSum(t), g) for t in (wide, wide * steps))
    return idioms.reshape_like(op, to_start, start), None, idioms.reshape_like(op, to_delta, delta)
