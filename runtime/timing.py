"""Times some runs against each other. They take turns, so that a busy machine slows all alike."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def in_turns(
    runs: Sequence[Callable[[], T]], least: int, most: int, seconds: float
) -> list[list[T]]:
    """What each run returns in each of `least` to `most` rounds, which end after `seconds`."""
    results: list[list[T]] = [[] for _ in runs]
    end = time.perf_counter() + seconds
    for rounds in range(1, most + 1):
        for run, own in zip(runs, results, strict=True):
            own.append(run())
        if rounds >= least and time.perf_counter() > end:
            break
    return results
