"""The record that acdc leaves in a folder: which files it wrote, and what they held."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from acdc.ir.errors import Error
from acdc.ir.files import texts
from acdc.runtime.folders import names

NAME = ".acdc-files.json"


def read(folder: Path) -> dict[Path, str]:
    """The recorded digest of each file. A record that is missing or damaged has none."""
    try:
        listed = dict(texts.read_table(folder / NAME)["sha256"])
    except (Error, KeyError, TypeError, ValueError):
        return {}
    return {folder / name: x for name, x in listed.items() if names.is_inside(str(name))}


def write(folder: Path, others: Mapping[str, str]) -> None:
    """Records the digests of all that is in the folder now, and those given in `others`."""
    files = (file for file in folder.rglob("*") if file.is_file())
    listed = {**others, **{file.relative_to(folder).as_posix(): digest(file) for file in files}}
    text = json.dumps({"sha256": listed}, indent=2, sort_keys=True)
    (folder / NAME).write_text(text + "\n", encoding="utf-8")


def digest(file: Path) -> str | None:
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return None
