"""The verdicts on many cases, as one check for each output."""

from collections.abc import Mapping

from acdc.ir.errors import Check
from acdc.runtime.judge.agreement import FAILED, PASSED, Verdict


class Tally:
    """Combines verdicts: an output fails if any case does, and else passes if any case does."""

    def __init__(self) -> None:
        self._worst: dict[str, Verdict] = {}

    def add(self, label: str, verdicts: Mapping[str, Verdict]) -> None:
        for name, verdict in verdicts.items():
            if verdict.status != PASSED:
                verdict = verdict._replace(detail=verdict.detail + f" (on {label})" * bool(label))
            self._worst[name] = max(self._worst.get(name, verdict), verdict, key=_weight)

    @property
    def has_failed(self) -> bool:
        return any(verdict.status == FAILED for verdict in self._worst.values())

    @property
    def error(self) -> float:
        return max((one.error for one in self._worst.values() if one.status == PASSED), default=0)

    def checks(self) -> dict[str, Check]:
        return {name: Check(name, one.status, one.detail) for name, one in self._worst.items()}


def _weight(verdict: Verdict) -> tuple[bool, bool, float]:
    is_passed = verdict.status == PASSED
    return verdict.status == FAILED, is_passed, verdict.error * is_passed


def succeeded(checks: list[Check]) -> bool:
    statuses = {check.status for check in checks}
    return PASSED in statuses and FAILED not in statuses
