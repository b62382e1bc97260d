"""The paths that `--data` names: what kind their data has, and which files hold it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from acdc.ir.errors import Error, in_file
from acdc.ir.files.texts import is_hidden
from acdc.runtime.readers import arrow, formats, packed, shards, splits

_IMAGE_SUFFIX = re.compile(r"\.(a?png|avifs?|bmp|gif|jfif|jpe?g?|p[bfgnp]m|tiff?|webp)")


class DataKind(Enum):
    ARRAYS = "arrays"
    TABLE = "a table"
    TEXT = "plain text"
    IMAGES = "folders of images"


class _Found(NamedTuple):
    kind: DataKind
    members: list[Path]
    left_out: Sequence[Path] = ()


@dataclass(frozen=True)
class DataPaths:
    given: tuple[Path, ...]
    split: str = splits.TRAIN
    """The split to take from a folder that has several."""

    @classmethod
    def of(cls, data: object, split: str = splits.TRAIN) -> Self | None:
        """Wraps one or more paths. Returns None for data that is in memory."""
        if isinstance(data, cls):
            return data
        listed: Sequence[Any] = data if isinstance(data, list | tuple) else [data]
        if not listed or not all(isinstance(one, str | os.PathLike) for one in listed):
            return None
        return cls(tuple(map(Path, listed)), split)

    def __str__(self) -> str:
        return ", ".join(map(str, self.given))

    @property
    def name(self) -> str:
        return ", ".join(path.name for path in self.given)

    @property
    def kind(self) -> DataKind:
        kinds = {found.kind: path for path, found in zip(self.given, self._found, strict=True)}
        if len(kinds) > 1:
            listed = ", and ".join(f"{str(p)!r} holds {kind.value}" for kind, p in kinds.items())
            raise Error(f"{listed}. Give data of one kind.")
        return next(iter(kinds))

    @property
    def members(self) -> list[Path]:
        """What is read, in order: files, or folders of images or of arrays."""
        return [member for found in self._found for member in found.members]

    @property
    def left_out(self) -> list[str]:
        """The files of a folder's other splits."""
        return [file.as_posix() for found in self._found for file in found.left_out]

    @cached_property
    def _found(self) -> list[_Found]:
        return [
            _in_folder(path, self.split) if path.is_dir() else _Found(_kind(path), [path])
            for path in self.given
        ]


def _kind(file: Path) -> DataKind:
    if packed.suffix(file) == ".txt":
        return DataKind.TEXT
    return DataKind.TABLE if packed.suffix(file) in formats.SUFFIXES else DataKind.ARRAYS


def _in_folder(folder: Path, split: str) -> _Found:
    every = (path.relative_to(folder) for path in sorted(folder.rglob("*.*")))
    visible = [file for file in every if not is_hidden(file)]
    if any(file.suffix == ".npy" for file in visible):
        return _Found(DataKind.ARRAYS, [folder])
    readable = (f for f in visible if _kind(f) != DataKind.ARRAYS or f.suffix == ".npz")
    files = [f for f in readable if (folder / f).is_file() and not shards.is_about_the_data(f)]
    if not files or _is_of_images(visible, files):
        return _Found(DataKind.IMAGES, [folder])
    tables = [
        file for file in files if _kind(file) != DataKind.TEXT
    ]  # beside those, a text is a note
    with in_file(folder):
        chosen = shards.chosen(folder, tables or files, split)
    return _Found(_kind(chosen[0]), [folder / f for f in chosen], sorted({*files} - {*chosen}))


def _is_of_images(visible: Sequence[Path], others: Sequence[Path]) -> bool:
    """Whether a folder is one of images with notes, rather than one of tables with a figure."""
    images = [file for file in visible if _IMAGE_SUFFIX.fullmatch(file.suffix.lower())]
    has_shards = any(file.suffix in arrow.SUFFIXES for file in others)
    has_classes = len({image.parent for image in images if image.parent.name}) > 1
    return has_classes or (len(images) > len(others) and not has_shards)
