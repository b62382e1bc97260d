"""Gradients of the ops that rearrange, join, cut and pad tensors."""

from collections.abc import Callable, Sequence

import numpy as np

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.passes.gradients.registry import Gradients, Outputs
from acdc.passes.gradients.registry import register_gradient as vjp


def by_position(op: Builder, g: Expr, x: Expr, move: Callable[[Expr], Expr]) -> Expr:
    """The gradient of any op that only copies elements: run it on their positions, and add there.

    It is slower than a rule that knows the op, and serves where the op's settings are fed.
    """
    origins = move(idioms.element_numbers(op, idioms.shape_of(op, x)))
    zeros = idioms.filled(op, op.Unsqueeze(op.Size(x), [0]), 0, g)
    flat = idioms.add_at(op, zeros, op.Reshape(origins, [-1]), op.Reshape(g, [-1]), 0)
    return idioms.reshape(op, flat, idioms.shape_of(op, x))


def put_back(op: Builder, g: Expr, picked: Expr, size: idioms.Extent, axis: int) -> Expr:
    """Spread `g` along an axis, to the distinct positions `picked`, with zeros between."""
    count = idioms.extent(op, picked, 0)
    to_padding = idioms.filled(op, [size], 0, picked) + count
    slots = op.ScatterElements(to_padding, picked, idioms.positions(op, count))
    return op.Gather(idioms.pad_axis(op, g, axis, 0, 1), slots, axis=axis)


