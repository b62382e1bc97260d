"""Running totals along an axis, in as many steps as its length has bits."""

from collections.abc import Callable, Sequence

import numpy as np

from acdc.ir.build import idioms, regions
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr

_DISTANCES = 2 ** np.arange(63)


def shifted(
    op: Builder, x: Expr, axis: idioms.Extent, distance: idioms.Extent, reverse: int, fill: float
) -> Expr:
    """`x` moved towards the end of an axis, or in `reverse` towards its start."""
    # Cutting comes second: onnxruntime's Pad cannot cut more than there is.
    before, after = 0 if reverse else distance, distance if reverse else 0
    longer = idioms.pad_axis(op, x, axis, before, after, fill)
    moved = op.Slice(longer, [after], [idioms.extent(op, x, axis) + after], [axis])
    op.shapes.assume(moved.value, x.fact)
    return moved


def doubling(
    op: Builder, length: idioms.Extent, step: Callable[..., Sequence[Expr]], state: Sequence[Expr]
) -> Sequence[Expr]:
    """Run `step(distance, *state)` for the distances 1, 2, 4, ... below `length`."""

    def iteration(index: Expr, *carried: Expr) -> Sequence[Expr]:
        return step(op.Gather(_DISTANCES, op.Unsqueeze(index, [0])), *carried)

    if isinstance(length, Expr):
        count = op.ReduceSum(idioms.cast(op, length > _DISTANCES, idioms.INT64), keepdims=0)
        return regions.repeat(op, count, iteration, state)
    for distance in _DISTANCES[length > _DISTANCES]:
        state = step(int(distance), *state)
    return state
