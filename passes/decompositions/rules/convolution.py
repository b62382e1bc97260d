"""Convolutions as a matrix product, and as convolutions with plainer attributes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.build.idioms import Extent
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.registry import without
from acdc.passes.decompositions.rules.layout import entries
from acdc.passes.decompositions.rules.sliding import Settings, Sliding, at_least, pad

_TILES = (7, 5, 3, 1)
"""The sizes of the pieces into which a filter that is too large is cut."""


def _sliding(op: Builder, x: Expr, w: Expr, settings: Settings) -> Sliding:
    kernel = settings["kernel_shape"] or idioms.extents(op, w)[2:]
    return Sliding.of(op, idioms.extents(op, x)[2:], kernel, settings)


def _biased(op: Builder, y: Expr, b: Expr | None) -> Expr:
    return y if b is None else y + idioms.per_channel(op, b, y)


@decomposition("Conv")
def conv_by_matmul(
    op: Builder, x: Expr, w: Expr, b: Expr | None = None, *, group: int, **settings: Any
) -> Expr:
    window, (batch, channels, *_) = _sliding(op, x, w, settings), idioms.extents(op, x)
    outputs, depth = idioms.extent(op, w, 0), idioms.extent(op, w, 1) * math.prod(window.kernel)
    planes = idioms.reshape(op, window.padded(x), [batch, channels, idioms.volume(window.covered)])
    patches = op.Gather(planes, window.places(window.covered), axis=2)
    columns = idioms.reshape(op, patches, [batch, group, depth, idioms.volume(window.counts)])
    filters = idioms.reshape(op, w, [group, idioms.divided(outputs, group), depth])
    return _biased(op, idioms.reshape(op, filters @ columns, [batch, outputs, *window.counts]), b)


@without("Conv", "auto_pad", "pads", "uneven-pads")
def padded_conv(op: Builder, x: Expr, w: Expr, b: Expr | None = None, **settings: Any) -> Results:
    window = _sliding(op, x, w, settings)
    padded = pad(op, x, window.before, window.after)
    return op.Conv(padded, w, b, **settings | {"pads": None, "auto_pad": None})


@without("ConvTranspose", "pads", "uneven-pads")
def cropped_afterwards(
    op: Builder, x: Expr, w: Expr, b: Expr | None = None, *, pads: Any, **settings: Any
) -> Results:
    if not pads or settings["output_shape"]:
        raise Error("that is for pads that are given")
    rank = len(pads) // 2
    ends = [-pad or idioms.END for pad in pads[rank:]]
    return op.Slice(op.ConvTranspose(x, w, b, **settings), pads[:rank], ends, range(2, 2 + rank))


@without("Conv ConvTranspose", "group")
def by_groups(
    op: Builder, x: Expr, w: Expr, b: Expr | None = None, *, group: int, **settings: Any
) -> Results:
    def parts(t: Expr, axis: int) -> list[Expr]:
        width = idioms.divided(idioms.extent(op, t, axis), group)
        return [op.Slice(t, [width * i], [width * (i + 1)], [axis]) for i in range(group)]

    kind = "ConvTranspose" if "output_padding" in settings else "Conv"
    biases = [None] * group if b is None else parts(b, 0)
    layers = zip(parts(x, 1), parts(w, 0), biases, strict=True)
    return op.Concat(*(op[kind](*inputs, **settings) for inputs in layers), axis=1)


def _phases(op: Builder, x: Expr, steps: Sequence[int], into: int) -> Expr:
    """Moves the phases of each spatial axis, a multiple of its step, into the batch or channels."""
    batch, channels, *sizes = idioms.extents(op, x)
    short = [idioms.divided(n, step) for n, step in zip(sizes, steps, strict=True)]
    split = [n for pair in zip(short, steps, strict=True) for n in pair]
    moved = op.Transpose(
        idioms.reshape(op, x, [batch, channels, *split]), perm=_phase_order(len(steps), into)
    )
    count = math.prod(steps)
    return idioms.reshape(
        op, moved, [batch, channels * count, *short] if into else [batch * count, channels, *short]
    )


def _phase_order(rank: int, into: int) -> list[int]:
    order = [0, 1, *range(2, 2 + 2 * rank, 2)]
    return [*order[: into + 1], *range(3, 3 + 2 * rank, 2), *order[into + 1 :]]


@without("Conv", "kernel_shape", "strides")
def by_blocks(
    op: Builder, x: Expr, w: Expr, b: Expr | None = None, *, group: int, **settings: Any
) -> Results:
    """Removes the strides by turning each block of pixels into channels, as for patches."""
    window = _sliding(op, x, w, settings)
    if set(window.dilations) != {1} or any(
        k % s for k, s in zip(window.kernel, window.strides, strict=True)
    ):
        raise Error("its filters do not consist of whole strides")
    image, filters = (_phases(op, t, window.strides, into=1) for t in (window.padded(x), w))
    return op.Conv(image, filters, b, group=group)


@without("Conv", "strides")
def by_skipping(op: Builder, x: Expr, w: Expr, b: Expr | None = None, **settings: Any) -> Results:
    window = _sliding(op, x, w, settings)
    plain = settings | {"strides": None, "pads": None, "auto_pad": None}
    dense, rank = op.Conv(window.padded(x), w, b, **plain), len(window.kernel)
    return op.Slice(dense, [0] * rank, [idioms.END] * rank, window.axes, window.strides)


@without("Conv", "dilations")
def by_phases(
    op: Builder, x: Expr, w: Expr, b: Expr | None = None, *, group: int, **settings: Any
) -> Results:
    """Removes the dilations by convolving each phase of the pixels as an image of its own."""
    window = _sliding(op, x, w, settings)
    gaps, rank = window.dilations, len(window.kernel)
    whole = [idioms.divided(n + (d - 1), d) * d for n, d in zip(window.covered, gaps, strict=True)]
    after = [
        n - size - before
        for n, size, before in zip(whole, window.sizes, window.before, strict=True)
    ]
    y = op.Conv(_phases(op, pad(op, x, window.before, after), gaps, into=0), w, b, group=group)
    batch, (_, outputs, *short) = idioms.extent(op, x, 0), idioms.extents(op, y)
    apart = idioms.reshape(op, y, [batch, *gaps, outputs, *short])
    woven = op.Transpose(apart, perm=np.argsort(_phase_order(rank, into=0)))
    dense = idioms.reshape(
        op, woven, [batch, outputs, *(n * d for n, d in zip(short, gaps, strict=True))]
    )
    ends = [n - (span - 1) for n, span in zip(window.covered, window.spans, strict=True)]
    return op.Slice(dense, [0] * rank, ends, window.axes, window.strides)


def _in_tiles(tile: int) -> Callable[..., Results]:
    def rule(op: Builder, x: Expr, w: Expr, b: Expr | None = None, **settings: Any) -> Results:
        window = _sliding(op, x, w, settings)
        padded, kernel, gaps = window.padded(x), np.array(window.kernel), np.array(window.dilations)
        plain = settings | {"kernel_shape": None, "pads": None, "auto_pad": None}

        def piece(starts: Sequence[int]) -> Expr:
            ends = np.minimum(np.add(starts, tile), kernel)
            cut = [int(-n) or idioms.END for n in (kernel - ends) * gaps]
            image = op.Slice(padded, starts * gaps, cut, window.axes)
            return op(op.Conv(image, op.Slice(w, starts, ends, window.axes), **plain))

        corners = product(*(range(0, k, tile) for k in window.kernel))
        return _biased(op, reduce(Expr.__add__, map(piece, corners)), b)

    rule.__name__ = f"in_tiles_of_{tile}"
    return rule


for _tile in _TILES:
    without("Conv", "kernel_shape")(_in_tiles(_tile))


@decomposition("ConvTranspose")
def conv_transpose(
    op: Builder, x: Expr, w: Expr, b: Expr | None = None, *, group: int, **settings: Any
) -> Results:
    """A convolution with the mirrored filters, over the input with zeros between its elements."""
    inputs, outputs, *kernel = idioms.extents(op, w)
    window = Sliding.of(
        op,
        idioms.extents(op, x)[2:],
        settings["kernel_shape"] or kernel,
        settings | {"auto_pad": "NOTSET"},
    )
    before, after = [], []
    for axis, (cut, rest) in enumerate(_transposed_pads(op, window, settings)):
        x = _spaced(op, x, 2 + axis, window.strides[axis])
        before.append(window.spans[axis] - 1 - cut)
        after.append(window.spans[axis] - window.strides[axis] - rest)
    back, share = [-1] * len(kernel), idioms.divided(inputs, group)
    flipped = op.Slice(w, back, [-idioms.END] * len(back), window.axes, back)
    grouped = idioms.reshape(op, flipped, [group, share, outputs, idioms.volume(kernel)])
    filters = idioms.reshape(
        op, idioms.swap_axes(op, grouped, 1, 2), [group * outputs, share, *kernel]
    )
    return op.Conv(pad(op, x, before, after), filters, b, group=group, dilations=window.dilations)


def _transposed_pads(
    op: Builder, window: Sliding, settings: Settings
) -> Iterator[tuple[Extent, Extent]]:
    """What is cut from each end of each axis of the full result."""
    rank, auto_pad = len(window.kernel), settings["auto_pad"]
    added, wanted = (
        settings["output_padding"] or [0] * rank,
        (settings["output_shape"] or [])[-rank:],
    )
    for axis, (size, stride, span) in enumerate(
        zip(window.sizes, window.strides, window.spans, strict=True)
    ):
        if wanted or auto_pad.startswith("SAME"):
            excess = span + added[axis] - stride
            excess = excess + size * stride - wanted[axis] if wanted else max(excess, 0)
            cut = idioms.divided(at_least(op, excess, 0) + int(auto_pad != "SAME_UPPER"), 2)
            yield cut, excess - cut - added[axis]
        elif auto_pad == "VALID":
            yield 0, -added[axis]
        else:
            yield window.before[axis], window.after[axis] - added[axis]


def _spaced(op: Builder, x: Expr, axis: int, stride: int) -> Expr:
    """Inserts `stride - 1` zeros after each element along an axis."""
    if stride == 1:
        return x
    sizes = idioms.extents(op, x)
    apart = idioms.reshape(
        op, x, [idioms.volume(sizes[: axis + 1]), 1, idioms.volume(sizes[axis + 1 :])]
    )
    sizes[axis] *= stride
    return idioms.reshape(op, idioms.pad_axis(op, apart, 1, 0, stride - 1), sizes)


@decomposition("Col2Im")
def col2im(op: Builder, x: Expr, image: Expr, block: Expr, **settings: Any) -> Results:
    rank = image.shape[0]
    if not isinstance(rank, int):
        raise Error("the rank of its image is not known")
    sizes, kernel = entries(op, image, rank), entries(op, block, rank)
    window = replace(Sliding.of(op, sizes, [1] * rank, settings), kernel=kernel)  # type: ignore[arg-type]
    full = [
        n + before + after
        for n, before, after in zip(sizes, window.before, window.after, strict=True)
    ]
    batch, depth, count = idioms.extents(op, x)
    channels = idioms.divided(depth, taps := idioms.volume(kernel))
    columns = idioms.reshape(op, x, [batch, channels, taps * count])
    targets = idioms.expand_like(op, op.Reshape(window.places(full), [-1]), columns)
    zeros = idioms.filled(op, [batch, channels, idioms.volume(full)], 0, x)
    sums = idioms.reshape(
        op, idioms.add_at(op, zeros, targets, columns, 2), [batch, channels, *full]
    )
    return pad(op, sums, [-n for n in window.before], [-n for n in window.after])
