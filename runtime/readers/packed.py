"""Files that are compressed, and how far they may grow."""

import gzip
import zipfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TextIO

from acdc.ir.errors import Error, in_file
from acdc.ir.files import texts
from acdc.runtime.readers.request import blamed

_MOST_GROWTH = 200
"""The limit on the compression ratio. That of real text is below 10."""
_HARMLESS_BYTES = 1 << 25
_BYTES_AT_ONCE = 1 << 20


def suffix(path: Path) -> str:
    """The file's suffix in lower case, not counting `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def opened(path: Path) -> AbstractContextManager[TextIO]:
    if path.suffix.lower() != ".gz":
        return texts.opened(path)
    # A pass of its own finds a bomb or a broken download long before the rows would.
    with in_file(path), blamed("cannot unpack it"), path.open("rb") as stored:
        unpacked = gzip.GzipFile(fileobj=stored)
        while unpacked.read(_BYTES_AT_ONCE):
            _check_growth(stored.tell(), unpacked.tell(), "unpack it yourself")
    return texts.opened(path, gzip.open)


def check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    _check_growth(path.stat().st_size, size, "save it as CSV")


def _check_growth(stored: int, unpacked: int, remedy: str) -> None:
    if unpacked > max(_HARMLESS_BYTES, _MOST_GROWTH * stored):
        raise Error(f"it grows to over {_MOST_GROWTH} times its size. If that is right, {remedy}.")
