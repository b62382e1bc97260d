"""Rounds a matrix so that the errors of its columns cancel in the layer's result."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from acdc.passes.quantize.layers import Array

_SHRINKINGS = (1, 0.94, 0.88, 0.82)
"""The factors to try on a block's range. With few bits, cutting off its ends pays."""
_COLUMNS_AT_ONCE, _ELEMENTS_AT_ONCE = 64, 1 << 18
_TINY = np.float32(1e-30)


class Format(NamedTuple):
    """Codes from `low` to `high`, with a scale for each block of a row, or for the whole row."""

    low: int
    high: int
    block: int | None = None

    @property
    def bits(self) -> int:
        return 4 if self.high < 16 else 8

    @property
    def resolution(self) -> int:
        """The number of steps by which tuning paces itself. Those of 4 bits would overshoot."""
        return max(self.high - self.low, 64)

    def fits(self, columns: int) -> bool:
        return (self.block or 0) <= columns

    def size(self, rows: int, columns: int) -> float:
        """The bytes of a matrix in this format. A block has a scale and a zero point."""
        if self.block is None:
            return rows * (columns + 4)
        return rows * -(-columns // self.block) * (4 + (self.block + 1) * self.bits / 8)


BYTES = Format(-127, 127)
PAIRED_BYTES = Format(-64, 64)
"""Seven-bit codes, since without VNNI a CPU adds two products in 16 bits, which would saturate."""


class Codes(NamedTuple):
    """A quantized matrix, `(codes - zeros) * scales`. The last two have a column for each block."""

    codes: Array
    scales: Array
    zeros: Array


class Factor(NamedTuple):
    """A Cholesky factor: an error `d` costs the squared norm of `d[order] @ upper`."""

    order: Array
    """The columns, the weightiest first."""
    upper: Array
    """A triangular matrix for each group of rows."""

    @classmethod
    def of(cls, moments: Array, first: int) -> "Factor":
        """Factors each group's `moments`, which are of the inputs from the `first` on."""
        order = np.argsort(np.einsum("gii->i", moments), kind="stable")
        lower = np.linalg.cholesky(moments[:, order[:, None], order].astype(np.float64))
        return cls(order[::-1] + first, lower[:, ::-1, ::-1].astype(np.float32))


def pivots(factors: Sequence[Factor]) -> Array:
    """For each group and column: what rounding costs, once later columns have made up for it."""
    found = np.concatenate([np.einsum("gii->gi", one.upper) ** 2 for one in factors], axis=1)
    return found[:, np.argsort(np.concatenate([one.order for one in factors]))]


def expected_errors(matrix: Array, format: Format, costs: Array) -> Array:
    """Each row's expected error, if rounding is noise. `costs` are for each group and column."""
    block = format.block or matrix.shape[1]
    steps = np.concatenate([_grid(_blocks(part, block), format, 1)[0] for part in _parts(matrix)])
    by_block = _blocks(costs, block).sum(-1)[:, None]
    return np.ravel((steps.reshape(len(costs), -1, steps.shape[1]) ** 2 * by_block).sum(-1) / 12)


def rounded(
    matrix: Array, format: Format, factors: Sequence[Factor], least: Array | float
) -> Codes:
    """Quantizes a matrix, to the nearest code if there are no `factors`.

    No scale is below `least`.
    """
    costs = pivots(factors).mean(0) if factors else np.ones(matrix.shape[1], np.float32)
    grids = zip(*(_best_grid(part, format, costs) for part in _parts(matrix)), strict=True)
    scales, zeros = map(np.concatenate, grids)
    scales = np.maximum(scales, np.reshape(least, (-1, 1))).astype(np.float32)
    codes = np.empty(matrix.shape, np.int8 if format.low < 0 else np.uint8)
    blocks = np.arange(matrix.shape[1]) // (format.block or matrix.shape[1])
    if not factors:
        codes[:] = np.clip(
            np.rint(matrix / scales[:, blocks]) + zeros[:, blocks], format.low, format.high
        )
    for factor in factors:
        own = _compensated(
            matrix[:, factor.order], scales, zeros, blocks[factor.order], format, factor
        )
        codes[:, factor.order] = own
    return Codes(codes, scales, zeros.astype(codes.dtype))


def _compensated(
    matrix: Array, scales: Array, zeros: Array, blocks: Array, format: Format, factor: Factor
) -> Array:
    """Rounds each column so that it best undoes the errors of those before it, as in GPTQ."""

    def by_column(x: Array) -> Array:
        return np.ascontiguousarray(x.reshape(len(factor.upper), -1, x.shape[1]).swapaxes(1, 2))

    exact, scales, zeros = map(by_column, (matrix, scales, zeros))
    feedback = (factor.upper / np.einsum("gii->gi", factor.upper)[:, None]).swapaxes(1, 2).copy()
    codes, errors = np.empty_like(exact), np.zeros_like(exact)
    lows, highs = format.low - zeros, format.high - zeros
    for start in range(0, len(blocks), _COLUMNS_AT_ONCE):
        near = slice(start, start + _COLUMNS_AT_ONCE)
        aims = exact[:, near] + feedback[:, near, :start] @ errors[:, :start]
        for k, block in enumerate(blocks[near], start):
            aim = aims[:, k - start] + (feedback[:, k, None, start:k] @ errors[:, start:k])[:, 0]
            steps = np.rint(aim / scales[:, block])
            codes[:, k] = np.minimum(np.maximum(steps, lows[:, block]), highs[:, block])
            errors[:, k] = exact[:, k] - codes[:, k] * scales[:, block]
    return np.reshape((codes + zeros[:, blocks]).swapaxes(1, 2), matrix.shape)


def _best_grid(rows: Array, format: Format, costs: Array) -> tuple[Array, Array]:
    blocks = _blocks(rows, format.block or rows.shape[1])
    if format.bits == 8:
        return _grid(blocks, format, 1)
    grids, errors = [_grid(blocks, format, shrinking) for shrinking in _SHRINKINGS], []
    for scales, zeros in ((a[..., None], b[..., None]) for a, b in grids):
        error = np.clip(np.rint(blocks / scales), -zeros, format.high - zeros) * scales - blocks
        errors.append(np.einsum("rbk,bk->rb", error**2, _blocks(costs[None], blocks.shape[2])[0]))
    best = np.argmin(errors, 0)
    return np.choose(best, [one[0] for one in grids]), np.choose(best, [one[1] for one in grids])


@np.errstate(over="ignore", invalid="ignore")
def _grid(blocks: Array, format: Format, shrinking: float) -> tuple[Array, Array]:
    low, high = np.minimum(blocks.min(-1), 0), np.maximum(blocks.max(-1), 0)
    if format.low < 0:
        return np.maximum(np.maximum(high, -low) / format.high, _TINY), np.zeros_like(low)
    scales = np.maximum((high - low) * (shrinking / format.high), _TINY)
    return scales, np.clip(np.rint(-low * shrinking / scales), 0, format.high)


def _blocks(rows: Array, size: int) -> Array:
    padded = np.pad(rows, [(0, 0), (0, rest)]) if (rest := -rows.shape[1] % size) else rows
    return padded.reshape(len(rows), -1, size)


def _parts(matrix: Array) -> Iterator[Array]:
    """Yields some rows at a time, few enough to stay in the cache."""
    count = max(_ELEMENTS_AT_ONCE // matrix.shape[1], 1)
    return (np.ascontiguousarray(matrix[n : n + count]) for n in range(0, len(matrix), count))
