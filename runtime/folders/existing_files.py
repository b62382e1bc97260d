"""What a folder holds already, and what must make way for new models."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from acdc.ir.errors import Error, in_file
from acdc.ir.files import atomic, ownership, texts
from acdc.ir.files.ownership import Owners
from acdc.runtime.folders import lineage, model_files, names, record
from acdc.runtime.folders.contents import Contents

_DATA_FILE = re.compile(r"\.onnx[._]data")
_KEYS_OF_A_MODEL = {"model_type", "architectures", "id2label", "problem_type"}


class ExistingFiles:
    """The files in an output folder, and what becomes of them.

    `spared` has the real paths of the files that the run reads, or writes for other flags.
    `unrecorded` finds the files of an earlier result that no record lists.
    """

    def __init__(
        self,
        output: Path,
        contents: Contents,
        spared: Collection[Path],
        unrecorded: Callable[[], Collection[Path]],
    ) -> None:
        self._find_unrecorded = unrecorded
        self._output, self._contents, self._spared = output, contents, spared
        self._targets = [output / name for name in (*contents.models, *contents.others)]
        self._record = record.read(output)
        self._is_own: dict[Path, bool] = {}
        self._by_folder: dict[Path, Owners] = {}

    def check(self) -> None:
        """Raises for what not even --overwrite allows."""
        for target in self._targets:
            folder = next(parent for parent in target.parents if parent.exists())
            atomic.check_folder(folder)
            if target.exists():
                atomic.check_writable(target)
        for file in (*self._targets, *self._rivals):
            if ownership.entry(file) in self._spared and not self._is_unchanged(file):
                with in_file(file):
                    raise Error("the run reads or writes it already. Choose another -o.")
        for file in self._replaced:
            if file.suffix != ".onnx" and not self._is_unchanged(file):
                self._owners(file.parent).check_unread(file)

    @cached_property
    def foreign(self) -> list[Path]:
        """The files that would be lost, and are not as acdc left them."""
        files = {*self._replaced, *self._rivals, *(f for f in self._freed if f in self._record)}
        return sorted(f for f in files if not self._is_unchanged(f) and not self._was_written(f))

    @cached_property
    def stale(self) -> list[Path]:
        """The files to remove, since no new file takes their place."""
        others = (file for file in self._earlier if not _DATA_FILE.search(file.name))
        unread = (file for file in others if not self._owners(file.parent).reader(file))
        return sorted({*self._rivals, *unread, *self._freed} - {*self._targets})

    @cached_property
    def staying(self) -> dict[str, str]:
        """The part of the record that still holds afterwards."""
        files = self._record.keys() - {*self.stale, *self._targets}
        return {
            f.relative_to(self._output).as_posix(): self._record[f] for f in files if f.exists()
        }

    @cached_property
    def _replaced(self) -> list[Path]:
        return [target for target in self._targets if os.path.lexists(target)]

    @cached_property
    def _rivals(self) -> list[Path]:
        return sorted({*self._rival_settings(), *self._rival_models()} - {*self._targets})

    def _rival_settings(self) -> Iterator[Path]:
        """Yields old settings that a loader would read together with the new ones."""
        contents, config = self._contents, self._output / names.CONFIG
        of_the_model = (*names.SETTINGS, *names.SENTENCES, *names.OTHER_WEIGHTS)
        for globs in (names.TOKENIZER, names.PROCESSOR, of_the_model):
            is_new = any(name.match(glob) for name in contents.others for glob in globs)
            if is_new or (globs is of_the_model and contents.has_head and _is_a_models(config)):
                yield from names.found(self._output, globs)

    def _rival_models(self) -> Iterator[Path]:
        """Yields the old models that a loader would take in the place of a new one."""
        trained = set(map(names.without_precision, self._contents.models))
        globs = ("*.onnx", "onnx/*.onnx") if self._contents.others else ()
        for model in names.found(self._output, globs):
            if names.without_precision(model) in {*trained, "model"}:
                yield model

    @cached_property
    def _earlier(self) -> list[Path]:
        """The files of an earlier result. A folder of bare models collects them instead."""
        files = [*self._record] or [*self._unrecorded]
        is_bare = not any(f.name.endswith(".json") for f in (*files, *self._contents.others))
        files = [] if is_bare else [f for f in files if ownership.entry(f) not in self._spared]
        home = ownership.real(self._output)
        inside = (file for file in files if ownership.entry(file).is_relative_to(home))
        return [file for file in inside if self._was_written(file)]

    @cached_property
    def _leaving(self) -> set[Path]:
        return {f for f in (*self._replaced, *self._rivals, *self._earlier) if f.suffix == ".onnx"}

    @cached_property
    def _freed(self) -> set[Path]:
        """The data files that go with the models that leave."""
        return {
            data
            for model in self._leaving
            for data in model_files.data_files(model)
            if data.is_file() and ownership.entry(data) not in self._spared
            if self._owners(model.parent).is_own(data)
        }

    @cached_property
    def _unrecorded(self) -> Collection[Path]:
        return self._find_unrecorded()

    def _owners(self, folder: Path) -> Owners:
        if folder not in self._by_folder:
            self._by_folder[folder] = Owners(folder, self._leaving)
        return self._by_folder[folder]

    def _was_written(self, file: Path) -> bool:
        """Whether acdc wrote it, and nobody has changed it since."""
        if file not in self._record:
            return file in self._unrecorded
        if file not in self._is_own:
            self._is_own[file] = file.is_file() and record.digest(file) == self._record[file]
        return self._is_own[file]

    def _is_unchanged(self, file: Path) -> bool:
        item = self._contents.others.get(file.relative_to(self._output))
        return bool(item and item.source and not item.text and lineage.is_copy(file, item.source))


def _is_a_models(config: Path) -> bool:
    """Whether a config.json describes a model. Many other programs have one too."""
    with suppress(Error):
        return not _KEYS_OF_A_MODEL.isdisjoint(texts.read_table(config))
    return False
