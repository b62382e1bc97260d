"""Reading named arrays: an .npz file, or a folder of .npy files, which stay on disk."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error, in_file
from acdc.ir.files.texts import is_hidden

Whole = str | os.PathLike[str] | Mapping[str, Any]
Data = Whole | Iterable[Mapping[str, Any]]
Arrays = dict[str, NDArray[Any]]


def path_of(data: object) -> Path | None:
    return Path(data) if isinstance(data, str | os.PathLike) else None


def read(data: Whole) -> Arrays:
    if isinstance(data, Mapping):
        return {name: _as_array(name, given) for name, given in data.items()}
    path = Path(data)
    if path.is_dir():
        files = (file.relative_to(path) for file in sorted(path.rglob("*.npy")))
        return {f.as_posix()[:-4]: _mapped(path / f) for f in files if not is_hidden(f)}
    with _reading(path), path.open("rb") as stream:
        if not zipfile.is_zipfile(stream):
            raise Error(
                "it is no whole .npz file. Save the arrays with numpy.savez, each under the name "
                "of its input. A table must be named .csv, .tsv, .json, .jsonl or .parquet."
            )
        stream.seek(0)
        with np.load(stream) as archive:
            return {name: np.asarray(archive[name]) for name in archive}


def _as_array(name: str, given: Any) -> NDArray[Any]:
    try:
        array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except ValueError:
        raise Error(f"the rows of {name!r} differ in length. Pad them.") from None
    return _as_array(name, array.tolist()) if _has_plain_items(array) else array


def _has_plain_items(array: NDArray[Any]) -> bool:
    """pandas keeps strings and mixed numbers as objects."""
    return array.dtype == object and all(isinstance(x, str | float) for x in array.flat)


def _mapped(file: Path) -> NDArray[Any]:
    with _reading(file):
        return np.asarray(np.lib.format.open_memmap(file, "r"))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    with in_file(path):
        try:
            yield
        except OSError as error:
            raise Error(f"cannot read it: {error.strerror or error}.") from error
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            if "object" in str(error).lower():
                raise Error(
                    "it holds Python objects, such as rows of different lengths. Pad the rows, and "
                    "save arrays of numbers."
                ) from error
            raise Error(f"it is damaged or cut short: {error}.") from error
