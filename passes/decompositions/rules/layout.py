"""Ops that rearrange tensors."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise

import numpy as np
import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.build.idioms import INT64
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import fallback
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.elements import (
    element_type,
)

_SUMMED = (ir.DataType.INT32, INT64)


@decomposition("Flatten")
def flatten(op: Builder, x: Expr, *, axis: int) -> Results:
    sizes = idioms.extents(op, x)
    return idioms.reshape(op, x, [idioms.volume(sizes[:axis]), idioms.volume(sizes[axis:])])


@decomposition("DepthToSpace")
def depth_to_space(op: Builder, x: Expr, *, blocksize: int, mode: str) -> Results:
    batch, depth, height, width = (idioms.extent(op, x, axis) for axis in range(4))
    channels = idioms.divided(depth, blocksize**2)
    block = [blocksize, blocksize]
    if mode == "DCR":
        depths, order = [*block, channels], [0, 3, 4, 1, 5, 2]
    else:
        depths, order = [channels, *block], [0, 1, 4, 2, 5, 3]
    moved = op.Transpose(idioms.reshape(op, x, [batch, *depths, height, width]), perm=order)
    return idioms.reshape(op, moved, [batch, channels, height * blocksize, width * blocksize])


@decomposition("SpaceToDepth")
def space_to_depth(op: Builder, x: Expr, *, blocksize: int, mode: str = "DCR") -> Results:
    batch, channels, *space = (idioms.extent(op, x, axis) for axis in range(4))
    rows, columns = (idioms.divided(n, blocksize) for n in space)
    blocks = idioms.reshape(op, x, [batch, channels, rows, blocksize, columns, blocksize])
    moved = op.Transpose(blocks, perm=[0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return idioms.reshape(op, moved, [batch, channels * blocksize**2, rows, columns])


def size_is(size: idioms.Extent, number: int) -> bool:
    return isinstance(size, int) and size == number


def entries(op: Builder, vector: Expr, count: int) -> Sequence[idioms.Extent]:
    known = vector.fact.integers
    return [op.Gather(vector, [i]) for i in range(count)] if known is None else known


def _is_among(op: Builder, rank: idioms.Extent, axes: Expr) -> Expr:
    """For each axis of that rank, 1 if `axes` names it, else 0."""
    named = op.Reshape(op.Mod(axes, op([rank])), [1, -1])
    hits = op.Equal(op.Unsqueeze(idioms.positions(op, rank), [1]), named)
    return op.ReduceSum(idioms.cast(op, hits, axes), [1], keepdims=0)


@decomposition("Squeeze")
def squeeze(op: Builder, x: Expr, axes: Expr | None = None) -> Results:
    known = None if axes is None else axes.fact.integers
    if axes is None and x.fact.static_shape is not None:
        return idioms.reshape(op, x, [n for n in x.fact.static_shape if n != 1])
    if known and x.fact.shape is not None:
        gone = {axis % x.rank for axis in known}
        kept = [axis for axis in range(x.rank) if axis not in gone]
        return idioms.reshape(op, x, [idioms.extent(op, x, axis) for axis in kept])
    shape = op.Shape(x)
    stays = op.Not(op.Equal(shape, 1))
    if axes is not None:  # an empty list of axes is the same as none
        is_named = op.Or(_is_among(op, op.Shape(shape), axes) > 0, op.Size(axes) < 1)
        stays = op.Or(stays, op.Not(is_named))
    return idioms.reshape(op, x, op.Compress(shape, stays, axis=0))


@decomposition("Unsqueeze")
def unsqueeze(op: Builder, x: Expr, axes: Expr) -> Results:
    known = axes.fact.integers
    if known is not None and x.fact.shape is not None:
        sizes = idioms.extents(op, x)
        for axis in sorted(axis % (x.rank + len(known)) for axis in known):
            sizes.insert(axis, 1)
        return idioms.reshape(op, x, sizes)
    shape = op.Shape(x)
    is_old = 1 - _is_among(op, op.Shape(shape) + op.Size(axes), axes)
    sources = op.CumSum(is_old, 0) * is_old
    return idioms.reshape(op, x, op.Gather(op.Concat(op([1]), shape, axis=0), sources))


@decomposition("com.microsoft::ExpandDims")
def expand_dims(op: Builder, x: Expr, axis: Expr) -> Results:
    return op.Unsqueeze(x, [idioms.as_extent(op, axis)])


@decomposition("Size")
def size(op: Builder, x: Expr) -> Results:
    static = x.fact.static_shape
    return op.ReduceProd(op.Shape(x), keepdims=0) if static is None else op(math.prod(static))


@decomposition("ConstantOfShape")
def constant_of_shape(op: Builder, shape: Expr, *, value: ir.TensorProtocol | None) -> Results:
    fill = op(0.0 if value is None else value.numpy().reshape(()))
    if 0 in (known := shape.fact.integers or []):  # onnxruntime would optimize that Expand away
        return op(np.empty(known), fill)
    return op.Expand(fill, shape)


@decomposition("Expand")
def expand(op: Builder, x: Expr, shape: Expr) -> Results:
    if element_type(x).is_string() or x.dtype == ir.DataType.BFLOAT16:
        numbers = idioms.reshape_like(op, op.Range(0, op.Size(x), 1), x)
        return op.Gather(op.Reshape(x, [-1]), numbers * idioms.filled(op, shape, 1, numbers))
    ones = idioms.filled(op, shape, 1, x)
    return op.And(x, ones) if x.dtype == ir.DataType.BOOL else x * ones


@fallback("Expand")
def expand_by_tile(op: Builder, x: Expr, shape: Expr) -> Results:
    wanted, own = idioms.integers(shape, "shape"), x.fact.static_shape
    if own is None:
        raise Error("the shape of its input is not static")
    full = np.broadcast_shapes(own, wanted)
    padded = [1] * (len(full) - len(own)) + list(own)
    repeats = [total if n == 1 else 1 for n, total in zip(padded, full, strict=True)]
    return op.Tile(x if len(own) == len(full) else idioms.reshape(op, x, padded), repeats)


@decomposition("Tile")
def tile(op: Builder, x: Expr, repeats: Expr) -> Results:
    counts = entries(op, repeats, x.rank)
    for axis, count in enumerate(counts):
        if size_is(count, 0):  # onnxruntime would optimize that Expand away
            x = op.Slice(x, [0], [0], [axis])
        elif not size_is(count, 1):
            sizes = idioms.extents(op, x)
            copies = op.Expand(op.Unsqueeze(x, [axis]), [count, *[1] * (x.rank - axis)])
            x = idioms.reshape(op, copies, [*sizes[:axis], sizes[axis] * count, *sizes[axis + 1 :]])
    return x


@fallback("Tile")
def tile_by_concat(op: Builder, x: Expr, repeats: Expr) -> Results:
    for axis, count in enumerate(idioms.integers(repeats, "repeats")):
        if count != 1:
            x = _copies(op, x, count, axis) if count else op.Slice(x, [0], [0], [axis])
    return x


def _copies(op: Builder, x: Expr, count: int, axis: int) -> Expr:
    """Concatenates copies by doubling, since a Concat of thousands may be replaced in turn."""
    if count <= 8:
        return op.Concat(*[x] * count, axis=axis)
    half = _copies(op, x, count // 2, axis)
    return op.Concat(half, half, *[x] * (count % 2), axis=axis)


@decomposition("Split")
def split(op: Builder, x: Expr, sizes: Expr | None = None, *, axis: int, outputs: int) -> Results:
    widths: Sequence[idioms.Extent]
    if sizes is None:  # Slice stops at the end, which makes the last part the smaller one
        widths = [idioms.divided(idioms.extent(op, x, axis) + (outputs - 1), outputs)] * outputs
    else:
        widths = entries(op, sizes, outputs)
    bounds = pairwise([0, *accumulate(widths)])
    return tuple(op.Slice(x, [start], [end], [axis]) for start, end in bounds)


@decomposition("Concat")
def concat(op: Builder, *parts: Expr, axis: int) -> Results:
    """Sums the parts, each padded with zeros where the others lie."""
    if len(parts) > 1 and not (
        element_type(parts[0]).is_floating_point() or parts[0].dtype in _SUMMED
    ):
        raise Error("that is for numbers")
    ends = list(accumulate(idioms.extent(op, part, axis) for part in parts))
    bounds = zip(parts, [0, *ends], ends, strict=False)
    rank = parts[0].rank
    before, after = (op(row) for row in np.eye(2 * rank, dtype=np.int64)[axis % rank :: rank])
    padded = (op.Pad(x, before * start + after * (ends[-1] - end)) for x, start, end in bounds)
    return reduce(Expr.__add__, padded)


@decomposition("Transpose")
def transpose(op: Builder, x: Expr, *, perm: Sequence[int] | None) -> Results:
    sizes, numbers = idioms.extents(op, x), op([0])
    order = perm or range(x.rank)[::-1]
    for axis in order:
        steps = idioms.positions(op, sizes[axis]) * idioms.volume(sizes[axis + 1 :])
        numbers = op.Reshape(op.Unsqueeze(numbers, [1]) + steps, [-1])
    picked = op.Gather(op.Reshape(x, [-1]), numbers)
    return idioms.reshape(op, picked, op([sizes[axis] for axis in order], INT64))
