"""A convolution's filter gradient as one matrix product, of `g` with the image's patches."""

import math
from collections.abc import Sequence
from operator import mul

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import Extent
from acdc.passes.gradients.rules.windows import Window


def grid(op: Builder, counts: Sequence[Extent], steps: Sequence[Extent]) -> Expr:
    """The offsets of a lattice's points, as a vector. Its last axis runs fastest."""
    offsets = op([0])
    for count, step in zip(counts, steps, strict=True):
        along = idioms.positions(op, count) * step
        offsets = op.Reshape(op.Unsqueeze(offsets, [1]) + along, [-1])
    return offsets


def pixels(op: Builder, image: Expr, pads: Sequence[Extent]) -> Expr:
    """A padded image as a matrix with a row for each pixel, so that Gather copies whole rows."""
    last, rank = idioms.move_axis(op, image, 1, -1), len(pads) // 2
    if any(isinstance(pad, Expr) or pad for pad in pads):
        last = op.Pad(last, [0, *pads[:rank], 0, 0, *pads[rank:], 0])
    return op.Flatten(last, axis=rank + 1)


def filter_gradient(window: Window, x: Expr, g: Expr) -> Expr:
    op, sizes = window.op, window.covered
    batch, channels, filters = (idioms.extent(op, t, a) for t, a in ((x, 0), (x, 1), (g, 1)))
    image, *pitches = (idioms.volume(sizes[axis:]) for axis in range(len(sizes) + 1))
    strides, gaps = (list(map(mul, pitches, each)) for each in (window.strides, window.dilations))
    corners = op.Unsqueeze(grid(op, [batch, *window.narrow], [image, *strides]), [1])
    patches = op.Gather(pixels(op, x, window.tight_pads), corners + grid(op, window.kernel, gaps))
    product = op.Flatten(idioms.swap_axes(op, g, 0, 1)) @ op.Flatten(patches)
    shaped = idioms.reshape(op, product, [filters, *window.kernel, channels])
    return idioms.move_axis(op, shaped, -1, 1)


def shared_shifts(window: Window, x: Expr, g: Expr, shape: Sequence[int], group: int) -> Expr:
    """The filters' gradient with channels first and groups, in which `g` may share the shifts.

    A kernel of 3 x 3 then needs three copies of each, in place of nine of the image.
    """
    op, sizes, (filters, channels, *kernel) = window.op, window.covered, shape
    share, batch, reach = filters // group, idioms.extent(op, x, 0), window.dilations[-1]
    others, last = math.prod(kernel[:-1]) * channels, kernel[-1]
    moves = window.strides[-1] == 1 and others + last * share < others * last + share
    shifts, places = (last, sizes[-1]) if moves else (1, window.narrow[-1])

    def taken(image: Expr, corners: Expr, taps: Expr, rows: int) -> Expr:
        flat = op.Flatten(idioms.swap_axes(op, image, 0, 1))
        copies = op.Gather(flat, op.Unsqueeze(taps, [1]) + corners, axis=1)
        return op.Reshape(copies, [group, rows, -1])

    image, *pitches = (idioms.volume(sizes[axis:]) for axis in range(len(sizes) + 1))
    strides, gaps = (list(map(mul, pitches, each)) for each in (window.strides, window.dilations))
    corners = grid(op, [batch, *window.narrow[:-1], places], [image, *strides])
    taps = grid(op, [*kernel[:-1], last // shifts], gaps)
    right = taken(window.pad(x, window.tight_pads), corners, taps, others * last // shifts)
    if moves:
        rim = [*[0] * (len(kernel) - 1), span := (last - 1) * reach]
        lines = idioms.volume([batch, *window.narrow[:-1]])
        corners = grid(op, [lines, places], [places + span, 1])
        offsets = op([span - tap * reach for tap in range(last)])
        left = taken(window.pad(g, rim * 2), corners, offsets, share * last)
    else:
        left = op.Reshape(idioms.swap_axes(op, g, 0, 1), [group, share, -1])
    product = left @ idioms.swap_axes(op, right, 1, 2)
    if moves:
        product = idioms.swap_axes(op, op.Reshape(product, [filters, last, others]), 1, 2)
    return op.Reshape(product, list(shape))


def pointwise_filter_gradient(op: Builder, x: Expr, g: Expr, w: Expr, area: int) -> Expr:
    """The filters' gradient for a kernel of one pixel: a product for each image, without a copy."""
    rows, columns = (op.Reshape(t, [0, 0, area]) for t in (g, x))
    products = rows @ idioms.swap_axes(op, columns, 1, 2)
    return idioms.reshape_like(op, op.ReduceSum(products, [0], keepdims=0), w)
