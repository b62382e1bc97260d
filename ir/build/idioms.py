"""Idioms that many rules need, each in the cheapest form that the proven shapes allow."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error

INT64 = ir.DataType.INT64
END = np.iinfo(np.int64).max
TUNED_FOR = "acdc.tuned_for"
_WIDE = 128
"""From this width on, a product with ones sums a matrix's rows faster than ReduceSum does."""

Extent = int | Expr
"""A size: a number where it is known, else a vector of one element."""


def shape_of(op: Builder, x: Expr) -> Expr:
    static = x.fact.static_shape
    return op.Shape(x) if static is None else op(static, INT64)


def as_extent(op: Builder, number: Expr) -> Extent:
    """Converts an input that holds one integer, such as an axis or a length, to an extent."""
    known = number.fact.integers
    return op.Reshape(cast(op, number, INT64), [1]) if known is None else known[0]


def extent(op: Builder, x: Expr, axis: Extent) -> Extent:
    size = None if x.fact.shape is None or isinstance(axis, Expr) else x.shape[axis]
    return size if isinstance(size, int) else op.Gather(op.Shape(x), [axis])


def extents(op: Builder, x: Expr) -> list[Extent]:
    return [extent(op, x, axis) for axis in range(x.rank)]


def volume(sizes: Iterable[Extent]) -> Extent:
    """The product of some sizes."""
    listed = list(sizes)
    total: Extent = math.prod(size for size in listed if isinstance(size, int))
    for size in listed:
        if isinstance(size, Expr):
            total = size if isinstance(total, int) and total == 1 else total * size
    return total


def divided(size: Extent, divisor: Extent) -> Extent:
    """Divides a size, rounding towards zero as Div does."""
    quotient = size / divisor
    return quotient if isinstance(quotient, Expr) else int(quotient)


def integers(x: Expr, what: str) -> list[int]:
    """The value of an input that a rule must know before the run."""
    known = x.fact.integers
    if known is None:
        raise Error(f"its {what} must be constant, but {x.value.name!r} is computed or fed.")
    return known


def same_shape(a: Expr, b: Expr) -> bool:
    return a.fact.shape is not None and a.fact.shape == b.fact.shape


def reshape(op: Builder, x: Expr, shape: Expr | Sequence[Extent]) -> Expr:
    """Reshapes to sizes that may be zero. Only a size known to be zero requires opset 14."""
    known = [] if isinstance(shape, Expr) else [n for n in shape if isinstance(n, int)]
    inferred = any(n < 0 for n in known)
    return op.Reshape(x, shape, allowzero=(op.opset >= 14 or 0 in known) and not inferred)


def reshape_like(op: Builder, x: Expr, model: Expr) -> Expr:
    return x if same_shape(x, model) else reshape(op, x, shape_of(op, model))


def expand_like(op: Builder, x: Expr, model: Expr) -> Expr:
    if 0 in (model.fact.static_shape or ()):  # onnxruntime would optimize such an Expand away
        return filled(op, shape_of(op, model), 0, x)
    return x if same_shape(x, model) else op.Expand(x, shape_of(op, model))


def cast(op: Builder, x: Expr, like: Expr | ir.DataType) -> Expr:
    dtype = like.dtype if isinstance(like, Expr) else like
    if dtype is None:
        return op.CastLike(x, like)
    return x if x.dtype == dtype else op.Cast(x, to=dtype)


def widened(op: Builder, x: Expr) -> Expr:
    """Casts a 16-bit float to float32: sums need the range, and some kernels the type."""
    narrow = x.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return cast(op, x, ir.DataType.FLOAT) if narrow else x


def filled(op: Builder, shape: Expr | Sequence[Extent], fill: float, like: Expr) -> Expr:
    if like.dtype is None or like.dtype == ir.DataType.BFLOAT16:
        return op.Expand(op(fill, like), shape)
    return op.ConstantOfShape(op(shape, INT64), value=np.full(1, fill, like.dtype.numpy()))


def zeros_like(op: Builder, x: Expr) -> Expr:
    return filled(op, shape_of(op, x), 0, x)


def scaled(x: Expr, factor: float) -> Expr:
    return x if factor == 1 else x * factor


def transpose(op: Builder, x: Expr, perm: Iterable[int]) -> Expr:
    order = list(perm)
    return x if order == sorted(order) else op.Transpose(x, perm=order)


def swap_axes(op: Builder, x: Expr, a: int, b: int) -> Expr:
    perm = list(range(x.rank))
    perm[a], perm[b] = perm[b], perm[a]
    return transpose(op, x, perm)


def move_axis(op: Builder, x: Expr, source: int, destination: int) -> Expr:
    if source == destination:
        return x
    perm = list(range(x.rank))
    perm.insert(destination % x.rank, perm.pop(source))
    return transpose(op, x, perm)


def flip(op: Builder, x: Expr, axis: int) -> Expr:
    return op.Slice(x, [-1], [-END], [axis], [-1])


def positions(op: Builder, count: Extent) -> Expr:
    """The vector 0, 1, ..., `count` - 1."""
    limit = op(count) if isinstance(count, int) else op.Squeeze(count, [0])
    return op.Range(0, limit, 1)


def element_numbers(op: Builder, shape: Expr) -> Expr:
    """A tensor of that shape, whose elements count up from 0."""
    return reshape(op, op.Range(0, op.ReduceProd(shape, keepdims=0), 1), shape)


