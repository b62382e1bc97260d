"""Whether an output is right.

An element may be off by a share of its own size and of its like's, which are those in its row,
column or channel. Beyond that, it may be off as far as it moves when the reference itself rounds
differently. So a detector's scores are not judged by its boxes, nor logits by a mask's huge values.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from acdc.runtime.judge.precision import Precision

Array = NDArray[Any]

PASSED, FAILED, NOT_CHECKED = "passed", "failed", "not checked"
UNSTABLE = "the original magnifies a change in a last bit"
_MARGIN_EACH, _MARGIN_IN_ALL = 16, 3
"""How many times the noise one element may be off, and many together."""
_LARGE, _FARTHEST = 0.02, 0.2
"""Errors as shares of an output's norm: a large one, and one that never counts as right."""
_MANY = 64


class Verdict(NamedTuple):
    status: str
    detail: str
    error: float = 0
    """The worst element's error, relative to its own size plus the median."""


def judge(
    expected: Any, actual: Any, precision: Precision, perturbed: Callable[[], Iterable[Any]]
) -> Verdict:
    """Judges an output. `perturbed()` yields `expected` with other rounding, as often as needed."""
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        return _sequence(expected, actual, precision, perturbed)
    if isinstance(expected, dict) and isinstance(actual, dict) and list(expected) == list(actual):
        return judge(
            _values(expected), _values(actual), precision, lambda: map(_values, perturbed())
        )
    if _are_numbers(expected) and _are_numbers(actual) and expected.shape == actual.shape:
        return _numbers(expected, actual, precision, perturbed)
    if _are_equal(expected, actual):
        return Verdict(PASSED, "equal")
    detail = "they differ"
    if _are_numbers(expected) and _are_numbers(actual):
        detail = f"its shape is {list(actual.shape)}, not {list(expected.shape)}"
    is_steady = all(_outline(again) == _outline(expected) for again in perturbed())
    return Verdict(FAILED, detail) if is_steady else _unstable(detail)


