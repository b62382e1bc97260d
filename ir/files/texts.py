"""Users' own files: text as any editor saves it, and folders as any system leaves them."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from acdc.ir.errors import Error, in_file

_SYSTEM_FILES = {"__macosx", "desktop.ini", "thumbs.db"}


@contextmanager
def opened(path: Path, opener: Callable[..., Any] = open) -> Iterator[TextIO]:
    """Opens a text file in any Unicode encoding, with every line ending in a line feed."""
    with in_file(path):
        try:
            with opener(path, "rb") as file:
                encoding = json.detect_encoding(file.read(4))
            with opener(path, "rt", encoding=encoding) as text:
                yield text
        except OSError as error:
            raise Error(f"cannot read it: {error.strerror or error}.") from error
        except UnicodeError as error:
            raise Error("it is not Unicode text. Save it as UTF-8.") from error


def read_json(path: Path) -> Any:
    with opened(path) as file:
        try:
            return json.load(file)
        except (json.JSONDecodeError, RecursionError) as error:
            raise Error(f"it is not JSON: {error}.") from None


def read_table(path: Path) -> dict[str, Any]:
    if not isinstance(table := read_json(path), dict):
        with in_file(path):
            raise Error("it must hold one JSON object.")
    return table


def is_hidden(file: Path) -> bool:
    """Whether a path is hidden, or one that Jupyter, macOS or Windows leaves in folders."""
    return any(part.startswith(".") or part.lower() in _SYSTEM_FILES for part in file.parts)
