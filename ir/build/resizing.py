"""What each element of a Resize's result reads, axis by axis, and with which weights.

Coordinates are worked out in float32, in the order of onnxruntime's own arithmetic, so that both
pick the same element on a tie and far along a long axis.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from acdc.ir.build import idioms, interpolation
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import INT64, Extent
from acdc.ir.errors import Error

Settings = Mapping[str, Any]

_FLOAT = ir.DataType.FLOAT
_CROP = "tf_crop_and_resize"
_TIE = 1e-6
"""onnxruntime takes a coordinate this close to a half for a tie."""


class Reading(NamedTuple):
    """The taps along one axis. Each matrix has a row for each element of the result."""

    axis: int
    places: Expr
    weights: Expr
    is_outside: Expr | None
    """A column that tells which elements hold the extrapolation value."""


@dataclass(frozen=True)
class _Axis:
    """One axis of a Resize, in floats. Each field but the first has one element."""

    outputs: Expr
    """A column of 0, 1, ... up to the new size."""
    old: Expr
    new: Expr
    scale: Expr
    crop: tuple[Expr, ...] | None
    """The start and end of the crop, as fractions of the axis."""


def readings(
    op: Builder,
    x: Expr,
    result: Sequence[Extent],
    axes: Sequence[int],
    inputs: Sequence[Expr | None],
    settings: Settings,
) -> Iterator[Reading]:
    """Yields the taps of each of `axes`.

    `result` has the new sizes, and `inputs` the roi, scales and sizes.
    """
    roi, scales, sizes = inputs
    listed = listed_axes(x, settings)
    old, new = (op.Cast(t, to=_FLOAT) for t in (idioms.shape_of(op, x), op(result)))
    ratios = factors(op, op.Gather(old, listed), scales, sizes, settings)
    # onnxruntime copies a tensor that keeps its shape, whatever the scales say.
    ratios = op.Where(op.ReduceMax(op.Abs(new - old)) > 0, ratios, 1)
    for axis in axes:
        index, crop = listed.index(axis), None
        if roi is not None and settings["coordinate_transformation_mode"] == _CROP:
            bounds = op.Reshape(idioms.cast(op, roi, _FLOAT), [2, len(listed)])
            crop = op.Split(op.Gather(bounds, index, axis=1), [1, 1], outputs=2)
        numbers = op.Gather(old, [axis]), op.Gather(new, [axis]), op.Gather(ratios, [index])
        outputs = op.Cast(op.Unsqueeze(idioms.positions(op, result[axis]), [1]), to=_FLOAT)
        yield Reading(axis, *_taps(op, _Axis(outputs, *numbers, crop), settings))


def listed_axes(x: Expr, settings: Settings) -> list[int]:
    return [axis % x.rank for axis in settings["axes"] or range(x.rank)]


def changed_axes(
    x: Expr, is_kept: Sequence[bool], scales: Expr | None, settings: Settings
) -> list[int]:
    """The axes whose scale is not proven to be 1. An unchanged size does not always prove that."""
    listed = listed_axes(x, settings)
    if scales is None:
        stretches = settings["keep_aspect_ratio_policy"] == "stretch"
        return sorted(axis for axis in listed if not (stretches and is_kept[axis]))
    known: Any = [None] * len(listed) if scales.fact.contents is None else scales.fact.contents
    return sorted(axis for axis, scale in zip(listed, known, strict=False) if scale != 1)


def factors(
    op: Builder, old: Expr, scales: Expr | None, sizes: Expr | None, settings: Settings
) -> Expr:
    """The scale of each listed axis."""
    if scales is not None:
        return scales
    ratios = op.Where(old > 0, op.Cast(sizes, to=_FLOAT) / old, 1)
    policy = settings["keep_aspect_ratio_policy"]
    if policy == "stretch":
        return ratios
    common = op.ReduceMin(ratios) if policy == "not_larger" else op.ReduceMax(ratios)
    return idioms.expand_like(op, common, ratios)


def _coordinates(op: Builder, axis: _Axis, transform: str) -> Expr:
    """Where in the input each element of the output lies."""
    at = axis.outputs
    if axis.crop is not None:
        (start, end), last = axis.crop, axis.old - 1
        spaced = start * last + at * (end - start) * last / (axis.new - 1)
        moved = op.Where(axis.new > 1, spaced, (start + end) * 0.5 * last)
    elif transform == "asymmetric":
        moved = at / axis.scale
    elif transform == "align_corners":
        moved = at * (axis.old - 1) / op.Max(axis.new - 1, 1)
    elif transform == "half_pixel":
        moved = (at + 0.5) / axis.scale - 0.5
    elif transform == "pytorch_half_pixel":
        moved = op.Where(axis.new > 1, (at + 0.5) / axis.scale - 0.5, 0)
    elif transform == "half_pixel_symmetric":  # the only one that it finishes in double
        offset = axis.old / 2 * (1 - axis.new / (axis.scale * axis.old))
        shift, place, scale = (op.Cast(t, to=ir.DataType.DOUBLE) for t in (offset, at, axis.scale))
        moved = op.Cast(shift + (place + 0.5) / scale - 0.5, to=_FLOAT)
    else:
        raise Error(f"acdc has no rule for the coordinate transformation {transform!r}.")
    return op.Where(op.Equal(axis.scale, 1), at, moved)


def _taps(op: Builder, axis: _Axis, settings: Settings) -> tuple[Expr, Expr, Expr | None]:
    at = _coordinates(op, axis, settings["coordinate_transformation_mode"])
    if settings["mode"] == "nearest":
        places = _rounded(op, at, settings["nearest_mode"])
        weights = idioms.filled(op, op.Shape(at), 1, at)
    else:
        places, weights = _filtered(op, axis, at, settings)
    inside = op.Cast(op.Max(op.Min(places, axis.old - 1), 0), to=INT64)
    if axis.crop is None:
        return inside, weights, None
    return inside, op.Where(outside := _is_outside(op, axis, at), 0, weights), outside


def _filtered(op: Builder, axis: _Axis, at: Expr, settings: Settings) -> tuple[Expr, Expr]:
    is_cubic, sharpness = settings["mode"] == "cubic", op(1.0)
    if settings["antialias"]:  # here onnxruntime copies any one axis that keeps its size
        is_kept = op.Equal(axis.new, axis.old)
        at = op.Where(is_kept, axis.outputs, at)
        sharpness = op.Squeeze(op.Where(is_kept, 1, op.Min(axis.scale, 1)), [0])
    radius = op.Ceil((2 if is_cubic else 1) / sharpness)
    places = op.Floor(at) + op.Range(1 - radius, radius + 1, 1)
    distances = (places - at) * sharpness
    if is_cubic:
        weights = interpolation.cubic(op, distances, settings["cubic_coeff_a"])
    else:
        weights = interpolation.triangle(op, distances)
    if settings["exclude_outside"]:
        weights = op.Where(_is_outside(op, axis, places), 0, weights)
    sums = op.ReduceSum(weights, [1])
    return places, weights / op.Where(op.Equal(sums, 0), 1, sums)


def _is_outside(op: Builder, axis: _Axis, places: Expr) -> Expr:
    return op.Or(places < 0, places > axis.old - 1)


def _rounded(op: Builder, at: Expr, mode: str) -> Expr:
    if mode in ("floor", "ceil"):
        return op.Floor(at) if mode == "floor" else op.Ceil(at)
    below = op.Floor(at)
    past_half = at - below - 0.5
    goes_up = past_half > _TIE if mode == "round_prefer_floor" else op.Not(past_half < -_TIE)
    return below + op.Cast(goes_up, to=_FLOAT)
