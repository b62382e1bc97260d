"""Gradients of pooling. Of tied maxima the first takes it all, as in PyTorch's `max_pool`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.passes.gradients.registry import Gradients, Outputs
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.gradients.rules.elementwise import only_where
from acdc.passes.gradients.rules.windows import Settings, Window, as_attribute


@vjp("MaxPool")
def max_pool(op: Builder, g: Sequence[Expr], y: Outputs, x: Expr, **settings: Any) -> Gradients:
    by_columns = settings.pop("storage_order")
    winners = op.MaxPool(x, outputs=2, **settings)[1] if by_columns else y[1]
    zeros = idioms.filled(op, op.Unsqueeze(op.Size(x), [0]), 0, x)
    flat = idioms.add_at(op, zeros, op.Reshape(winners, [-1]), op.Reshape(g[0], [-1]), 0)
    return idioms.reshape(op, flat, idioms.shape_of(op, x))


@vjp("GlobalMaxPool")
def global_max_pool(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    planes = op.Flatten(x, axis=2)
    winners = op.ArgMax(planes, axis=1)
    flat = op.ScatterElements(idioms.zeros_like(op, planes), winners, op.Flatten(g, axis=2), axis=1)
    return idioms.reshape_like(op, flat, x)


@vjp("MaxUnpool")
def max_unpool(
    op: Builder, g: Expr, y: Expr, x: Expr, indices: Expr, shape: Expr | None = None
) -> Gradients:
    """Of the elements that go to one place, only the last is seen there."""
    places, order = op.Reshape(indices, [-1]), op.Range(0, op.Size(x), 1)
    nobody = idioms.filled(op, op.Unsqueeze(op.Size(y), [0]), 0, order)
    is_last = op.Equal(op.GatherElements(op.ScatterElements(nobody, places, order), places), order)
    fetched = op.GatherElements(op.Reshape(g, [-1]), places)
    return idioms.reshape_like(op, only_where(op, is_last, fetched), x)


@vjp("AveragePool")
def average_pool(op: Builder, g: Expr, y: Expr, x: Expr, **settings: Any) -> Gradients:
    return _never_empty(op, g, _window(op, x, y, settings), partial(_share_out, op, settings))


def _share_out(op: Builder, settings: Settings, g: Expr, window: Window) -> Expr:
    pads = as_attribute(window.pads)
    counts_all = pads is not None and (settings["count_include_pad"] or not any(pads))
    if counts_all and not (settings["ceil_mode"] and set(window.strides) != {1}):
        volume = idioms.volume(window.fitting_taps)
        if isinstance(volume, int):
            return _spread_evenly(op, g, window, 1 / volume)
        return _spread_evenly(op, g / idioms.cast(op, volume, g), window, 1)
    # Pooling ones gives (elements under the window) / divisor, whichever the mode's divisor is.
    ones = idioms.filled(op, [1, 1, *window.wide], 1, op(1.0))
    inside = op.Conv(
        window.pad(ones, window.tight_pads),
        np.ones([1, 1, *settings["kernel_shape"]]),
        strides=window.strides,
        dilations=window.dilations,
    )
    shares = _restated(op, op.AveragePool(ones, **settings), inside) / op.Max(inside, 1)
    return _spread_evenly(op, g * idioms.cast(op, shares, g), window, 1)


def _never_empty(
    op: Builder, g: Expr, window: Window, spread: Callable[[Expr, Window], Expr]
) -> Expr:
    """Applies `spread`, padding an empty `g` first, since few kernels take an empty input."""
    wide, narrow = list(window.wide), list(window.narrow)
    for axis, (least, count) in enumerate(zip(window.least_sizes, window.narrow, strict=True)):
        may_be_empty = isinstance(least, int) and least > window.strides[axis]
        if count == 0 or (may_be_empty and isinstance(count, Expr)):
            lack = 1 if isinstance(count, int) else 1 - op.Min(count, 1)
            g = idioms.pad_axis(op, g, 2 + axis, 0, lack)
            wide[axis], narrow[axis] = wide[axis] + lack * (least - wide[axis]), count + lack
    whole = spread(g, replace(window, wide=wide, narrow=narrow))
    return (
        whole if wide == window.wide else op.Slice(whole, [0] * len(wide), window.wide, window.axes)
    )


@vjp("LpPool")
def lp_pool(op: Builder, g: Expr, y: Expr, x: Expr, *, p: int, **settings: Any) -> Gradients:
    window = _window(op, x, y, settings)

    def spread(t: Expr) -> Expr:
        return _never_empty(op, t, window, partial(_spread_evenly, op, weight=1))

    return _through_norm(op, g, _restated(op, y, g), x, p, spread)


@vjp("GlobalLpPool")
def global_lp_pool(op: Builder, g: Expr, y: Expr, x: Expr, *, p: int) -> Gradients:
    return _through_norm(op, g, y, x, p, lambda t: t)


def _through_norm(
    op: Builder, g: Expr, y: Expr, x: Expr, p: int, spread: Callable[[Expr], Expr]
) -> Expr:
    """The gradient through a p-norm: sign(x) * (|x| / y) ** (p - 1), or 0 where the norm is."""
    if p == 1:
        return op.Sign(x) * spread(g)
    wide_g, wide_y, wide_x = (idioms.widened(op, t) for t in (g, y, x))
    norm = op.Where(wide_y > 0, wide_y, 1)
    if p == 2:
        return idioms.cast(op, wide_x * spread(wide_g / norm), x)
    slope = wide_x * op.Pow(op.Abs(wide_x), float(p - 2))
    return idioms.cast(op, slope * spread(wide_g / op.Pow(norm, float(p - 1))), x)


def _restated(op: Builder, pooled: Expr, like: Expr) -> Expr:
    """Reshapes to the shape it has already, lest ONNX infer another and refuse the model."""
    return idioms.reshape(op, pooled, idioms.shape_of(op, like))


def _window(op: Builder, x: Expr, y: Expr, settings: Settings) -> Window:
    window = Window.between(op, x, y, settings["kernel_shape"], settings)
    if not settings["auto_pad"].startswith("SAME"):
        return window
    # onnxruntime pads as if there were no dilation, and crops where that comes out negative.
    steps = zip(settings["kernel_shape"], window.strides, window.dilations, strict=True)
    if any(dilation > 1 and stride > size for size, stride, dilation in steps):
        raise Error(
            "onnxruntime cuts its windows short, since it has auto_pad, dilations and strides "
            "longer than its kernel. Export it with explicit pads."
        )
    return window.padded_by(window.shortfalls(window.kernel), settings["auto_pad"])


def _spread_evenly(op: Builder, g: Expr, window: Window, weight: float) -> Expr:
    """Hand each element of `g`, times `weight`, to all that lie under its window."""
    kernel = [size for size in window.kernel if isinstance(size, int)]
    is_solid = set(window.dilations) == {1}
    if is_solid and kernel == list(window.strides):  # the windows tile, so each has its own
        repeated = op.Resize(
            idioms.scaled(g, weight),
            scales=[1, 1, *kernel],
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
        return window.pad(repeated, [-pad for pad in window.tight_pads])
    if is_solid and window.margins is not None:
        means = op.AveragePool(g, kernel_shape=kernel, pads=window.margins, count_include_pad=1)
        return idioms.scaled(means, weight * math.prod(kernel))
    batch, channels = (idioms.extent(op, g, axis) for axis in (0, 1))
    planes = idioms.reshape(op, g, [batch * channels, 1, *window.narrow])
    spread = window.spread(planes, op(np.full([1, 1, *kernel], weight), g))
    return idioms.reshape(op, spread, [batch, channels, *window.wide])
