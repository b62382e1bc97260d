"""The gradient of Resize, which is a sparse matrix along each axis, applies their transposes."""

import math
from typing import Any

import numpy as np

from acdc.ir.build import idioms, resizing
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import Extent
from acdc.ir.build.known import known_array
from acdc.ir.shapes.sizes import quotient
from acdc.passes.gradients.registry import Gradients
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.gradients.rules.windows import Settings

_SHORT = 256
"""Up to this size of an axis, a product with its dense matrix is faster than a gather."""

_REPEATING = {
    ("asymmetric", "floor"),
    *(
        (transform, rounding)
        for transform in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}
"""The settings with which `nearest` repeats each element, given a whole scale."""


@vjp("Resize")
def resize(
    op: Builder,
    g: Expr,
    y: Expr,
    x: Expr,
    roi: Expr | None = None,
    scales: Expr | None = None,
    sizes: Expr | None = None,
    **settings: Any,
) -> Gradients:
    if sizes is not None and sizes.fact.shape != (0,):
        scales = None
    if (block := _repeated_block(x, y, scales, settings)) is not None:
        return op.AveragePool(g * math.prod(block), kernel_shape=block, strides=block)
    is_kept = [old == new for old, new in zip(x.shape, y.shape, strict=True)]
    axes, result = resizing.changed_axes(x, is_kept, scales, settings), idioms.extents(op, y)
    total = idioms.widened(op, g)
    for axis, places, weights, _ in resizing.readings(
        op, x, result, axes, (roi, scales, sizes), settings
    ):
        total = _transposed(
            op, total, axis, idioms.extent(op, x, axis), result[axis], places, weights
        )
    return idioms.cast(op, total, g)


def _repeated_block(x: Expr, y: Expr, scales: Expr | None, settings: Settings) -> list[int] | None:
    """The size of the blocks, if all that the op does is to make a block of each pixel."""
    style = settings["coordinate_transformation_mode"], settings["nearest_mode"]
    if settings["mode"] != "nearest" or style not in _REPEATING or not 3 <= x.rank <= 5:
        return None
    if settings["keep_aspect_ratio_policy"] != "stretch":
        return None
    if scales is not None and (scales.constant is None or np.any(scales.constant % 1)):
        return None
    ratios = [quotient(new, old) for old, new in zip(x.shape, y.shape, strict=True)]
    whole = [ratio for ratio in ratios if isinstance(ratio, int) and ratio > 0]
    return whole[2:] if len(whole) == x.rank and whole[:2] == [1, 1] else None


def _transposed(
    op: Builder, g: Expr, axis: int, old: Extent, new: Extent, places: Expr, weights: Expr
) -> Expr:
    """Hand each element along an axis of `g` to those that it read, by their weights."""
    if isinstance(old, int) and isinstance(new, int) and old <= _SHORT:
        matrix = idioms.add_at(op, idioms.filled(op, [new, old], 0, weights), places, weights, 1)
        matrix = idioms.cast(op, matrix, g)
        if axis == g.rank - 1:
            return g @ matrix
        rows = idioms.swap_axes(op, g, axis, -2)
        return idioms.swap_axes(op, op.Transpose(matrix) @ rows, axis, -2)
    readers, shares = _by_input(op, old, new, places, weights)
    trailing = list(range(2, 1 + g.rank - axis))
    shares = idioms.cast(op, op.Unsqueeze(shares, trailing) if trailing else shares, g)
    return op.ReduceSum(op.Gather(g, readers, axis=axis) * shares, [axis], keepdims=0)


def _by_input(
    op: Builder, old: Extent, new: Extent, places: Expr, weights: Expr
) -> tuple[Expr, Expr]:
    """The outputs that read each input, and their weights: two matrices, a column for each.

    An input's readers are neighbours, so a few rows hold them all, and the large tensor is gathered
    from, on all threads, and not scattered to.
    """
    outputs = idioms.expand_like(op, op.Unsqueeze(idioms.positions(op, new), [1]), places)
    reader, read, weight = (op.Reshape(t, [-1]) for t in (outputs, places, weights))
    is_idle, last = op.Equal(weight, 0), op([new - 1])
    first = op.ScatterElements(
        op.Expand(last, [old]), read, op.Where(is_idle, last, reader), reduction="min"
    )
    row = op.Where(is_idle, 0, reader - op.Gather(first, read))
    rows = op.ReduceMax(op.Concat(row + 1, [0], axis=0))
    height = rows if (known := known_array(rows)) is None else int(known.item())
    zeros = idioms.filled(op, [height * old], 0, weight)
    shares = idioms.reshape(
        op, idioms.add_at(op, zeros, row * old + read, weight, 0), [height, old]
    )
    return op.Min(op.Unsqueeze(idioms.positions(op, height), [1]) + first, last), shares