def at_axis(op: Builder, x: Expr, axis: Extent, entry: Extent, others: int) -> Expr:
    """A vector with `entry` for one axis of `x`, and `others` for the rest."""
    if x.fact.shape is not None and isinstance(axis, int):
        return op([entry if a == axis % x.rank else others for a in range(x.rank)])
    rank = op.Shape(op.Shape(x)) if x.fact.shape is None else x.rank
    is_axis = op.Equal(positions(op, rank), op.Mod(op(axis), rank))
    return op.Where(is_axis, op(entry), others)


def pad_axis(
    op: Builder, x: Expr, axis: Extent, before: Extent, after: Extent, fill: float | None = None
) -> Expr:
    """Pad one axis, with zeros by default. A negative amount cuts."""
    pads = [at_axis(op, x, axis, amount, 0) for amount in (before, after)]
    return op.Pad(x, pads, fill)


def tuned_for(op: Builder) -> str | None:
    """The onnxruntime provider for whose kernels rules may emit longer but faster code."""
    provider: str | None = op.model.meta.get(TUNED_FOR, "cpu")
    return provider


def sum_to(op: Builder, g: Expr, x: Expr) -> Expr:
    """Undo a broadcast: sum `g` over the axes along which `x` was repeated to reach its shape."""
    if same_shape(g, x):
        return g
    if g.fact.shape is None or x.fact.shape is None:
        return _sum_to_unknown_rank(op, g, x)
    extra, symbols = g.rank - x.rank, op.shapes.symbols
    pairs = list(enumerate(zip(x.shape, g.shape[extra:], strict=True), extra))
    differing = [(axis, size) for axis, (size, full) in pairs if not symbols.absorbs(size, full)]
    certain = [*range(extra), *(axis for axis, size in differing if size == 1)]
    possible = [axis for axis, size in differing if size != 1]
    if possible and symbols.have_one_volume(g.shape, x.shape):
        return reshape_like(op, g, x)
    if possible:
        is_one = op.Equal(op.Gather(op.Shape(x), [axis - extra for axis in possible]), 1)
        axes = op.Concat(op(certain, INT64), op.Compress(possible, is_one, axis=0), axis=0)
        return reshape(op, op.ReduceSum(g, axes, noop_with_empty_axes=1), shape_of(op, x))
    if len(certain) == extra:
        width = x.shape[0] if x.rank == 1 else None
        is_wide = isinstance(width, int) and width >= _WIDE
        if extra and g.dtype == ir.DataType.FLOAT and is_wide and tuned_for(op):
            rows = op.Flatten(g, axis=-1)
            return filled(op, [extent(op, rows, 0)], 1, g) @ rows
        return op.ReduceSum(g, certain, keepdims=0) if certain else g
    return reshape_like(op, op.ReduceSum(g, certain), x)


def _sum_to_unknown_rank(op: Builder, g: Expr, x: Expr) -> Expr:
    shape = shape_of(op, x)
    ones = op.Expand([1], op.Shape(op.Shape(g)) - op.Shape(shape))
    axes = op.Reshape(op.NonZero(op.Equal(op.Concat(ones, shape, axis=0), 1)), [-1])
    return reshape(op, op.ReduceSum(g, axes, noop_with_empty_axes=1), shape)


def add_at(op: Builder, base: Expr, indices: Expr, updates: Expr, axis: int) -> Expr:
    """Adds `updates` to `base` by ScatterElements, whose one thread makes repeated indices safe."""
    wide = op.ScatterElements(
        widened(op, base), indices, widened(op, updates), axis=axis, reduction="add"
    )
    return cast(op, wide, base)


def as_matrix(op: Builder, x: Expr, row_rank: int) -> Expr:
    """Flattens `x` into rows of its last `row_rank` axes.

    Unlike an old Reshape, it may be empty.
    """
    return op.Flatten(x, axis=-row_rank) if row_rank else op.Reshape(x, [-1, 1])


def merge_rows(op: Builder, indices: Expr, rows: Expr, table: Expr) -> tuple[Expr, Expr]:
    """Distinct indices into `table`, ready for ScatterND, and the sum of `rows` for each.

    onnxruntime's ScatterND can add, but its threads lose updates when an index repeats.
    """
    flat = op.Reshape(cast(op, indices, INT64), [-1])
    row = extents(op, table)[1:]
    if flat.fact.shape == (1,):
        return op.Unsqueeze(flat, [1]), reshape(op, rows, [1, *row])
    flat = op.Where(flat < 0, flat + extent(op, table, 0), flat)
    distinct, _, slots = op.Unique(flat, sorted=1, outputs=3)
    matrix = as_matrix(op, rows, len(row))
    targets = op.Expand(op.Unsqueeze(slots, [1]), op.Shape(matrix))
    sums = add_at(op, filled(op, [op.Shape(distinct), volume(row)], 0, rows), targets, matrix, 0)
    return op.Unsqueeze(distinct, [1]), reshape(op, sums, [op.Shape(distinct), *row])


def trailing_axes(x: Expr, axis: int) -> list[int]:
    return list(range(axis, 0 if axis < 0 else x.rank))


def per_channel(op: Builder, parameter: Expr, x: Expr) -> Expr:
    """A vector with one entry for each channel, shaped to broadcast against `x`."""
    vector = cast(op, parameter, x)
    return op.Unsqueeze(vector, list(range(1, x.rank - 1))) if x.rank > 2 else vector


def with_entries(op: Builder, base: Expr, places: Expr, entries: Expr) -> Expr:
    """Replaces some entries of a vector. The result is a constant if possible, for accelerators."""
    known, at, given = base.constant, places.constant, entries.constant
    if known is None or at is None or given is None:
        return op.ScatterElements(base, places, entries)
    known[at] = given
    return op(known)
