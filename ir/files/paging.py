"""Keeps arrays on disk and out of the process's memory, though they can still be read."""

import math
import mmap
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error


class FileMap(mmap.mmap):
    """A read-only map of a file. Its pages can be dropped at any time, and come back when read."""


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
