"""Where the pages of large arrays lie: in memory that is quick to fill, or on disk."""

import math
import mmap
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error

_LARGE_BYTES, _WORTH_THREADS = 1 << 16, 1 << 26


class FileMap(mmap.mmap):
    """A read-only map of a file. Its pages can be dropped at any time, and come back when read."""


def allocate(sizes: Iterable[int]) -> list[mmap.mmap]:
    """Buffers that can each be freed alone. Mapped in a row, they can lie in Linux's huge pages."""
    buffers = [mmap.mmap(-1, size, access=mmap.ACCESS_COPY) for size in sizes]
    for buffer in buffers if hasattr(mmap, "MADV_HUGEPAGE") else ():
        with suppress(OSError):  # the kernel may have none
            buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffers


def copies(arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """Contiguous copies. Large ones are filled on two cores, since page faults take the time."""
    large = [n for n, x in enumerate(arrays) if x.nbytes >= _LARGE_BYTES and not x.dtype.hasobject]
    large *= sum(arrays[n].nbytes for n in large) >= _WORTH_THREADS
    buffers = dict(zip(large, allocate(arrays[n].nbytes for n in large), strict=True))

    def copy(number: int, array: NDArray[Any]) -> NDArray[Any]:
        np.copyto(own := np.ndarray(array.shape, array.dtype, buffers.get(number)), array)
        release(array)
        return own

    if not large:
        return list(map(copy, range(len(arrays)), arrays))
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(copy, range(len(arrays)), arrays))


def on_disk(arrays: Iterable[NDArray[Any]], folder: Path) -> list[NDArray[Any]]:
    """Read-only copies, in a file without a name that lasts as long as they do."""
    places = []
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            for array in arrays:
                start = file.seek(file.tell() + -file.tell() % mmap.PAGESIZE)
                places.append((array.shape, array.dtype, start))
                file.write(np.ravel(array).view(np.uint8).data)
            file.write(b"\0")  # an empty file cannot be mapped
            file.flush()
            mapped = FileMap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise Error(f"cannot keep the weights in {str(folder)!r}: {error.strerror}.") from error
    return [
        np.frombuffer(mapped, dtype, math.prod(shape), start).reshape(shape)
        for shape, dtype, start in places
    ]


def release(array: NDArray[Any]) -> None:
    """Drops the pages of an array that is mapped from a file, after it was read."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, FileMap) and hasattr(mmap, "MADV_DONTNEED"):
        start = array.ctypes.data - np.frombuffer(owner, np.uint8).ctypes.data
        before = start % mmap.PAGESIZE
        owner.madvise(mmap.MADV_DONTNEED, start - before, array.nbytes + before)
