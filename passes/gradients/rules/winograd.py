"""Both gradients of a 3 x 3 convolution by Winograd's method, with a quarter of the products.

A tile of 4 x 4 results comes from 6 x 6 pixels. With tile and filter seen as polynomials and
evaluated at six points each way, that is 36 products in place of 144. Every step is a MatMul.
"""

import numpy as np

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.passes.gradients.rules.patches import grid, pixels

_TILE, _KERNEL, _SPAN = 4, 3, 6
_POINTS = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)  # and infinity; these round less than small integers do


def _evaluation(terms: int) -> np.ndarray:
    one_way = np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])
    return np.kron(one_way, one_way)


_OF_TILE = _evaluation(_TILE)
_OF_TURNED_FILTER = _evaluation(_KERNEL)[:, ::-1]
_OF_SPAN = np.linalg.inv(_evaluation(_SPAN)).T


def gradients(op: Builder, g: Expr, x: Expr, w: Expr, margins: list[int]) -> tuple[Expr, Expr]:
    """The gradients of `x` and `w`.

    The first convolves `g`, padded by `margins`, with `w` turned.
    """
    filters, channels, *_ = idioms.extents(op, w)
    batch, size = idioms.extent(op, x, 0), _size(x)
    counts = [-(-length // _TILE) for length in size]

    def evaluated(image: Expr, before: list[int], span: int, matrix: np.ndarray) -> Expr:
        """Evaluates each tile at the points, giving [point, tile, channel]."""
        height, width = padded = [(count - 1) * _TILE + span for count in counts]
        after = [n - m - pad for n, m, pad in zip(padded, _size(image), before, strict=True)]
        corners = grid(op, [batch, *counts], [height * width, _TILE * width, _TILE])
        taps = op.Unsqueeze(grid(op, [span, span], [width, 1]), [1])
        tiles = op.Gather(pixels(op, image, [*before, *after]), taps + corners)
        points = op(matrix, image) @ op.Flatten(tiles)
        return op.Reshape(points, [_SPAN**2, -1, idioms.extent(op, image, 1)])

    spans = evaluated(g, margins[:2], _SPAN, _OF_SPAN)
    turned = op.Gemm(op(_OF_TURNED_FILTER, w), op.Flatten(w, axis=2), transB=1)
    products = spans @ op.Reshape(turned, [_SPAN**2, filters, channels])
    tiles = op.Reshape(op(_OF_TILE.T, x) @ op.Flatten(products), [-1, channels])
    to_x = op.Gather(tiles, _places(op, batch, size, counts))

    sums = idioms.swap_axes(op, spans, 1, 2) @ evaluated(x, [0, 0], _TILE, _OF_TILE)
    to_w = op.Gemm(op.Flatten(sums), op(_OF_TURNED_FILTER, w), transA=1)
    return op.Transpose(to_x, perm=[0, 3, 1, 2]), idioms.reshape_like(op, to_w, w)


def _size(image: Expr) -> list[int]:
    return [length for length in image.shape[2:] if isinstance(length, int)]


def _places(op: Builder, batch: idioms.Extent, size: list[int], counts: list[int]) -> Expr:
    """For each pixel, its row among those ordered by place in the tile, image, and tile."""
    rows, columns = op.Unsqueeze(grid(op, size[:1], [1]), [1]), grid(op, size[1:], [1])
    within = op.Mod(rows, _TILE) * _TILE + op.Mod(columns, _TILE)
    tile = rows / _TILE * counts[1] + columns / _TILE
    image = op.Unsqueeze(idioms.positions(op, batch), [1, 2])
    return (within * batch + image) * (counts[0] * counts[1]) + tile
