"""Whether two results agree."""

from typing import Any

import numpy as np

from acdc.passes.report import Report

EXACT, ROUGH, HALVED = 1e-3, 2e-2, 1e-1
"""For the worst element: after exact steps, an approximation, and a change to 16-bit floats."""
_AS_GOOD_AS_EXACT = 1e-5
NOT_FINITE = "it is infinite or NaN where the original is not"


def is_float(content: Any) -> bool:
    return isinstance(content, np.ndarray) and content.dtype.kind == "f"


def difference(expected: Any, actual: Any, tolerance: float = EXACT) -> tuple[str, str]:
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        found = [difference(a, b, tolerance) for a, b in zip(expected, actual, strict=True)]
        return next((d for d in found if d[0] == "failed"), ("passed", "every element agrees"))
    if isinstance(expected, dict) and isinstance(actual, dict) and list(expected) == list(actual):
        expected, actual = (np.array([*one.values()]) for one in (expected, actual))
    if not is_float(expected) or not is_float(actual) or expected.shape != actual.shape:
        return (
            ("passed", "equal") if np.array_equal(expected, actual) else ("failed", "they differ")
        )
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return "failed", "they differ in their infinities or NaNs"
    if not np.isfinite(actual[finite]).all():
        return "failed", NOT_FINITE
    if expected.size and not finite.any():
        return "not checked", "it is not finite on these inputs. Try --input"
    error = relative_error(expected[finite].astype(np.float64), actual[finite].astype(np.float64))
    tolerance = max(tolerance, ROUGH * (expected.dtype == np.float16))
    detail = f"relative error {error:.1e}" if error else "equal"
    return "passed" if error <= tolerance else "failed", detail


def relative_error(wanted: Any, got: Any) -> float:
    """Of the worst element, beside its own size and a typical one. All are finite."""
    # Fused kernels round differently. The median keeps a mask's huge values from hiding the rest.
    typical = float(np.median(np.abs(wanted[wanted != 0]))) if wanted.any() else 1.0
    # Where nearly all is zero, as in a map of probabilities, the median is only rounding.
    typical = max(typical, 1e-3 * min(float(np.abs(wanted).max(initial=0)), 1))
    return float(np.max(np.abs(got - wanted) / (np.abs(wanted) + typical), initial=0))


def tolerance_for(report: Report) -> float:
    if any("float16" in name for name in report.converted.values()):
        return HALVED
    is_rough = any(b is None or b > _AS_GOOD_AS_EXACT for b in report.approximated.values())
    return ROUGH if is_rough or any("float16" in name for name in report.converted) else EXACT
