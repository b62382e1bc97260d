"""Writes an OUT that is a folder: new models, and what they need in order to load."""

import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import onnx_ir as ir

from acdc.ir.errors import Error, in_file, some
from acdc.ir.files import atomic, ownership, save
from acdc.runtime.folders import model_files, record
from acdc.runtime.folders.contents import Contents, Item
from acdc.runtime.folders.existing_files import ExistingFiles
from acdc.runtime.folders.model_files import ModelFiles

_OWNER = stat.S_IRUSR | stat.S_IWUSR


class OutputFolder:
    def __init__(
        self,
        output: Path,
        contents: Contents,
        spared: frozenset[Path],
        overwrite: bool,
        unrecorded: Callable[[], Collection[Path]] = set,
    ) -> None:
        """Takes `spared` and `unrecorded` as `ExistingFiles` does."""
        self._output, self._contents, self._spared = output, contents, spared
        self._overwrite = overwrite
        self._existing = ExistingFiles(output, contents, spared, unrecorded)
        self.written: dict[Path, list[Path]] = {}
        """For each model, the names of its data files and its own."""

    def check(self) -> None:
        self._existing.check()
        if not self._overwrite and (foreign := self._existing.foreign):
            with in_file(self._output):
                raise Error(
                    f"the result would replace or remove {self._some(foreign, 12)}, "
                    "which acdc did not write, or which changed since. Choose another -o, or give "
                    "--overwrite."
                )

    @contextmanager
    def staging(self, model_for: Callable[[Path], ir.Model], warnings: list[str]) -> Iterator[Path]:
        """Yields a folder that holds the result. It moves into place with what the caller adds."""
        contents, existing = self._contents, self._existing
        modes: dict[Path, int] = {}
        with atomic.staging_folder(self._output, existing.stale, modes) as staged:
            for name, item in contents.others.items():
                modes |= {name: _mode(item.source)} if item.source else {}
                _write(item, staged / name)
            for name, source in contents.models.items():
                written = self.written[name] = self._save(
                    model_for(name), source, staged, name, warnings
                )
                modes |= dict.fromkeys(written, _mode(source) | _OWNER) if source else {}
            gone = [
                f for f in existing.stale if not (staged / f.relative_to(self._output)).exists()
            ]
            record.write(staged, existing.staying)
            for file in () if self._overwrite else existing.foreign:
                warnings.append(self._keep(file, staged))
            yield staged
        if gone:
            warnings.append(f"Removed {self._some(gone)} from {str(self._output)!r}, as stale.")

    def what_was_left(self, reason_for_others: str) -> Iterator[str]:
        """Yields a note on the files that were left out. The reason is for the model's variants."""
        if (folder := self._contents.folder) is None:
            return
        own = ModelFiles(folder)
        old, unrelated = own.left(self._spared)
        modules = [
            f for f in own.of_sentences if f.relative_to(folder.root) not in self._contents.others
        ]
        for files, reason in (
            (unrelated, "as no part of the model"),
            (modules, "since with a head it is no sentence-transformers model"),
            (old, reason_for_others),
        ):
            if files:
                listed = some(file.relative_to(folder.root).as_posix() for file in files)
                yield f"Left out {listed}, {reason}."

    def _save(
        self, model: ir.Model, source: Path | None, staged: Path, name: Path, warnings: list[str]
    ) -> list[Path]:
        """Saves a model. Returns the names of its file and its data files."""
        (folder := staged / name.parent).mkdir(parents=True, exist_ok=True)
        home = self._output / name.parent
        taken = {ownership.real(home / file.name) for file in folder.iterdir()}
        layout: Mapping[str, str] = dict(ownership.locations(source) or ()) if source else {}
        files = save.save(
            {staged / name: model}, self._spared | taken, bound_for=home, layout=layout
        )
        wanted = (
            {file.name for file in model_files.data_files(source)} if source and layout else set()
        )
        if lost := wanted - {file.name for file in files}:
            warnings.append(
                f"The weights of {name.as_posix()!r} could not keep the name {some(sorted(lost))}, "
                "which Transformers.js may ask for. An empty folder for -o has that name free."
            )
        return [file.relative_to(staged) for file in files]

    def _keep(self, file: Path, staged: Path) -> str:
        """Keeps a file that appeared during the run under a new name, rather than lose the run."""
        free = (file.with_name(f"{file.name}.kept{n if n > 1 else ''}") for n in count(1))
        new = next(path for path in free if not os.path.lexists(path))
        (copy := staged / new.relative_to(self._output)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy, follow_symlinks=False)
        return f"{str(file)!r} was in the way of the result, and is now {new.name!r}."

    def _some(self, files: Iterable[Path], limit: int = 6) -> str:
        return some((file.relative_to(self._output).as_posix() for file in files), limit)


def _mode(file: Path) -> int:
    return stat.S_IMODE(file.stat().st_mode)


def _write(item: Item, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if item.text is not None:
        target.write_text(item.text, encoding="utf-8")
    elif item.source is not None:
        shutil.copyfile(item.source, target)
