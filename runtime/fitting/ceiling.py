"""The error that no rounding excuses in a whole model that runs in narrow floats.

The judge allows what a model makes of its rounding, so that the search blames no sound node. That
explains an error, but does not make the result fit for use.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from acdc.ir.errors import Check
from acdc.runtime.judge.agreement import FAILED
from acdc.runtime.judge.precision import FLOAT16, Precision

_WITH_CODES = 5e-2
"""For a quantized model, where rounding also tips codes: a dozen of the 255 steps of 8 bits."""


class Deviation(NamedTuple):
    output: str
    case: str
    worst: float
    """The largest absolute error."""
    largest: float
    """The largest magnitude in the original's output."""

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, output: str, case: str, expected: Any, actual: Any) -> Self | None:
        if np.shape(expected) != np.shape(actual) or np.asarray(expected).dtype.kind != "f":
            return None
        is_finite = np.isfinite(expected)
        right, found = (np.asarray(x)[is_finite].astype(float) for x in (expected, actual))
        gaps = np.where(np.isfinite(found), np.abs(found - right), np.inf)
        return cls(output, case, float(gaps.max(initial=0)), float(np.abs(right).max(initial=0)))


def breaches(
    deviations: Sequence[Deviation], precision: Precision, is_quantized: bool
) -> Iterator[Check]:
    """Yields a failure for each output that is off by more than the ceiling."""
    # Twice the tolerance is the most that the judge grants any element without an excuse.
    ceiling = max(2 * precision.tolerance, _WITH_CODES * is_quantized)
    for output in dict.fromkeys(one.output for one in deviations) if precision >= FLOAT16 else ():
        own = [one for one in deviations if one.output == output]
        # Where an input leaves an output near zero, the other inputs give its scale.
        least = precision.tolerance * max(one.largest for one in own) or 1
        share, case = max((one.worst / max(one.largest, least), one.case) for one in own)
        if share > ceiling:
            detail = f"it is off by {share:.1%} of its largest value, and {ceiling:.0%} is allowed"
            yield Check(output, FAILED, detail + f" (on {case})" * bool(case))
