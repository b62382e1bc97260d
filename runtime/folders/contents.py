"""What the folder of a trained or rewritten model is to hold."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acdc.ir.files import texts
from acdc.runtime.folders import model_files, names
from acdc.runtime.folders.folder import Folder
from acdc.runtime.folders.model_files import ModelFiles
from acdc.runtime.folders.sentences import Sentences

_POOLING_FLAGS = {
    "cls": "cls_token",
    "mean": "mean_tokens",
    "max": "max_tokens",
    "last": "lasttoken",
}


@dataclass(frozen=True)
class Item:
    source: Path | None
    """The file that it comes from, whose mode it must not exceed."""
    text: str | None = None
    """Its contents, if it is no plain copy."""


class Contents:
    """Each file is listed under its path within that folder."""

    def __init__(self, folder: Folder | None, has_head: bool = False) -> None:
        self.folder, self.has_head = folder, has_head
        self.models: dict[Path, Path | None] = {Path(names.MODEL): None}
        """The models that are written anew, each with its source."""
        self.others: dict[Path, Item] = {}
        if folder is not None:
            own = ModelFiles(folder)
            self.models = {model.relative_to(folder.root): model for model in folder.models}
            # Behind a head, there is no embedding for the modules of sentence-transformers.
            self._add(folder.root, {*own.files} - {*(own.of_sentences if has_head else ())})

    def take(self, source: Path, globs: Sequence[str]) -> None:
        """Takes the matching files of another folder, in place of the model's own."""
        if self.folder is not None:
            for file in names.found(self.folder.root, globs):
                self.others.pop(file.relative_to(self.folder.root), None)
        files = names.found(source, globs)
        self._add(source, [*files, *model_files.code(source, files)])

    def settings(self, name: Path) -> dict[str, Any]:
        if (item := self.others.get(name)) is None or item.source is None:
            return {}
        return texts.read_table(item.source)

    def change(self, name: Path, changes: Mapping[str, Any]) -> None:
        """Changes keys in a file of settings, and removes those whose new value is None."""
        merged, item = self.settings(name) | dict(changes), self.others.get(name)
        kept = {key: x for key, x in merged.items() if x is not None or key not in changes}
        self.others[name] = Item(item.source if item else None, json.dumps(kept, indent=2))

    def declare(self, changes: Mapping[str, Any], pooling: str | None) -> None:
        """Records what was trained in those files of settings that the folder has."""
        if changes and Path(names.CONFIG) in self.others:
            self.change(Path(names.CONFIG), changes)
        if not (pooling and self.folder and (sentences := Sentences.of(self.folder.root))):
            return
        for name in [name for name in self.others if name.name == names.CONFIG]:
            if ("Pooling", self.folder.root / name.parent) in sentences.modules:
                self.change(name, _pooling_changes(self.settings(name), pooling))

    def _add(self, source: Path, files: Iterable[Path]) -> None:
        self.others |= {file.relative_to(source): Item(file) for file in sorted(files)}


def _pooling_changes(config: Mapping[str, Any], pooling: str) -> dict[str, Any]:
    """The changes that select a pooling, in the file's own style: one key, or a flag for each."""
    flag = _POOLING_FLAGS[pooling]
    if "pooling_mode" in config:
        return {"pooling_mode": re.sub("_tokens?", "", flag)}
    others = (key for key in config if key.startswith("pooling_mode_"))
    return dict.fromkeys(others, False) | {f"pooling_mode_{flag}": True}
