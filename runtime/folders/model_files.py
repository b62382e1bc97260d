"""Finds which files of a folder are its model's, without walking what may be a whole project."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from acdc.ir.files import ownership, texts
from acdc.runtime.folders import names
from acdc.runtime.folders.folder import Folder
from acdc.runtime.folders.sentences import Sentences

_MODEL_FILE = re.compile(r"\.(onnx|ort$)")  # or its data file
_OTHER_FRAMEWORKS = {".bin", ".gguf", ".h5", ".msgpack", ".ot", ".pt", ".safetensors", ".xml"}
_OF_A_TRANSFORMER = (*names.SETTINGS, *names.TOKENIZER, *names.PROCESSOR)


@dataclass(frozen=True)
class ModelFiles:
    """The files that go with the trained models. A folder without settings has none."""

    folder: Folder

    @cached_property
    def files(self) -> list[Path]:
        root = self.folder.root
        if not self.folder.has_settings:
            return []
        known = names.found(root, (*_OF_A_TRANSFORMER, *names.PAPERS))
        return sorted({*known, *code(root, known), *self.of_sentences, *self._other_parts})

    @cached_property
    def of_sentences(self) -> list[Path]:
        root = self.folder.root
        files, sentences = names.found(root, names.SENTENCES), Sentences.of(root)
        for kind, module in sentences.modules if sentences else ():
            if module.is_relative_to(root) and names.is_inside(str(module.relative_to(root))):
                # The weights of any other module are not trained, so they still hold.
                globs = (*_OF_A_TRANSFORMER, *names.SENTENCES) if kind == "Transformer" else ["*"]
                files += names.found(module, globs)
        return files

    def left(self, known: Collection[Path]) -> tuple[list[Path], list[Path]]:
        """The other files, outside `known`: those with the old weights, and the unrelated ones."""
        if not self.folder.has_settings:
            return [], []
        own = {*self.folder.models, *self.files}
        own |= {data for model in self.folder.models for data in data_files(model)}
        own |= {parent for file in own for parent in file.parents}
        folders = {self.folder.root, *(model.parent for model in self.folder.models)}
        rest = sorted(
            entry
            for folder in folders
            for entry in folder.glob("*")
            if entry not in own and not texts.is_hidden(Path(entry.name))
            if ownership.real(entry) not in known
        )
        old = [f for f in rest if f.suffix in _OTHER_FRAMEWORKS or self._is_variant(f)]
        return old, [entry for entry in rest if entry not in old]

    @cached_property
    def _other_parts(self) -> list[Path]:
        """The models that are not trained, such as the vision encoder beside a decoder."""
        root = self.folder.root
        beside = names.found(self.folder.models[0].parent, ("*.onnx", "*.ort"))
        named = [root / name for name in _file_names(self.folder.genai) if names.is_inside(name)]
        parts = [file for file in (*beside, *named) if not self._is_variant(file)]
        parts += [data for part in parts for data in data_files(part)]
        return [file for file in parts if file.is_file()]

    def _is_variant(self, file: Path) -> bool:
        """Whether a file starts with a trained model's first word, as `model_quantized` does."""
        first, *trained = (re.split(r"[-_.]", f.name)[0] for f in (file, *self.folder.models))
        return bool(_MODEL_FILE.search(file.name)) and first in trained


def data_files(model: Path) -> list[Path]:
    """A model's data files, under the names that it gives them, which may be those of links."""
    locations = dict.fromkeys(location for _, location in ownership.locations(model) or ())
    return [model.parent / location for location in locations if names.is_inside(location)]


def code(folder: Path, settings: Collection[Path]) -> list[Path]:
    """The model's own Python files, if one of those settings asks for such."""
    configs = (file for file in settings if file.name.endswith("config.json"))
    is_needed = any(b'"auto_map"' in file.read_bytes() for file in configs)
    return names.found(folder, names.CODE) if is_needed else []


def _file_names(settings: Any) -> Iterator[str]:
    """Yields the file names in onnxruntime-genai's settings, at any depth."""
    if isinstance(settings, dict):
        yield from (x for key, x in settings.items() if "filename" in key and isinstance(x, str))
        settings = list(settings.values())
    for inner in settings if isinstance(settings, list) else ():
        yield from _file_names(inner)
