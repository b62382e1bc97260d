"""Judges a gradient by how the function really changes along a few directions."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from acdc.runtime.judge.agreement import Verdict

Array = NDArray[Any]

_STEPS = (3e-2, 1e-2, 3e-3, 1e-3, 3e-4)
"""Step sizes, relative to the source's. Large ones cross kinks; small ones drown in rounding."""
_TOLERANCE = 0.02
_SETTLED = 0.1


class _Secant(NamedTuple):
    step: float
    above: float
    below: float
    noise: float

    @property
    def slope(self) -> float:
        return (self.above - self.below) / (2 * self.step)

    def roughness(self, middle: float, slope: float) -> float:
        """How far the one-sided slopes are from `slope`. Their mean would hide a narrow spike."""
        sides = (self.above - middle) / self.step, (middle - self.below) / self.step
        return max(abs(side - slope) for side in sides) - 2 * self.noise


def typical_size(x: Array) -> float:
    return float(np.linalg.norm(x.astype(np.float64)) / np.sqrt(x.size or 1)) or 1.0


def judge(
    function: Callable[[Array], float], at: Array, gradient: Array, rounding: float
) -> Verdict:
    """Checks the gradient at a point. `rounding` bounds the function's rounding error."""
    if gradient.shape != at.shape:
        return Verdict("failed", f"its shape is {gradient.shape}, not {at.shape}")
    if not at.size:
        return Verdict("not checked", "it is empty")
    wide = gradient.astype(np.float64)
    if not np.isfinite(wide).all():
        return Verdict("failed", "it is not finite, though the outputs are")

    def within(part: Array) -> Verdict:
        # The first direction gives a strong signal; the second finds a gradient that is missing.
        directions = [part * wide, part * np.random.default_rng(0).standard_normal(at.shape)]
        verdicts = [
            _along(function, at, wide, d / np.abs(d).max(), rounding) for d in directions if d.any()
        ]
        return next((v for v in verdicts if v.status == "failed"), verdicts[0])

    whole = within(np.ones(at.shape))
    if whole.status != "not checked" or at.size == 1:
        return whole
    # A function may be smooth in some of its arguments only.
    is_early = np.arange(at.size).reshape(at.shape) < at.size // 2
    halves = {"first": within(is_early), "second": within(~is_early)}
    for status in ("failed", "passed"):
        if found := [name for name, verdict in halves.items() if verdict.status == status]:
            where = f", in its {found[0]} half only" if len(found) == 1 else ""
            return Verdict(status, halves[found[0]].detail + where)
    return whole


def _along(
    function: Callable[[Array], float],
    at: Array,
    gradient: Array,
    direction: Array,
    rounding: float,
) -> Verdict:
    wide = at.astype(np.float64)
    scale = typical_size(wide)
    claimed = float(np.vdot(gradient, direction))
    secants: list[_Secant] = []
    for step in (scale * relative for relative in _STEPS):
        up, down = (np.asarray(wide + sign * step * direction).astype(at.dtype) for sign in (1, -1))
        secant = _Secant(step, function(up), function(down), rounding / step)
        error, size = abs(secant.slope - claimed), max(abs(secant.slope), abs(claimed))
        if error <= _TOLERANCE * size and secant.noise <= _SETTLED * size:
            return Verdict(
                "passed", f"within {error / size if size else 0:.1e} of finite differences"
            )
        if not secants and size <= secant.noise:
            return Verdict("passed", "zero, within rounding, as are finite differences")
        secants.append(secant)
    settled = [
        (abs(a.slope - b.slope) + b.noise, b.slope)
        for a, b in pairwise(secants)
        if np.isfinite([a.slope, b.slope]).all()
    ]
    doubt, slope = min(settled, default=(np.inf, np.nan))
    # A slope that drifts with the step, as across kinks, may still be on its way to the claim.
    drift = max(abs(secant.slope - slope) - secant.noise for secant in secants[1:])
    # On a kink, the claim may rightly be the slope of either side.
    roughness = max(secants[-1].roughness(function(at), slope), 0)
    is_off = abs(slope - claimed) > _TOLERANCE * abs(slope) + 4 * max(doubt, drift) + 2 * roughness
    if is_off and max(drift, roughness) <= abs(slope) / 2:
        return Verdict("failed", f"its slope is {claimed:.6g}; finite differences give {slope:.6g}")
    return Verdict("not checked", "finite differences are too noisy here to tell")
