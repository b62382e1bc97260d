"""Makes garbage collection rare, since a graph is many small objects that all stay alive."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS, _MANY = 2_000_000, 300_000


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
            gc.collect(1)  # at once, where each generation would look at them in its turn
        gc.set_threshold(*before)
