"""Ops that write elements by their position."""

import math
from itertools import pairwise

import numpy as np

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.build.known import known_array
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import fallback
from acdc.passes.decompositions.registry import register_decomposition as decomposition


@decomposition("Scatter")
def scatter(op: Builder, x: Expr, indices: Expr, updates: Expr, *, axis: int) -> Results:
    return op.ScatterElements(x, indices, updates, axis=axis)


@decomposition("ScatterND")
def assigned_slice(
    op: Builder, x: Expr, indices: Expr, updates: Expr, *, reduction: str
) -> Results:
    """Turns `x[:, a:b] = updates`, as exporters write it, into slices and a Concat."""
    places, shape = known_array(indices), x.fact.static_shape
    if places is None or shape is None or not places.size or reduction != "none":
        raise Error("that is for a slice with constant bounds, of a static shape")
    depth = places.shape[-1]
    places = places.reshape(-1, depth) % shape[:depth]
    starts, lengths = places[0], places[-1] + 1 - places[0]
    if (
        math.prod(lengths.tolist()) != len(places)
        or lengths.min() < 1
        or (places - starts != np.indices(lengths).reshape(depth, -1).T).any()
    ):
        raise Error("its indices are not those of a slice")

    def assigned(whole: Expr, axis: int) -> Expr:
        if axis == depth:
            return idioms.reshape(op, updates, [*lengths.tolist(), *shape[depth:]])
        start, end = int(starts[axis]), int(starts[axis] + lengths[axis])
        if (start, end) == (0, shape[axis]):
            return assigned(whole, axis + 1)
        before, inside, after = (
            op.Slice(whole, [a], [b], [axis]) for a, b in pairwise([0, start, end, shape[axis]])
        )
        parts = [
            *[before] * (start > 0),
            assigned(inside, axis + 1),
            *[after] * (end < shape[axis]),
        ]
        return op.Concat(*parts, axis=axis)

    return assigned(x, 0)


@fallback("ScatterND")
def scatter_by_rows(
    op: Builder, x: Expr, indices: Expr, updates: Expr, *, reduction: str
) -> Results:
    if not isinstance(depth := indices.shape[-1], int):
        raise Error("the last size of its indices is not known")
    sizes, tuples = idioms.extents(op, x), op.Flatten(indices, axis=-1)
    strides = [idioms.volume(sizes[axis + 1 : depth]) for axis in range(depth)]
    rows = op.ReduceSum(op.Mod(tuples, op(sizes[:depth])) * op(strides), [1], keepdims=0)
    table, news = op.Flatten(x, axis=depth), op.Flatten(updates, axis=indices.rank - 1)
    if reduction == "none":  # with constant indices, only the Gather is left for the run
        count = idioms.volume(sizes[:depth])
        numbers = idioms.positions(op, idioms.extent(op, rows, 0)) + count
        sources = op.ScatterElements(idioms.positions(op, count), rows, numbers)
        return idioms.reshape_like(op, op.Gather(op.Concat(table, news, axis=0), sources), x)
    targets = idioms.expand_like(op, op.Unsqueeze(rows, [1]), news)
    return idioms.reshape_like(op, op.ScatterElements(table, targets, news, reduction=reduction), x)
