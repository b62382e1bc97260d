"""The gradient of Resize, which is a sparse matrix along each axis: it applies their transposes.

Coordinates are worked out in float32, in the order of onnxruntime's own arithmetic, so that both
pick the same element on a tie and far along a long axis.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir.build import idioms, interpolation
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import INT64, Extent
from acdc.ir.errors import Error
from acdc.ir.shapes.sizes import quotient
from acdc.passes.gradients.registry import Gradients
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.gradients.rules.windows import Settings

_FLOAT = ir.DataType.FLOAT
_CROP = "tf_crop_and_resize"
_TIE = 1e-6
"""onnxruntime takes a coordinate this close to a half for a tie."""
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
"""With these and a whole scale, the mode `nearest` repeats each element that many times."""


@dataclass(frozen=True)
class _Axis:
    """One axis of a Resize. All are floats, and all but the first have one element."""

    outputs: Expr
    """A column of 0, 1, ... up to the new size."""
    old: Expr
    new: Expr
    scale: Expr
    crop: tuple[Expr, ...] | None
    """Where it starts and ends, as fractions of the axis."""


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
    listed = [axis % x.rank for axis in settings["axes"] or range(x.rank)]
    old, new = (op.Cast(idioms.shape_of(op, t), to=_FLOAT) for t in (x, y))
    factors = _factors(op, op.Gather(old, listed), scales, sizes, settings)
    # onnxruntime copies a tensor that keeps its shape, whatever the scales say.
    factors = op.Where(op.ReduceMax(op.Abs(new - old)) > 0, factors, 1)
    total = idioms.widened(op, g)
    for axis in sorted(set(listed) - _kept_axes(x, y, listed, scales, settings)):
        index, crop = listed.index(axis), None
        if roi is not None and settings["coordinate_transformation_mode"] == _CROP:
            bounds = op.Reshape(idioms.cast(op, roi, _FLOAT), [2, len(listed)])
            crop = op.Split(op.Gather(bounds, index, axis=1), [1, 1], outputs=2)
        counts = idioms.extent(op, x, axis), idioms.extent(op, y, axis)
        numbers = op.Gather(old, [axis]), op.Gather(new, [axis]), op.Gather(factors, [index])
        outputs = op.Cast(op.Unsqueeze(idioms.positions(op, counts[1]), [1]), to=_FLOAT)
        taps = _taps(op, _Axis(outputs, *numbers, crop), settings)
        total = _transposed(op, total, axis, *counts, *taps)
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


def _kept_axes(
    x: Expr, y: Expr, listed: list[int], scales: Expr | None, settings: Settings
) -> set[int]:
    """Those whose scale is proven to be 1. Keeping its size is not enough for that."""
    if scales is None:
        stretches = settings["keep_aspect_ratio_policy"] == "stretch"
        return {axis for axis in listed if stretches and x.shape[axis] == y.shape[axis]}
    known: Any = [] if scales.fact.contents is None else scales.fact.contents
    return {axis for axis, scale in zip(listed, known, strict=False) if scale == 1}


def _factors(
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


def _taps(op: Builder, axis: _Axis, settings: Settings) -> tuple[Expr, Expr]:
    """The elements that each output reads, and their weights: two matrices, a row for each."""
    at = _coordinates(op, axis, settings["coordinate_transformation_mode"])
    if settings["mode"] == "nearest":
        places = _rounded(op, at, settings["nearest_mode"])
        weights = idioms.filled(op, op.Shape(at), 1, at)
    else:
        places, weights = _filtered(op, axis, at, settings)
    if axis.crop is not None:  # these outputs hold the extrapolation value
        weights = _zero_outside(op, axis, at, weights)
    return op.Cast(op.Max(op.Min(places, axis.old - 1), 0), to=INT64), weights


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
        weights = _zero_outside(op, axis, places, weights)
    sums = op.ReduceSum(weights, [1])
    return places, weights / op.Where(op.Equal(sums, 0), 1, sums)


def _zero_outside(op: Builder, axis: _Axis, places: Expr, weights: Expr) -> Expr:
    return op.Where(op.Or(places < 0, places > axis.old - 1), 0, weights)


def _rounded(op: Builder, at: Expr, mode: str) -> Expr:
    if mode in ("floor", "ceil"):
        return op.Floor(at) if mode == "floor" else op.Ceil(at)
    below = op.Floor(at)
    past_half = at - below - 0.5
    goes_up = past_half > _TIE if mode == "round_prefer_floor" else op.Not(past_half < -_TIE)
    return below + op.Cast(goes_up, to=_FLOAT)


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
    counts = op.Reshape(op.Not(op.Equal(weights, 0)), [-1])
    outputs = op.Expand(op.Unsqueeze(idioms.positions(op, new), [1]), op.Shape(places))
    reader, read, weight = (
        op.Compress(op.Reshape(t, [-1]), counts, axis=0) for t in (outputs, places, weights)
    )
    last = op([new - 1])
    first = op.ScatterElements(op.Expand(last, [old]), read, reader, reduction="min")
    row = reader - op.Gather(first, read)
    height = op.ReduceMax(op.Concat(row + 1, [0], axis=0))
    zeros = idioms.filled(op, [height * old], 0, weight)
    shares = idioms.reshape(
        op, idioms.add_at(op, zeros, row * old + read, weight, 0), [height, old]
    )
    return op.Min(op.Unsqueeze(idioms.positions(op, height), [1]) + first, last), shares
