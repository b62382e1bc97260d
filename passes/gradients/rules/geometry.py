"""Gradients of AffineGrid and MaxRoiPool."""

from collections.abc import Sequence

import numpy as np

from acdc.ir.build import idioms, sampling
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import INT64, Extent
from acdc.passes.gradients.registry import Gradients
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.gradients.rules.elementwise import only_where


@vjp("AffineGrid")
def affine_grid(
    op: Builder, g: Expr, y: Expr, theta: Expr, size: Expr, *, align_corners: int
) -> Gradients:
    """The grid is theta times that of the identity, in homogeneous coordinates."""
    wide, (batch, *sizes, _) = idioms.widened(op, g), idioms.extents(op, y)
    rank, points = len(sizes), idioms.volume(sizes)
    identity = op(np.eye(rank, rank + 1)[None], wide)
    base = op.AffineGrid(identity, [1, 1, *sizes], align_corners=align_corners)
    homogeneous = op.Pad(idioms.reshape(op, base, [points, rank]), [0, 0, 0, 1], 1)
    rows = idioms.swap_axes(op, idioms.reshape(op, wide, [batch, points, rank]), 1, 2)
    return idioms.cast(op, rows @ homogeneous, theta)


@vjp("MaxRoiPool")
def max_roi_pool(
    op: Builder,
    g: Expr,
    y: Expr,
    x: Expr,
    rois: Expr,
    *,
    pooled_shape: Sequence[int],
    spatial_scale: float,
) -> Gradients:
    """The first maximum of each bin takes all. Boxes are rounded, so their gradient is zero."""
    boxes, (batch, channels, height, width) = idioms.extent(op, rois, 0), idioms.extents(op, x)
    table = idioms.reshape(op, idioms.widened(op, rois), [boxes, 1, 1, 5])
    image, *corners = (op.Gather(table, column, axis=3) for column in range(5))
    left, top, right, bottom = (_rounded(op, corner * spatial_scale) for corner in corners)
    rows, has_rows = _bins(op, top, bottom, pooled_shape[0], height)
    columns, has_columns = _bins(op, left, right, pooled_shape[1], width)
    starts = (op.Cast(image, to=INT64) * height + rows) * width
    area = idioms.extent(op, rows, 2) * idioms.extent(op, columns, 2)
    grid = op.Unsqueeze(starts, [2, 4]) + op.Unsqueeze(columns, [1, 3])
    places = idioms.reshape(op, grid, [boxes, *pooled_shape, area])
    pixels = op.Flatten(op.Transpose(x, perm=[0, 2, 3, 1]), axis=3)
    firsts = op.ArgMax(op.Gather(pixels, places), axis=3, keepdims=0)
    winners = op.Flatten(op.GatherElements(places, firsts, axis=3), axis=3)
    is_filled = op.And(op.Unsqueeze(has_rows, [3]), op.Unsqueeze(has_columns, [1]))
    shares = op.Flatten(only_where(op, is_filled, op.Transpose(g, perm=[0, 2, 3, 1])), axis=3)
    sums = idioms.add_at(op, idioms.zeros_like(op, pixels), winners, shares, 0)
    images = idioms.reshape(op, sums, [batch, height, width, channels])
    return op.Transpose(images, perm=[0, 3, 1, 2]), None


def _rounded(op: Builder, at: Expr) -> Expr:
    """Rounds with halves away from zero."""
    below = op.Floor(op.Abs(at))
    return op.Sign(at) * op.Where(op.Abs(at) - below < 0.5, below, below + 1)


def _bins(op: Builder, first: Expr, last: Expr, count: int, extent: Extent) -> tuple[Expr, Expr]:
    """Each bin's pixels, as [box, bin, pixel] with the last repeated, and whether it has any."""
    step, size = op.Max(last - first + 1, 1) / count, sampling.length(op, extent, first)
    numbers = op([[index] for index in range(count)], first)
    start = sampling.clamped(op, first + op.Floor(numbers * step), 0, size)
    end = sampling.clamped(op, first + op.Ceil((numbers + 1) * step), 0, size)
    longest = op.ReduceMax(op.Concat(op.Reshape(end - start, [-1]), [1], axis=0), keepdims=0)
    places = op.Max(op.Min(start + op.Range(0, longest, 1), end - 1), 0)
    return op.Cast(places, to=INT64), end > start
