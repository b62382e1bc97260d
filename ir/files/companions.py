"""The models that a host runs with the one beside them. A stale one would give wrong results."""

from contextlib import suppress
from pathlib import Path

from acdc.ir import interface
from acdc.ir.errors import Error
from acdc.ir.files import load, save
from acdc.ir.files.ownership import Owners

PARTS = ("init", "before", "after")
"""The kinds of companion. Each is also the name of its graph."""


def is_foreign(path: Path, part: str) -> bool:
    """Whether a file that acdc did not write has the name of that companion."""
    if not (file := load.beside(path, part)).exists():
        return False
    with suppress(Error, OSError):
        model = load.load(file, weights=False)
        return not (interface.is_stamped(model) and model.graph.name == part)
    return True


def remove(path: Path, part: str, spared: frozenset[Path]) -> None:
    """Removes the companion that acdc wrote for an earlier model at `path`, with its data."""
    file = load.beside(path, part)
    if file.is_file() and not is_foreign(path, part) and file.resolve() not in spared:
        with suppress(Error, OSError):
            for own in (file, *save.data_files_of(file, spared, Owners(file.parent, [file]))):
                own.unlink(missing_ok=True)
