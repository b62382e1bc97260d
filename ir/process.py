"""What acdc may do where the process is its own, and runs no program of the user's."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

_is_own = False


def claim() -> None:
    global _is_own
    _is_own = True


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
