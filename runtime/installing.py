"""The commands that messages give for installing what is missing.

acdc is not on PyPI, so they name an extra's own packages, and never acdc with that extra.
"""

import os
import shlex
import shutil
import sys
import tomllib
from collections.abc import Iterable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement


def requirements_of(extra: str) -> list[Requirement]:
    """The packages that an extra of acdc adds on this platform."""
    try:
        declared = list(map(Requirement, metadata.requires("acdc-onnx") or ()))
    except metadata.PackageNotFoundError:  # acdc runs from a checkout
        file = Path(__file__).resolve().parents[1] / "pyproject.toml"
        extras = tomllib.loads(file.read_text(encoding="utf-8"))["project"]["optional-dependencies"]
        listed = map(Requirement, extras.get(extra, ()))
        return [one for one in listed if not one.marker or one.marker.evaluate()]
    return [
        one
        for one in declared
        if one.marker and one.marker.evaluate({"extra": extra})
        if not one.marker.evaluate({"extra": ""})
    ]


def install_command(extra: str, only: Iterable[str] = (), python: Path | None = None) -> str:
    """Installs the extra's packages, or `only` these, in the versions that the extra accepts."""
    versions = {one.name: f"{one.name}{one.specifier}" for one in requirements_of(extra)}
    return pip_command("install", *(versions.get(n, n) for n in [*only] or versions), python=python)


def pip_command(verb: str, *arguments: str, python: Path | None = None) -> str:
    """A bare `pip` belongs to another environment unless acdc's own is activated."""
    if python is None and find_spec("pip") is None and shutil.which("uv"):
        asks_nothing = (argument for argument in arguments if argument != "-y")
        words = ["uv", "pip", verb, "--python", sys.executable, *asks_nothing]
    else:
        words = [str(python or sys.executable), "-m", "pip", verb, *arguments]
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if os.name != "nt":
        return shlex.quote(word)
    return f'"{word}"' if set(word) & set(" <>,[]&") else word  # cmd.exe has no single quotes
