"""Spreads NumPy's work on many tensors over the cores."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Maps `work` over threads. BLAS gets one in each, since its own crawl on a busy machine."""
    from threadpoolctl import threadpool_limits

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        with threadpool_limits(1, "blas"):
            return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
