"""Saved state: a safetensors file with one tensor for each variable."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from acdc.ir.errors import Error, in_file
from acdc.ir.files.atomic import staging

_FORMAT_KEY, _FORMAT = "acdc.format", "1"


def write(path: Path, state: Mapping[str, NDArray[Any]], notes: Mapping[str, str] = {}) -> None:
    with staging(path) as folder:
        (file := folder / path.name).touch()
        mode = file.stat().st_mode  # safetensors would leave it readable by its owner alone
        try:
            safetensors.numpy.save_file(dict(state), file, {**notes, _FORMAT_KEY: _FORMAT})
        except safetensors.SafetensorError as error:
            raise Error(f"cannot save the state: {error}.") from error
        file.chmod(mode)


def read(path: Path) -> dict[str, NDArray[Any]]:
    with _opened(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def names(path: Path) -> list[str]:
    with _opened(path) as file:
        return list(file.keys())


def read_one(path: Path, name: str) -> NDArray[Any]:
    """One tensor. The others take no memory, not even as mapped pages."""
    with _opened(path) as file:
        array: NDArray[Any] = file.get_tensor(name)
        return array


def notes(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


def is_own(path: Path) -> bool:
    """Whether a file is a checkpoint that acdc wrote."""
    try:
        return _FORMAT_KEY in notes(path)
    except Error:
        return False


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with in_file(path):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                if (found := (file.metadata() or {}).get(_FORMAT_KEY, _FORMAT)) != _FORMAT:
                    raise Error(
                        f"a later acdc wrote this state, in format {found!r}. Upgrade acdc."
                    )
                yield file
        except (OSError, safetensors.SafetensorError) as error:
            raise Error(f"cannot read it as saved state: {error}.") from error
