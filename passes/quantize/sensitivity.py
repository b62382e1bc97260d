"""What an error in a weight, or in a layer's input, costs at the model's outputs.

Gradients come from a random seed, so that their squares average to the curvature of the error. An
error `d` in row `r` of a weight then costs `rows[r] * d @ moments @ d`: a Kronecker factorization.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from acdc.ir import walk
from acdc.passes.quantize import rounding
from acdc.passes.quantize.layers import Array, Kind, Layer, Weight
from acdc.passes.quantize.rounding import Codes, Factor, Format

_WIDEST = 2304
"""The most columns in one block of moments, which bounds the memory and the time."""
_MOST_POSITIONS = 2048
"""The most positions that are sampled from one batch."""
_LEAST_DAMPING, _DAMPING = 0.01, 0.5
"""The least damping of the moments, and that for as many samples as there are columns."""
_TINY = 1e-30


class Sensitivity:
    def __init__(self, weight: Weight, is_thorough: bool, rounds_inputs: bool) -> None:
        """Unless it `is_thorough`, it keeps no moments between different inputs."""
        self.weight, self._rounds_inputs = weight, rounds_inputs
        layers, (rows, columns) = weight.layers, weight.matrix.shape
        self._groups = groups = layers[0].groups
        is_other = Kind.OTHER in weight.kinds
        self.reads = () if is_other else tuple(layer.x for layer in layers)
        self.slopes = (weight.name,) if is_other else tuple(layer.y for layer in layers)
        self.rows = np.zeros(rows)
        self.squares = np.zeros((groups, columns))
        """The diagonal of the moments, times the sum of the group's `rows`."""
        self.peaks: Array = np.zeros(1)
        """The largest magnitude in each channel of the layer's input."""
        self.is_signed = False
        self.whole_rounding = self.row_rounding = 0.0
        """What a product's input costs in 8 bits: with one range for all, and one for each row."""
        has_inputs = is_thorough and weight.kinds & {Kind.PRODUCT, Kind.CONVOLUTION}
        self._spans = (
            np.array_split(np.arange(columns), -(-columns // _WIDEST)) if has_inputs else []
        )
        self._moments = [np.zeros((groups, len(x), len(x)), np.float32) for x in self._spans]
        self._mass = self._mass_of_squares = 0.0
        self._random = np.random.default_rng(0)
        self._codes: dict[Format, Codes] = {}

    def add(self, values: Mapping[str, Array], gradients: Mapping[str, Array]) -> None:
        if Kind.OTHER in self.weight.kinds:
            g = gradients[self.weight.name].reshape(len(self.rows), -1)
            self._add_rows(np.arange(len(g)), g)
            return
        for layer in (layer for layer in self.weight.layers if layer.y in gradients):
            x, g = values[layer.x], gradients[layer.y]
            if g.size and layer.kind == Kind.TABLE:
                self._add_rows(x.ravel(), g.reshape(x.size, -1))
            elif g.size:
                self._add_products(layer, x, g)

    @property
    def is_felt(self) -> bool:
        return bool(0 < self.rows.sum() < np.inf and 0 < self.squares.sum() < np.inf)

    @cached_property
    def factors(self) -> list[Factor]:
        found, sums = [], self._sums()
        samples = self._mass**2 / max(self._mass_of_squares, _TINY**10)
        for span in self._spans if self._mass else ():
            moments, squares = self._moments.pop(0) / sums[..., None], self.squares[:, span] / sums
            damping = np.clip(_DAMPING * len(span) / samples, _LEAST_DAMPING, 1)
            floor = _LEAST_DAMPING * np.median(squares, 1)[:, None] + 1e-6 * squares.mean() + _TINY
            np.einsum("gii->gi", moments)[:] = squares * (1 + damping) + floor
            found.append(Factor.of(moments, span[0]))
        return found

    def error(self, format: Format) -> float:
        costs = rounding.pivots(self.factors) if self.factors else self.squares / self._sums()
        return float(self.rows @ rounding.expected_errors(self.weight.matrix, format, costs))

    @cached_property
    def spread(self) -> Array:
        """About how large each row's results are."""
        squares = np.square(self.weight.matrix).reshape(self._groups, -1, self.squares.shape[1])
        return np.sqrt(squares @ (self.squares / self._sums())[..., None]).ravel()

    @cached_property
    @np.errstate(over="ignore", invalid="ignore")
    def error_in_float16(self) -> float:
        matrix = self.weight.matrix
        errors = np.square(matrix.astype(np.float16) - matrix).reshape(
            self._groups, -1, matrix.shape[1]
        )
        return float(self.rows @ (errors @ (self.squares / self._sums())[..., None]).ravel())

    def codes(self, format: Format, least: Array | float = 0) -> Codes:
        if format not in self._codes:
            self._codes[format] = rounding.rounded(self.weight.matrix, format, self.factors, least)
        return self._codes[format]

    def _sums(self) -> Array:
        return np.asarray(self.rows.reshape(self._groups, -1).sum(1, keepdims=True) + _TINY)

    def _add_rows(self, numbers: Array, g: Array) -> None:
        """Accumulates the squared gradients of rows that are looked up, and so have no input."""
        squares = np.square(g)
        np.add.at(self.rows, numbers, squares.sum(1))
        self.squares += squares.sum(0)

    def _add_products(self, layer: Layer, x: Array, g: Array) -> None:
        axis = 1 if layer.kind == Kind.CONVOLUTION else x.ndim - 1
        others = tuple(n for n in range(x.ndim) if n != axis)
        lows = x.min(others)
        self.peaks = np.maximum(self.peaks, np.maximum(x.max(others), -lows))
        self.is_signed |= bool(lows.min() < -self.peaks.max() / 8)
        squares = np.square(g)
        self.rows += squares.sum(others)
        energies = squares.sum(axis).ravel().astype(float)
        if not 0 < (total := energies.sum()) < np.inf:
            return
        chances = np.minimum(energies * (_MOST_POSITIONS / total), 1)
        if len(energies) <= _MOST_POSITIONS:
            chances = np.ceil(chances)
        (chosen,) = (self._random.random(len(chances)) < chances).nonzero()
        masses = energies[chosen] / chances[chosen]
        self._mass += masses.sum()
        self._mass_of_squares += masses @ masses
        if layer.kind == Kind.CONVOLUTION:
            rows = _patches(layer, x, g.shape, chosen)
        else:
            rows = x.reshape(-1, x.shape[-1])[chosen]
            if self._rounds_inputs:
                self._add_rounding(x, rows, g.reshape(-1, g.shape[-1])[chosen], chances[chosen])
        rows = rows * np.sqrt(masses).astype(np.float32)[:, None]
        grouped = rows.reshape(len(rows), self._groups, -1).swapaxes(0, 1)
        shares = squares.sum(others).reshape(self._groups, -1).sum(1) / total
        self.squares += np.einsum("gnk,gnk->gk", grouped, grouped) * shares[:, None]
        for span, moments in zip(self._spans, self._moments, strict=True):
            part = np.ascontiguousarray(grouped[..., span[0] : span[-1] + 1])
            moments += (part.swapaxes(1, 2) @ part) * np.float32(shares[:, None, None])

    def _add_rounding(self, x: Array, rows: Array, g: Array, chances: Array) -> None:
        slopes, squares = np.square(g @ self.weight.matrix), np.square(rows)

        def cost(steps: Array | np.float32) -> float:
            noise = np.minimum(squares, np.float32(steps**2 / 12))
            return float(np.einsum("nk,nk->n", slopes, noise) @ (1 / chances))

        self.whole_rounding += cost((max(x.max(), 0) - min(x.min(), 0)) / np.float32(255))
        self.row_rounding += cost(abs(rows).max(1, keepdims=True) * (2 / 255))


def _patches(layer: Layer, x: Array, result: tuple[int, ...], chosen: Array) -> Array:
    """What a Conv sees at the `chosen` positions, in the order of its filters."""
    node, kernel = layer.node, np.array(layer.shape[2:])
    strides, dilations = (
        np.array(walk.attribute(node, name, [1] * len(kernel))) for name in ("strides", "dilations")
    )
    reach = (kernel - 1) * dilations + 1
    missing = np.maximum((np.array(result[2:]) - 1) * strides + reach - x.shape[2:], 0)
    before = {"SAME_UPPER": missing // 2, "SAME_LOWER": missing - missing // 2}.get(
        walk.attribute(node, "auto_pad"), walk.attribute(node, "pads", 0 * kernel)[: len(kernel)]
    )
    rims = list(zip(before, np.maximum(missing - before, 0), strict=True))
    padded = np.pad(x, [(0, 0), (0, 0), *rims]) if np.any(rims) else x
    windows: Any = sliding_window_view(padded, tuple(reach), tuple(range(2, x.ndim)))
    example, *places = np.unravel_index(chosen, (result[0], *result[2:]))
    corners = (place * stride for place, stride in zip(places, strides, strict=True))
    taken = windows[example, :, *corners, *(slice(None, None, n) for n in dilations)]
    return np.reshape(taken, (len(chosen), -1))
