"""TopK. Of equal elements the earlier one comes first, and a NaN comes before all."""

import math

import numpy as np

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.build.idioms import INT64
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.elements import is_float, is_nan, mirrored, select


@decomposition("TopK")
def top_k(op: Builder, x: Expr, k: Expr, *, axis: int, largest: int) -> Results:
    keys = idioms.move_axis(op, idioms.widened(op, x), axis % x.rank, x.rank - 1)
    if is_float(x):
        keys = op.Where(is_nan(op, keys), math.inf, keys)
    keys = keys if largest else mirrored(op, keys)
    if k.fact.integers == [1]:
        order = op.ArgMax(keys, axis=-1)
    elif isinstance(count := keys.shape[-1], int):
        order = _by_network(op, keys, count)
    else:
        order = _by_counting(op, keys)
    places = idioms.move_axis(op, op.Slice(order, [0], k, [-1]), x.rank - 1, axis % x.rank)
    return op.GatherElements(x, places, axis=axis), places


def _precedes(op: Builder, a: Expr, a_place: Expr, b: Expr, b_place: Expr) -> Expr:
    return op.Or(a > b, op.And(op.Equal(a, b), a_place < b_place))


def _by_network(op: Builder, keys: Expr, count: int) -> Expr:
    """A bitonic sort: about log2(n) ** 2 / 2 steps, in which each element meets one other.

    All steps sort one way, so padding to a power of two would never move, and none is needed.
    """
    levels, slots = max(count - 1, 0).bit_length(), np.arange(count)
    places = idioms.expand_like(op, op(slots), keys)
    for level in range(levels):
        for bit in reversed(range(level + 1)):
            # The first step of a level mirrors each block, so that all steps sort one way.
            partners = slots ^ (2 ** (bit + 1) - 1 if bit == level else 2**bit)
            partners = np.where(partners < count, partners, slots)
            rival, rival_place = (op.Gather(t, partners, axis=-1) for t in (keys, places))
            swaps = op.Xor(_precedes(op, rival, rival_place, keys, places), partners < slots)
            keys, places = select(op, swaps, rival, keys), op.Where(swaps, rival_place, places)
    return places


def _by_counting(op: Builder, keys: Expr) -> Expr:
    """Sorts by counting the elements that precede each, which works for an open size."""
    places = idioms.positions(op, idioms.extent(op, keys, -1))
    ahead = _precedes(
        op, op.Unsqueeze(keys, [-2]), places, op.Unsqueeze(keys, [-1]), op.Unsqueeze(places, [1])
    )
    ranks = op.ReduceSum(op.Cast(ahead, to=INT64), [-1], keepdims=0)
    return op.ScatterElements(ranks, ranks, idioms.expand_like(op, places, ranks), axis=-1)
