"""Makes garbage collection rare, since a graph is many small objects that all stay alive."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS, _MANY = 2_000_000, 300_000
_is_first = True


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Raises the collector's threshold for the block, unless another thread has done so."""
    before = gc.get_threshold()
    if not 0 < before[0] < _ALLOCATIONS:
        yield
        return
    gc.set_threshold(_ALLOCATIONS)
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY:
            _promote()
        gc.set_threshold(*before)


def _promote() -> None:
    """Moves the new objects to the oldest generation at once. The first time, it looks at none.

    Those do not count toward a full collection, so a program that did this always would leak.
    """
    global _is_first
    if _is_first and not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()
    else:
        gc.collect(1)
    _is_first = False
