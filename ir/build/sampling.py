"""Reading an image between its pixels, with a gather. Coordinates are floats, in pixels."""

from collections.abc import Sequence
from typing import NamedTuple

from acdc.ir.build import idioms, interpolation
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import INT64, Extent

_CUBIC_SLOPE = -0.75


class Taps(NamedTuple):
    """The pixels that points read along one axis, and their weights, as [batch, tap, point]."""

    places: Expr
    weights: Expr


def taps(op: Builder, at: Expr, mode: str) -> Taps:
    """The taps for coordinates of shape [batch, 1, point]. On a pixel, the slope is rightwards."""
    if mode == "nearest":
        return Taps(op.Round(at), idioms.filled(op, idioms.shape_of(op, at), 1, at))
    below = op.Floor(at)
    past = at - below
    if mode == "linear":
        return Taps(below + op([[0], [1]], at), op.Concat(1 - past, past, axis=1))
    offsets = op([[-1], [0], [1], [2]], at)
    return Taps(below + offsets, interpolation.cubic(op, past - offsets, _CUBIC_SLOPE))


def clamped(op: Builder, at: Expr, low: Expr | float, high: Expr) -> Expr:
    """Clamps coordinates. Unlike Clip, it has no slope on the bounds and never gives NaN."""
    return op.Where(at > low, op.Where(at < high, at, high), low)


def length(op: Builder, size: Extent, like: Expr) -> Expr:
    """Converts a size to the float type of the coordinates `like`."""
    return op(size, like) if isinstance(size, int) else idioms.cast(op, size, like)


def sample(op: Builder, x: Expr, axes: Sequence[Taps], zeros_outside: bool) -> Expr:
    """Interpolates `x` at each axis's taps, giving [batch, channel, point].

    Outside the image it reads zeros if `zeros_outside`, and otherwise the border.
    """
    if zeros_outside:  # a frame of zeros: a weight of zero would not silence an infinite pixel
        x = op.Pad(x, [0, 0, *[1] * len(axes)] * 2)
        axes = [Taps(places + 1, weights) for places, weights in axes]
    batch, channels, *sizes = idioms.extents(op, x)
    points = idioms.extent(op, axes[0].places, 2)
    count = idioms.volume(idioms.extent(op, places, 1) for places, _ in axes)
    for axis, ((places, shares), size) in enumerate(zip(axes, sizes, strict=True)):
        steps = op.Cast(clamped(op, places, 0, length(op, size - 1, places)), to=INT64)
        if axis == 0:
            index, weights = steps, shares
        else:  # every tap so far meets every tap of this axis
            spread = list(range(1, axis + 1))
            index = op.Unsqueeze(index * size, [-2]) + op.Unsqueeze(steps, spread)
            weights = op.Unsqueeze(weights, [-2]) * op.Unsqueeze(shares, spread)
    planes = idioms.reshape(op, x, [batch, channels, idioms.volume(sizes)])
    reads = idioms.volume([count, points])
    index = op.Expand(idioms.reshape(op, index, [batch, 1, reads]), [batch, channels, reads])
    read = op.GatherElements(planes, index, axis=2)
    pixels = idioms.reshape(op, read, [batch, channels, count, points])
    weights = idioms.reshape(op, weights, [batch, 1, count, points])
    return op.ReduceSum(pixels * weights, [2], keepdims=0)
