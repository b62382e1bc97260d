"""Resize as a weighted sum of gathers, along one axis at a time."""

from functools import reduce
from typing import Any

import onnx_ir as ir

from acdc.ir.build import idioms, resizing
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.build.idioms import INT64, Extent
from acdc.ir.build.resizing import Settings
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.elements import require_float, select
from acdc.passes.decompositions.rules.indexing import along
from acdc.passes.decompositions.rules.layout import entries

_FLOAT = ir.DataType.FLOAT


@decomposition("Upsample")
def upsample(op: Builder, x: Expr, scales: Expr, *, mode: str) -> Results:
    return op.Resize(
        x,
        None,
        scales,
        mode=mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


@decomposition("Resize")
def resize(
    op: Builder,
    x: Expr,
    roi: Expr | None = None,
    scales: Expr | None = None,
    sizes: Expr | None = None,
    **settings: Any,
) -> Results:
    is_nearest = settings["mode"] == "nearest"
    if not is_nearest:
        require_float(x)
    scales, sizes = (
        (None, sizes) if sizes is not None and sizes.fact.shape != (0,) else (scales, None)
    )
    result = _new_sizes(op, x, scales, sizes, settings)
    shape = op.ConstantOfShape(op(result)).shape
    is_kept = [old == new for old, new in zip(x.shape, shape, strict=True)]
    axes = resizing.changed_axes(x, is_kept, scales, settings)
    y, outside = x if is_nearest else idioms.widened(op, x), []
    for reading in resizing.readings(op, x, result, axes, (roi, scales, sizes), settings):
        if is_nearest:
            y = op.Gather(y, op.Reshape(reading.places, [-1]), axis=reading.axis)
        else:
            y = _weighted(op, y, reading)
        if reading.is_outside is not None:
            outside.append(along(op, op.Reshape(reading.is_outside, [-1]), reading.axis, x.rank))
    if outside:
        y = select(op, reduce(op.Or, outside), op(settings["extrapolation_value"], y), y)
    return idioms.reshape(op, idioms.cast(op, y, x), result)


def _new_sizes(
    op: Builder, x: Expr, scales: Expr | None, sizes: Expr | None, settings: Settings
) -> list[Extent]:
    result, listed = idioms.extents(op, x), resizing.listed_axes(x, settings)
    if sizes is None or settings["keep_aspect_ratio_policy"] != "stretch":
        old = op.Cast(op([result[axis] for axis in listed]), to=_FLOAT)
        scaled = old * resizing.factors(op, old, scales, sizes, settings)
        sizes = op.Cast(scaled if sizes is None else scaled + 0.5, to=INT64)
    known = [None] * len(listed) if scales is None or scales.constant is None else scales.constant
    for axis, size, scale in zip(listed, entries(op, sizes, len(listed)), known, strict=True):
        if scale is None or scale % 1:
            result[axis] = size
        elif scale != 1:
            result[axis] *= int(scale)
    return result


def _weighted(op: Builder, x: Expr, reading: resizing.Reading) -> Expr:
    axis, places, weights = reading.axis, reading.places, idioms.cast(op, reading.weights, x)
    if not isinstance(taps := places.shape[1], int):
        spread = (
            op.Unsqueeze(weights, list(range(2, 1 + x.rank - axis)))
            if axis + 1 < x.rank
            else weights
        )
        return op.ReduceSum(op.Gather(x, places, axis=axis) * spread, [axis + 1], keepdims=0)
    terms = (
        op.Gather(x, op.Gather(places, tap, axis=1), axis=axis)
        * along(op, op.Gather(weights, tap, axis=1), axis, x.rank)
        for tap in range(taps)
    )
    return reduce(Expr.__add__, terms)