@np.errstate(all="ignore")
def relative_error(expected: Array, actual: Array) -> float:
    """The worst error where `expected` is finite, relative to the element plus the median."""
    size, gap = _magnitudes(expected), _gap(expected, actual)
    sample = size.ravel()[:: size.size // 10_007 + 1]
    median = float(np.median(sample[sample > 0])) if sample.any() else 1.0
    # Where nearly all is zero, as in a map of probabilities, the median is only rounding.
    median = max(median, 1e-3 * min(float(size.max(initial=0)), 1))
    return float(np.max(gap / (size + median), initial=0))


@np.errstate(all="ignore")
def error_in_norm(expected: Array, actual: Array) -> float:
    return _norm(_gap(expected, actual)) / (_norm(_magnitudes(expected)) or 1)


def _sequence(
    expected: list[Any],
    actual: list[Any],
    precision: Precision,
    perturbed: Callable[[], Iterable[Any]],
) -> Verdict:
    def element(index: int) -> Verdict:
        alike = lambda: (one[index] for one in perturbed() if len(one) == len(expected))  # noqa: E731
        return judge(expected[index], actual[index], precision, alike)

    return max(
        map(element, range(len(expected))),
        key=lambda one: (one.status == FAILED, one.status == NOT_CHECKED, one.error),
        default=Verdict(PASSED, "equal"),
    )


@np.errstate(all="ignore")
def _numbers(
    expected: Array, actual: Array, precision: Precision, perturbed: Callable[[], Iterable[Any]]
) -> Verdict:
    is_whole = expected.dtype.kind in "biu"
    if is_whole and actual.dtype.kind not in "biu":  # where a policy forbids integers
        expected = expected.astype(actual.dtype)
    is_finite = np.isfinite(expected)
    if expected.size and not is_finite.any():
        return Verdict(NOT_CHECKED, "the original's is not finite")
    if np.array_equal(expected, actual, equal_nan=True):
        return Verdict(PASSED, "equal")
    size, gap = _magnitudes(expected), _gap(expected, actual)
    tolerance = 0 if is_whole else precision.tolerance
    floor = 0 if is_whole else 2 * precision.roundoff * min(float(size.max()), 1)
    excess = np.maximum(gap - tolerance * (size + _least_over_slices(size, _quartile)) - floor, 0)
    error = relative_error(expected, actual)
    verdict = Verdict(PASSED, f"relative error {error:.1e}", error)
    if excess.any():
        noises = (_gap(expected, one) if _is_like(one, expected) else None for one in perturbed())
        status, worst = _beside_noise(excess, noises, tolerance, size)
        place = [int(index) for index in np.unravel_index(worst, gap.shape)]
        detail = f"{_at(place)} is {actual.flat[worst]:.7g}, not {expected.flat[worst]:.7g}"
        if status != PASSED:
            return Verdict(FAILED, detail, error) if status == FAILED else _unstable(detail)
        if error > tolerance:
            verdict = verdict._replace(detail=f"{verdict.detail}, as rounding moves the original")
    if not np.array_equal(expected[~is_finite], actual[~is_finite], equal_nan=True):
        return Verdict(NOT_CHECKED, "they differ where the original's is not finite")
    return verdict


def _beside_noise(
    excess: Array, noises: Iterator[Array | None], tolerance: float, size: Array
) -> tuple[str, int]:
    """Whether rounding explains what exceeds the tolerance, and the worst element."""
    status, noise, beyond, off = FAILED, np.zeros_like(excess), excess, _norm(excess)
    is_shaped_alike, is_refuted, norm, single = True, True, _norm(size), 0.0
    for again in noises:
        if again is None:  # even the shape depends on rounding
            status, is_shaped_alike = NOT_CHECKED, False
            continue
        noise = np.maximum(noise, again)
        pooled = np.maximum(noise, _least_over_slices(noise, _root_mean_square))
        beyond = np.where(np.isinf(pooled), 0, excess - _MARGIN_EACH * pooled)
        # A tie that tips in one place explains nothing in the others.
        right, wrong = _steady_rows(excess, noise, size * tolerance)
        is_refuted = max(wrong, float(np.mean(beyond > 0))) > 0.5
        single = max(single, _norm(again))
        # A large error must be like that of one run, and not of the worst of all in each place.
        if is_refuted or not off <= _MARGIN_IN_ALL * (
            _norm(noise) if off < _LARGE * norm else single
        ):
            continue
        # In a quantized model, a last bit tips a few codes, and other ones in each run.
        is_magnified = _norm(noise) > tolerance * norm
        is_covered = (beyond <= 0).all()
        if is_covered or (is_magnified and _is_within_in_each_slice(excess, noise)):
            is_telling = not is_magnified or off < _FARTHEST * norm or (right >= 0.5 and not wrong)
            return PASSED if is_telling else NOT_CHECKED, int(excess.argmax())
        status = NOT_CHECKED if is_magnified else status
    status = FAILED if is_refuted and is_shaped_alike else status
    return status, int((beyond if (beyond > 0).any() else excess).argmax())


def _steady_rows(excess: Array, noise: Array, allowed: Array) -> tuple[float, float]:
    """The shares of the rows that rounding hardly moves, and that are right or wrong."""
    if excess.ndim < 2:
        return 0, 0
    off, moved, limit = (_root_mean_square(x, 0) for x in (excess, noise, allowed))
    is_steady, is_off = moved <= limit, off > _MARGIN_IN_ALL * moved
    return float(np.mean(is_steady & ~is_off)), float(np.mean(is_steady & is_off))


def _is_within_in_each_slice(excess: Array, noise: Array) -> bool:
    axes = (axis for axis, count in enumerate(noise.shape) if noise.size >= _MANY * count)
    return all(
        (_root_mean_square(excess, a) <= _MARGIN_EACH * _root_mean_square(noise, a)).all()
        for a in axes
    )


def _least_over_slices(x: Array, statistic: Callable[[Array, int], Array]) -> Array:
    """For each element, the least that the statistic is in any slice through it."""
    if x.ndim < 2:
        return x
    along = (statistic(x, axis).reshape(-1, *[1] * (x.ndim - 1 - axis)) for axis in range(x.ndim))
    return reduce(np.minimum, along)


def _quartile(x: Array, axis: int) -> Array:
    """The lower quartile of each slice along an axis, from a sample of the slice."""
    slices = np.moveaxis(x, axis, 0)
    count = math.prod(slices.shape[1:])
    chosen = np.random.default_rng(0).choice(count, min(count, _MANY), replace=False)
    places: Any = np.unravel_index(chosen, slices.shape[1:])
    sample = slices[:, *places]
    return np.asarray(np.sort(sample)[:, len(chosen) // 4])


def _root_mean_square(x: Array, axis: int) -> Array:
    others = tuple(other for other in range(x.ndim) if other != axis)
    return np.asarray(np.sqrt(np.square(x, dtype=np.float64).mean(others)))


def _magnitudes(x: Array) -> Array:
    return np.where(np.isfinite(x), np.abs(_widened(x)), 0)


@np.errstate(all="ignore")
def _gap(expected: Array, actual: Array) -> Array:
    """The absolute errors: 0 where `expected` is not finite, else infinite if `actual` is not."""
    gap = np.abs(_widened(actual) - _widened(expected))
    if expected.dtype.kind in "iu":  # a double cannot tell all of them apart
        gap = np.maximum(gap, expected != actual)
    return np.where(np.isfinite(expected), np.where(np.isnan(gap), np.inf, gap), 0)


def _widened(x: Array) -> Array:
    return x.astype(np.float32 if x.itemsize < 4 or x.dtype == np.float32 else float, copy=False)


def _norm(x: Array) -> float:
    return math.sqrt(np.square(x, dtype=np.float64).sum())


def _unstable(detail: str) -> Verdict:
    return Verdict(NOT_CHECKED, f"{detail}, but {UNSTABLE} as much")


def _at(place: list[int]) -> str:
    return f"its element {place}" if place else "it"


def _values(mapping: dict[Any, Any]) -> Array:
    return np.array(list(mapping.values()))


def _are_numbers(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind not in "OSU"


def _is_like(x: Any, expected: Array) -> bool:
    return _are_numbers(x) and x.shape == expected.shape


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.shape == b.shape and np.array_equal(a.astype(str), b.astype(str))
    return a is None and b is None


def _outline(x: Any) -> object:
    """A value's shape, length or strings: all but its numbers."""
    if isinstance(x, np.ndarray):
        return x.shape if _are_numbers(x) else x.tolist()
    return len(x) if isinstance(x, list) else x is None
