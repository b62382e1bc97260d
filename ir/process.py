"""What acdc may do where the process is its own, and runs no program of the user's."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_is_own = False


def claim() -> None:
    """Declares that the process runs acdc's command, and ends with it."""
    global _is_own
    _is_own = True
    atexit.register(gc.freeze)  # the last collection would take seconds to free a large graph


@contextmanager
def hiding(package: str) -> Iterator[None]:
    """Libraries that are imported meanwhile take the package to be missing, and remember that."""
    if not _is_own or package in sys.modules:
        yield
        return
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]
