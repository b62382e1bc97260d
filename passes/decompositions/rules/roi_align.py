"""RoiAlign, which pools some bilinear samples from each bin of each box."""

from dataclasses import dataclass
from typing import Any

from acdc.ir.build import idioms, sampling
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.build.idioms import INT64, Extent
from acdc.passes.decompositions.registry import register_decomposition as decomposition


@dataclass(frozen=True)
class _Bins:
    """What the bins read along one axis. The tensors have the shape [box, bin, tap]."""

    count: int
    places: Expr
    weights: Expr


@decomposition("RoiAlign")
def roi_align(op: Builder, x: Expr, rois: Expr, images: Expr, **settings: Any) -> Results:
    # The op's first version has no such attribute, and means the opposite of its default.
    if op.opset < 16:
        settings["coordinate_transformation_mode"] = "output_half_pixel"
    boxes, (batch, channels, height, width) = idioms.extent(op, rois, 0), idioms.extents(op, x)
    corners = (
        idioms.reshape(op, idioms.widened(op, rois), [boxes, 1, 4]) * settings["spatial_scale"]
    )
    if settings["coordinate_transformation_mode"] == "half_pixel":
        corners = corners - 0.5
    left, top, right, bottom = op.Split(corners, [1] * 4, axis=2, outputs=4)
    rows = _bins(op, top, bottom, settings["output_height"], height, settings)
    columns = _bins(op, left, right, settings["output_width"], width, settings)
    # With the images one below another, each box has rows of its own to read.
    first_rows = idioms.reshape(op, idioms.cast(op, images, INT64), [boxes, 1, 1]) * height
    rows = _Bins(rows.count, rows.places + first_rows, rows.weights)
    pixels = op.Transpose(idioms.widened(op, x), perm=[0, 2, 3, 1])
    stack = idioms.reshape(op, pixels, [batch * height, width, channels])
    pooled = (_largest if settings["mode"] == "max" else _mean)(op, stack, rows, columns)
    return idioms.cast(op, op.Transpose(pooled, perm=[0, 3, 1, 2]), x)


def _bins(
    op: Builder, start: Expr, end: Expr, count: int, extent: Extent, settings: dict[str, Any]
) -> _Bins:
    """The taps of the bins along one axis. A box with fewer samples repeats its last one."""
    span, size = end - start, sampling.length(op, extent, start)
    if settings["coordinate_transformation_mode"] != "half_pixel":
        span = op.Max(span, 1)
    step, most = span / count, settings["sampling_ratio"]
    if most > 0:
        wanted = op(most, start)
    else:
        wanted = op.Ceil(step)
        most = op.Cast(op.ReduceMax(op.Concat(op.Reshape(wanted, [-1]), [1], axis=0)), to=INT64)
    samples, taken = idioms.cast(op, idioms.positions(op, most), start), op.Max(wanted, 1)
    edges = start + op([[index] for index in range(count)], start) * step
    at = edges + (op.Min(samples, taken - 1) + 0.5) * step / taken
    if settings["mode"] == "max":
        share = op.Where(wanted > 0, op(1, at), 0)
    else:
        share = op.Where(samples < wanted, 1 / taken, 0)
    share = op.Where(op.Or(at < -1, at > size), 0, share)
    inside = sampling.clamped(op, at, 0, size - 1)
    below = op.Floor(inside)
    places = op.Concat(below, op.Min(below + 1, size - 1), axis=2)
    weights = op.Concat((1 - (inside - below)) * share, (inside - below) * share, axis=2)
    return _Bins(count, op.Cast(places, to=INT64), weights)


def _mean(op: Builder, stack: Expr, rows: _Bins, columns: _Bins) -> Expr:
    """Averages by a matrix product for each axis, whose cost does not grow with the samples."""
    boxes, (height, width, channels) = idioms.extent(op, rows.places, 0), idioms.extents(op, stack)

    def matrices(bins: _Bins, size: Extent) -> Expr:
        zeros = idioms.filled(op, [boxes, bins.count, size], 0, stack)
        return idioms.add_at(op, zeros, bins.places, bins.weights, 2)

    lines = matrices(rows, height) @ idioms.reshape(op, stack, [height, width * channels])
    strips = idioms.reshape(op, lines, [boxes, rows.count, width, channels])
    return op.Unsqueeze(matrices(columns, width), [1]) @ strips


def _largest(op: Builder, stack: Expr, rows: _Bins, columns: _Bins) -> Expr:
    """Takes the maximum of the weighted pixels, not of the samples, as the standard has it."""
    height, width, channels = idioms.extents(op, stack)
    places = op.Unsqueeze(rows.places * width, [2, 4]) + op.Unsqueeze(columns.places, [1, 3])
    weights = op.Unsqueeze(rows.weights, [2, 4, 5]) * op.Unsqueeze(columns.weights, [1, 3, 5])
    pixels = op.Gather(idioms.reshape(op, stack, [height * width, channels]), places)
    return op.ReduceMax(pixels * weights, [3, 4], keepdims=0)
