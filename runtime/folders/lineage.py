"""Recognizes a result of training by its contents, where no record tells."""

import filecmp
import json
import math
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from acdc.ir.errors import Error
from acdc.ir.files import load, ownership, save, texts
from acdc.passes.training import head, lora
from acdc.runtime.folders import model_files, names
from acdc.runtime.folders.export import Export
from acdc.runtime.folders.folder import Folder


def is_trained_from(model: Path, source: Path | ir.Model) -> bool:
    """Whether a model has the source's inputs, and mostly its weights' names, types and shapes."""
    try:
        new = load.as_stored(model).graph
        old = (
            load.as_stored(source) if isinstance(source, Path) else save.weightless(source)
        ).graph
    except Error:
        return False
    forms = {(t.name, t.data_type, *t.dims) for t in old.initializer}
    kept = [
        t for t in new.initializer if not t.name.startswith("head.") and lora.MARK not in t.name
    ]
    alike = [t for t in kept if (t.name, t.data_type, *t.dims) in forms]
    return _inputs(new) == _inputs(old) and 2 * _size(alike) >= _size(kept)


def is_copy(file: Path, source: Path) -> bool:
    return file.is_file() and source.is_file() and filecmp.cmp(file, source, shallow=False)


def unrecorded_files(export: Export, output: Path) -> set[Path]:
    """What an acdc that kept no record left in `output`, when it trained this export.

    It wrote the models, put a head's classes into config.json, and copied nearly all other files.
    """
    if (folder := export.folder) is None:
        model = output / names.MODEL
        is_result = model.is_file() and is_trained_from(model, export.model)
        return {model, *model_files.data_files(model)} if is_result else set()
    models = {output / model.relative_to(folder.root): model for model in folder.models}
    if not all(new.is_file() and is_trained_from(new, old) for new, old in models.items()):
        return set()
    files = {*models, *(data for model in models for data in model_files.data_files(model))}
    is_trained = not all(is_copy(file, folder.root / file.relative_to(output)) for file in files)
    if is_trained and folder.has_settings:
        files.update(_copies(output, folder.root))
        if _has_only_new_classes(output / names.CONFIG, folder, next(iter(models))):
            files.add(output / names.CONFIG)
    return files


def _copies(output: Path, source: Path) -> Iterator[Path]:
    """Yields the files that are copies of one in `source`, so that nothing is lost with them."""
    for entry in output.glob("*"):
        original = source / entry.name
        if texts.is_hidden(Path(entry.name)) or entry.is_symlink() or not original.exists():
            continue
        if entry.is_dir():
            yield from _copies(entry, original)
        elif ownership.real(original) != ownership.real(entry) and is_copy(entry, original):
            yield entry


def _has_only_new_classes(config: Path, folder: Folder, model: Path) -> bool:
    notes = {note.key: note.value for note in load.as_stored(model).metadata_props}
    try:
        classes, found = json.loads(notes[head.CLASSES]), texts.read_table(config)
        labels = {
            "id2label": {str(number): name for number, name in enumerate(classes)},
            "label2id": {str(name): number for number, name in enumerate(classes)},
        }
    except (Error, KeyError, TypeError, ValueError):
        return False
    return found == {key: x for key, x in folder.config.items() if key != "num_labels"} | labels


def _inputs(graph: onnx.GraphProto) -> set[str]:
    return {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}


def _size(tensors: list[onnx.TensorProto]) -> int:
    return sum(math.prod(tensor.dims) for tensor in tensors)
