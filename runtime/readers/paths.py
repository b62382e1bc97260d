"""The paths that `--data` names: what form their data has, and which files hold it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from acdc.ir.errors import Error
from acdc.runtime.readers import records


class Form(Enum):
    ARRAYS = "arrays"
    TABLE = "a table"
    TEXT = "plain text"
    IMAGES = "folders of images"


@dataclass(frozen=True)
class DataPaths:
    given: tuple[Path, ...]
    split: str = "train"
    """The one that is taken from a folder which has several."""

    @classmethod
    def of(cls, data: object, split: str = "train") -> Self | None:
        """None for data that is in memory."""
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

    @cached_property
    def form(self) -> Form:
        forms = {_form(path): path for path in self.given}
        if len(forms) > 1:
            listed = ", and ".join(f"{str(p)!r} holds {form.value}" for form, p in forms.items())
            raise Error(f"{listed}. Give data of one form.")
        return next(iter(forms))

    @property
    def members(self) -> list[Path]:
        """What is read, in order: files, or folders of images or of arrays."""
        return list(self.given)


def _form(path: Path) -> Form:
    if path.is_dir():
        return Form.ARRAYS if any(path.rglob("[!.]*.npy")) else Form.IMAGES
    if path.suffix.lower() == ".txt":
        return Form.TEXT
    return Form.TABLE if path.suffix.lower() in records.SUFFIXES else Form.ARRAYS