@vjp("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(op: Builder, g: Expr, y: Expr, x: Expr, *settings: Expr) -> Gradients:
    return idioms.reshape_like(op, g, x)


@vjp("Expand", broadcasts=True)
def expand(op: Builder, g: Expr, y: Expr, x: Expr, shape: Expr) -> Gradients:
    return g


@vjp("Transpose")
def transpose(op: Builder, g: Expr, y: Expr, x: Expr, *, perm: Sequence[int] | None) -> Gradients:
    return op.Transpose(g, perm=None if perm is None else np.argsort(perm))


@vjp("Concat")
def concat(op: Builder, g: Expr, y: Expr, *parts: Expr, axis: int) -> Gradients:
    if len(parts) == 1:
        return g
    sizes = [idioms.extent(op, part, axis) for part in parts]
    return op.Split(g, sizes, axis=axis, outputs=len(parts))


@vjp("Split")
def split(
    op: Builder, g: Sequence[Expr | None], y: Outputs, x: Expr, *sizes: Expr, axis: int
) -> Gradients:
    parts = [idioms.zeros_like(op, y[i]) if part is None else part for i, part in enumerate(g)]
    return op.Concat(*parts, axis=axis)


@vjp("Slice")
def slice_(
    op: Builder,
    g: Expr,
    y: Expr,
    x: Expr,
    starts: Expr,
    ends: Expr,
    axes: Expr | None = None,
    steps: Expr | None = None,
) -> Gradients:
    count = starts.fact.static_shape
    along = axes.fact.integers if axes is not None else count and list(range(count[0]))
    if not along:
        return by_position(op, g, x, lambda at: op.Slice(at, starts, ends, axes, steps))
    margins: list[idioms.Extent] = [0 for _ in (x.fact.shape or ()) * 2]
    for index, axis in enumerate(along):
        size = idioms.extent(op, x, axis)
        start, end = _entry(op, starts, index), _entry(op, ends, index)
        step = 1 if steps is None else _entry(op, steps, index)
        # Slicing the positions clamps the bounds, and counts from the end, just as the op did.
        positions = idioms.positions(op, size)
        if _is(step, 1) and margins:
            before = idioms.extent(op, op.Slice(positions, [0], [start]), 0)
            margins[axis % x.rank :: x.rank] = before, size - before - idioms.extent(op, y, axis)
        elif _is(step, -1) and isinstance(size, int) and _is(idioms.extent(op, y, axis), size):
            g = idioms.flip(op, g, axis)
        else:
            g = put_back(op, g, op.Slice(positions, [start], [end], [0], [step]), size, axis)
    return g if all(_is(margin, 0) for margin in margins) else op.Pad(g, margins)


def _entry(op: Builder, vector: Expr, index: int) -> idioms.Extent:
    return idioms.as_extent(op, op.Gather(vector, [index]))


def _is(size: idioms.Extent, number: int) -> bool:
    return isinstance(size, int) and size == number


@vjp("Pad")
def pad(
    op: Builder,
    g: Expr,
    y: Expr,
    x: Expr,
    pads: Expr,
    fill: Expr | None = None,
    axes: Expr | None = None,
    *,
    mode: str,
) -> Gradients:
    if mode != "constant":
        return _fold_borders(op, g, x, pads, axes, mode), None, None
    if fill is None:
        return op.Pad(g, -pads, None, axes)
    border = op.Pad(idioms.zeros_like(op, x), pads, 1, axes)
    to_fill = idioms.reshape_like(op, op.ReduceSum(g * border), fill)
    return op.Pad(g, -pads, None, axes), None, to_fill


def _fold_borders(op: Builder, g: Expr, x: Expr, pads: Expr, axes: Expr | None, mode: str) -> Expr:
    """Cut the borders off, one axis at a time, and add them to the elements that they copy."""
    along = range(len(x.fact.shape or ())) if axes is None else axes.fact.integers
    if not along:
        return by_position(op, g, x, lambda at: op.Pad(at, pads, None, axes, mode=mode))
    for index, axis in enumerate(along):
        before, after = _entry(op, pads, index), _entry(op, pads, index + len(along))
        if _is(before, 0) and _is(after, 0):
            continue
        size = idioms.extent(op, x, axis)
        origins = op.Pad(idioms.positions(op, size), [before, after], mode=mode)
        places = idioms.positions(op, before), idioms.positions(op, after) + (before + size)
        border = op.Concat(*places, axis=0)
        copies = op.Gather(g, border, axis=axis)
        lined_up = op.Reshape(op.Gather(origins, border), idioms.at_axis(op, x, axis, -1, 1))
        inside = idioms.pad_axis(op, g, axis, -before, -after)
        g = idioms.add_at(op, inside, idioms.expand_like(op, lined_up, copies), copies, axis)
    return g


@vjp("CenterCropPad")
def center_crop_pad(
    op: Builder, g: Expr, y: Expr, x: Expr, shape: Expr, *, axes: Sequence[int] | None
) -> Gradients:
    sizes = idioms.shape_of(op, x)
    return op.CenterCropPad(g, sizes if axes is None else op.Gather(sizes, axes), axes=axes)


@vjp("ReverseSequence")
def reverse_sequence(
    op: Builder, g: Expr, y: Expr, x: Expr, lengths: Expr, *, batch_axis: int, time_axis: int
) -> Gradients:
    return op.ReverseSequence(g, lengths, batch_axis=batch_axis, time_axis=time_axis)


@vjp("Tile")
def tile(op: Builder, g: Expr, y: Expr, x: Expr, repeats: Expr) -> Gradients:
    pairs = op.Concat(op.Unsqueeze(repeats, [1]), op.Unsqueeze(op.Shape(x), [1]), axis=1)
    copies = idioms.reshape(op, g, op.Reshape(pairs, [-1]))
    rank = idioms.extent(op, repeats, 0) if x.fact.shape is None else x.rank
    outer = list(range(0, 2 * rank, 2)) if isinstance(rank, int) else idioms.positions(op, rank) * 2
    return op.ReduceSum(copies, outer, keepdims=0)


@vjp("Trilu")
def trilu(
    op: Builder, g: Expr, y: Expr, x: Expr, k: Expr | None = None, *, upper: int
) -> Gradients:
    return op.Trilu(g, k, upper=upper)
