"""A convolution's filter gradient as one matrix product, of `g` with the image's patches."""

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


def pointwise_filter_gradient(op: Builder, x: Expr, g: Expr, w: Expr, area: int) -> Expr:
    """For a kernel of one pixel, a product for each image needs no copy of it."""
    rows, columns = (op.Reshape(t, [0, 0, area]) for t in (g, x))
    products = rows @ idioms.swap_axes(op, columns, 1, 2)
    return idioms.reshape_like(op, op.ReduceSum(products, [0], keepdims=0), w)
