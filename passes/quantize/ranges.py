"""What rounding a computed value costs: its histogram, weighted by its squared gradient."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from acdc.passes.quantize.layers import Array

_SHIFT = 19
"""The bits that a bin drops from a float32: it keeps the sign, the exponent and four more."""
_BINS = 1 << 32 - _SHIFT
_EVEN_SHARE = 0.02
"""The weight that all elements get, so that errors count where a gradient vanishes."""
_CUT_WEIGHT, _UNSEEN = 4, 1.1
"""The weight of clipping errors, which all point one way, and the margin for later inputs."""
_ENDS = 2.0 ** -np.arange(0, 7, 0.125)
_HALF = np.finfo(np.float16)


class Grid(NamedTuple):
    scale: float
    zero: int
    """The zero point of uint8 codes. Symmetric ones are int8, and have none."""
    error: float


class Histogram:
    def __init__(self, name: str) -> None:
        self.reads = self.slopes = (name,)
        self.low = self.high = 0.0
        self._weights = np.zeros(_BINS)

    def add(self, values: Mapping[str, Array], gradients: Mapping[str, Array]) -> None:
        x, g = values[self.reads[0]].ravel(), gradients[self.reads[0]].ravel()
        if not x.size or x.size != g.size:
            return
        self.low, self.high = np.minimum(self.low, x.min()), np.maximum(self.high, x.max())
        bins, squares = x.view(np.uint32) >> _SHIFT, np.square(g)
        squares += _EVEN_SHARE * squares.mean()
        self._weights += np.bincount(bins, squares, _BINS)

    @property
    def peak(self) -> float:
        return float(np.maximum(self.high, -self.low))

    @property
    def is_felt(self) -> bool:
        """Whether a finite gradient reached the value. Without one, its cost is not known."""
        return bool(0 < self._weights.sum() < np.inf and np.isfinite(self.peak))

    def error_in_float16(self) -> float:
        x, weights = self._bins()
        steps = np.maximum(2 ** np.floor(np.log2(abs(x))) * _HALF.eps, _HALF.smallest_subnormal)
        return float(weights @ np.minimum(steps**2 / 12, x**2))

    def grid(self, is_symmetric: bool) -> Grid:
        """The range with the least error, between rounding and cutting off."""
        x, weights = self._bins()

        def errors(low: Array, high: Array) -> Array:
            low, high = low[:, None], high[:, None]
            far = np.clip(x * _UNSEEN, self.low, self.high)
            cut = far - np.clip(far, low, high)
            noise = np.minimum(((high - low) / 255) ** 2 / 12, x**2)
            return np.asarray((noise + _CUT_WEIGHT * cut**2) @ weights)

        ends = np.array([self.low, self.high], float)
        if is_symmetric:
            costs = errors(-self.peak * _ENDS, self.peak * _ENDS)
            return Grid(self.peak * _ENDS[costs.argmin()] / 127 or 1.0, 0, costs.min())
        for side in (1, 0, 1):
            tried = np.tile(ends, (len(_ENDS), 1))
            tried[:, side] = (self.low, self.high)[side] * _ENDS
            ends = tried[(costs := errors(*tried.T)).argmin()]
        scale = (ends[1] - ends[0]) / 255 or 1.0
        return Grid(scale, round(-ends[0] / scale), costs.min())

    def _bins(self) -> tuple[Array, Array]:
        (used,) = self._weights.nonzero()
        middles = (used.astype(np.uint32) << _SHIFT | 1 << _SHIFT - 1).view(np.float32)
        return middles.astype(float), self._weights[used]
