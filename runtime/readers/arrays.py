"""Reading named arrays: an .npz file, or a folder of .npy files, which stay on disk."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error, in_file, some
from acdc.ir.files.texts import is_hidden
from acdc.runtime.readers import formats
from acdc.runtime.readers.paths import DataPaths

Whole = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[str, Any]
Data = Whole | Iterable[Mapping[str, Any]]
Arrays = dict[str, NDArray[Any]]


def read(data: DataPaths | Mapping[str, Any]) -> Arrays:
    if isinstance(data, Mapping):
        return {name: _as_array(name, given) for name, given in data.items()}
    first, *others = map(_stored, data.members)
    for path, other in zip(data.members[1:], others, strict=True):
        with in_file(path):
            _check_alike(other, first)
    return {
        name: np.concatenate([x, *(other[name] for other in others)]) if others and x.ndim else x
        for name, x in first.items()
    }


def _check_alike(arrays: Arrays, first: Arrays) -> None:
    if arrays.keys() != first.keys():
        raise Error(f"it holds {some(arrays)}, but the first --data holds {some(first)}.")
    for name, x in arrays.items():
        y = first[name]
        if x.ndim != y.ndim or x.shape[1:] != y.shape[1:]:
            raise Error(
                f"{name!r} has the shape {list(x.shape)}, and {list(y.shape)} in the first --data. "
                "Only the first axis may differ."
            )
        if (x.dtype.kind in "SU") != (y.dtype.kind in "SU") or (not x.ndim and x != y):
            raise Error(f"{name!r} must have the type, or one value, that the first --data has.")


def _stored(path: Path) -> Arrays:
    if path.is_dir():
        files = (file.relative_to(path) for file in sorted(path.rglob("*.npy")))
        return {f.as_posix()[:-4]: _mapped(path / f) for f in files if not is_hidden(f)}
    with _reading(path), path.open("rb") as stream:
        if not zipfile.is_zipfile(stream):
            raise Error(
                "it is no whole .npz file. Save the arrays with numpy.savez, each under the name "
                "of its input. Other data must be named "
                f"{', '.join(formats.SUFFIXES)} or .txt. A file of text may end in .gz too."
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
    """Whether it holds strings and floats as objects, as pandas keeps them."""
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
