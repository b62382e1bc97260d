"""Whether the files that the flags name may be written."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from acdc.ir.errors import Error, in_file
from acdc.ir.files import atomic, checkpoint, ownership, save
from acdc.passes.training import peft
from acdc.runtime.folders import lineage, model_files
from acdc.runtime.folders.folder import Folder
from acdc.runtime.folders.model_files import ModelFiles
from acdc.runtime.training.settings import Files


class Inputs:
    """The files and folders that a run reads, by their real paths."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = set(map(ownership.real, paths))
        self.folders = {path for path in self.paths if path.is_dir()}
        """A run may write into these, but replaces only its own kind of file there."""

    def add_model(self, folder: Folder) -> None:
        files = [*folder.models, *(f for m in folder.models for f in model_files.data_files(m))]
        if folder.has_settings:
            self.folders.add(ownership.real(folder.root))
            # Another model there may be the result of an earlier run.
            files += (file for file in ModelFiles(folder).files if file.suffix != ".onnx")
        self.paths |= {*map(ownership.real, files), *map(ownership.entry, files)}

    def check_spared(self, path: Path) -> None:
        if ownership.real(path) in self.paths:
            raise Error(f"the run reads or writes {str(path)!r} already. Choose another name.")

    def holds(self, file: Path) -> bool:
        forms = ownership.real(file), ownership.entry(file)
        return any(form.is_relative_to(folder) for form in forms for folder in self.folders)


def check(files: Files, inputs: Inputs, source: Path | None) -> None:
    """Refuses outputs that would destroy inputs or foreign files. `source` is the model."""
    _check_names(files, inputs)
    adapters, form = files.adapters, files.adapter_format
    kinds: dict[Path | None, tuple[str, Callable[[Path], bool]]] = {
        None if files.writes_folder else files.output: ("ONNX model", ownership.is_model),
        files.metrics: ("file of metrics", _is_metrics),
        files.plot: ("plot", lambda file: _start(file).startswith(b"<svg")),
        adapters / peft.WEIGHTS if adapters and form == "peft" else adapters: (
            "file of adapters that acdc wrote",
            _is_onnxruntimes if form == "onnxruntime" else checkpoint.is_own,
        ),
        files.checkpoint_file: ("checkpoint", checkpoint.is_own),
    }
    for file, (kind, is_of_kind) in kinds.items():
        if file is None or not file.is_file() or not file.stat().st_size or is_of_kind(file):
            continue
        with in_file(file):
            if inputs.holds(file):
                raise Error("it is in a folder that the run reads. Choose another name.")
            if not files.overwrite and file != files.checkpoint_file:  # which has its own rule
                raise Error(f"it is no {kind}. Choose another name, or give --overwrite.")
    output = files.output
    is_beside = source and output.is_file() and inputs.holds(output) and not files.overwrite
    if source and is_beside and not lineage.is_trained_from(output, source):
        with in_file(output):
            raise Error(
                "it is another model in a folder that the run reads. Choose another name, or give "
                "--overwrite."
            )


def _check_names(files: Files, inputs: Inputs) -> None:
    folders = {files.output} if files.writes_folder else set()
    folders |= {files.adapters} if files.adapters and files.adapter_format == "peft" else set()
    if not files.writes_folder:
        save.check_destination(files.output)
    for number, path in enumerate(files.every):
        is_inside = files.writes_folder and path.parent == files.output and not path.parent.exists()
        if is_inside and path not in (files.adapters, files.plot):
            raise Error(f"{str(path)!r} is written during the run. Create its folder first.")
        if not is_inside:
            (atomic.check_folder if path in folders else atomic.check_writable)(path)
        inputs.check_spared(path)
        Inputs(files.every[:number]).check_spared(path)


def _start(file: Path) -> bytes:
    with suppress(OSError), file.open("rb") as stream:
        return stream.readline(4096)
    return b""


def _is_metrics(file: Path) -> bool:
    with suppress(ValueError, TypeError):
        return {"step", "epoch", "seconds"} <= set(json.loads(_start(file)))
    return False


def _is_onnxruntimes(file: Path) -> bool:
    return file.suffix == ".onnx_adapter" or _start(file)[4:8] == b"TORT"
