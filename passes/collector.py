"""A graph is many small objects that all stay alive, so collecting garbage among them is waste."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS = 1_000_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Of several threads, the first one raises the threshold and puts it back."""
    before = gc.get_threshold()
    if not 0 < before[0] < _ALLOCATIONS:
        yield
        return
    gc.set_threshold(_ALLOCATIONS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
