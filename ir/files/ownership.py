"""Finds which models read a data file. Its name does not tell: a renamed model still reads it."""

import os
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from acdc.ir import limits
from acdc.ir.errors import Error
from acdc.ir.files import load
from acdc.ir.files.skim import skim

_MODEL_START = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]")
"""Matches the IR version and the next tag, to recognize a model such as `model.onnx.bak`."""
_WITHOUT_TENSORS = {"ValueInfoProto", "TypeProto", "StringStringEntryProto"}


class Owners:
    """Tells which models of a folder read which files. The `leaving` ones are about to go."""

    def __init__(self, folder: Path, leaving: Collection[Path]) -> None:
        self._folder, self._leaving = folder, set(map(entry, leaving))

    def is_own(self, file: Path) -> bool:
        """Whether a model that leaves reads the file, and no model that stays can."""
        data = real(file)
        return data in self._released and all(
            read is not None and data not in read for read in self._staying.values()
        )

    def reader(self, file: Path) -> Path | None:
        """A model that stays and reads the file, if there is one."""
        data = real(file)
        return next((model for model, read in self._staying.items() if data in (read or ())), None)

    def check_unread(self, file: Path) -> None:
        """Raises if a model that stays reads the file, which would be overwritten."""
        if model := self.reader(file):
            raise Error(f"{str(file)!r} holds the weights of {str(model)!r}. Write somewhere else.")

    @cached_property
    def _released(self) -> set[Path]:
        return {file for model in self._leaving for file in _data_files(model) or ()}

    @cached_property
    def _staying(self) -> dict[Path, set[Path] | None]:
        try:
            files = sorted(self._folder.iterdir())
        except OSError:
            return {self._folder: None}
        # A link to a model that leaves will lead to its successor.
        staying = (file for file in files if self._leaving.isdisjoint([entry(file), real(file)]))
        return {file: _data_files(file) for file in staying}


def is_model(path: Path) -> bool:
    """Whether a file is an ONNX model, by its suffix or by its first bytes."""
    if path.suffix.lower() == ".onnx":
        return True
    with path.open("rb") as file:
        return bool(_MODEL_START.match(file.read(3)))


def real(path: Path) -> Path:
    """Resolves all links. Unlike `Path.resolve`, it does not fail on a loop of them."""
    return Path(os.path.realpath(path))


def entry(path: Path) -> Path:
    """Resolves the links in a path's folder, but not the file itself."""
    return real(path.parent) / path.name


def locations(path: Path) -> list[tuple[str, str]] | None:
    """Each tensor's name and data file, if it is a model. None if it cannot be opened."""
    try:
        if not path.is_file() or path.stat().st_size > limits.FILE_BYTES:
            return []
        if path.suffix.lower() == ".onnxtxt":
            model = load.parse(path.read_bytes())
        elif is_model(path):
            with path.open("rb") as file:
                model = skim(file)
        else:
            return []
    except OSError:
        return None if ".onnx" in path.name.lower() else []
    except (DecodeError, Error):
        return []
    return list(_locations(model))


def _data_files(path: Path) -> set[Path] | None:
    if (found := locations(path)) is None:
        return None
    return {real(path.parent / location) for location in {location for _, location in found}}


def _locations(message: Message) -> Iterator[tuple[str, str]]:
    if isinstance(message, onnx.TensorProto):
        stored = (pair.value for pair in message.external_data if pair.key == "location")
        files = (file for file in map(os.fsdecode, stored) if file and "\0" not in file)
        yield from ((message.name, file) for file in files)
        return
    for field, content in message.ListFields():
        if field.message_type and field.message_type.name not in _WITHOUT_TENSORS:
            for inner in [content] if isinstance(content, Message) else content:
                yield from _locations(inner)
