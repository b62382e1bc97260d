"""What `rewrite` makes of an exporter's folder."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from acdc.ir.errors import Error, some
from acdc.ir.files import ownership
from acdc.passes.result import Result, models_at
from acdc.runtime.folders import model_files
from acdc.runtime.folders.contents import Contents
from acdc.runtime.folders.folder import Folder
from acdc.runtime.folders.model_files import ModelFiles
from acdc.runtime.folders.output import OutputFolder


def to_rewrite(root: Path) -> Folder:
    """The models to rewrite, with those that the settings name elsewhere."""
    folder = Folder.with_every_model(root)
    named = (file for file in ModelFiles(folder).files if file.suffix == ".onnx")
    return replace(folder, trained=(*folder.models, *named))


def check_destination(root: Path, output: Path, overwrite: bool) -> None:
    """Raises, before any work is done, if the rewritten folder could not be written."""
    folder = to_rewrite(root)
    _checked(folder, Contents(folder), output, overwrite, ())


class FolderResult(Result):
    """The result for a folder. It has `parts`, `warnings` and `save`; all else is a part's."""

    def __init__(
        self, folder: Folder, results: Mapping[Path, Result], overwrite: bool, read: Iterable[Path]
    ) -> None:
        """Takes in `read` the other files that the rewrite needs, which are spared."""
        self._folder, self._overwrite, self._read = folder, overwrite, list(read)
        self.parts = {path.relative_to(folder.root).as_posix(): x for path, x in results.items()}
        self.warnings: list[str] = []
        """Warnings about the files that `save` left out or removed."""
        self.files: dict[str, list[Path]] = {}
        """What `save` wrote for each part. Its model is the last."""

    def __getattr__(self, name: str) -> NoReturn:
        parts = some(vars(self).get("parts", ()))
        raise AttributeError(f"a folder's result has no {name!r}. Take one of its parts: {parts}.")

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write the whole folder, or nothing. Returns every file of the model."""
        output, contents = Path(path), Contents(self._folder)
        by_part = {name: models_at(part, Path(name)) for name, part in self.parts.items()}
        models = {file: model for own in by_part.values() for file, model in own.items()}
        contents.models = {file: contents.models.get(file) for file in models}
        folder = _checked(self._folder, contents, output, self._overwrite, self._read)
        self.warnings = []
        with folder.staging(models.__getitem__, self.warnings):
            self.warnings += folder.what_was_left("as other forms of the model, not rewritten")
        self.files = {
            name: [output / file for model in own for file in folder.written[model]]
            for name, own in by_part.items()
        }
        others = [output / name for name in contents.others]
        return others + [file for own in self.files.values() for file in own]


def _checked(
    folder: Folder, contents: Contents, output: Path, overwrite: bool, read: Iterable[Path]
) -> OutputFolder:
    if output.suffix == ".onnx" and not output.is_dir():
        raise Error(
            f"{str(folder.root)!r} is a folder, so -o must name one. For one file, name its model."
        )
    if ownership.real(output) == ownership.real(folder.root):
        raise Error("-o names the model's own folder. Choose another one.")
    data = (file for model in folder.models for file in model_files.data_files(model))
    files = [*folder.models, *data, *ModelFiles(folder).files, *read, output]
    spared = frozenset([*map(ownership.real, files), *map(ownership.entry, files)])
    (destination := OutputFolder(output, contents, spared, overwrite)).check()
    return destination
