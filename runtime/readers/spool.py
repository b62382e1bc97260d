"""A list that keeps its items in a temporary file, so that data may be larger than memory."""

import pickle
import tempfile
import weakref
from array import array
from typing import Generic, TypeVar

from acdc.ir.errors import Error

T = TypeVar("T")


class Spool(Generic[T]):
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, item: T) -> None:
        try:
            self._file.seek(self._ends[-1])
            pickle.dump(item, self._file)
            self._file.flush()
        except OSError as error:
            raise Error(
                f"cannot keep the data in {tempfile.gettempdir()!r}: {error.strerror}. Set TMPDIR."
            ) from error
        self._ends.append(self._file.tell())

    def __getitem__(self, index: int) -> T:
        self._file.seek(self._ends[index])
        item: T = pickle.load(self._file)
        return item
