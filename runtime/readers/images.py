"""Images: a folder of them for each class, or a column of them in a table."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from acdc.ir.errors import Error, in_file, some
from acdc.ir.files.texts import is_hidden
from acdc.passes.training.modes import is_training_switch
from acdc.runtime.readers import splits
from acdc.runtime.readers.columns import Row, Table
from acdc.runtime.readers.examples import Arrays, Examples
from acdc.runtime.readers.paths import DataPaths
from acdc.runtime.readers.pixels import FORMATS, Pixels, Stored
from acdc.runtime.readers.request import Request, blamed, library


def read(paths: DataPaths, request: Request) -> Examples:
    classes = {folder: _classes(folder, request) for folder in paths.members}
    images = _Images(request)
    for folder, searched in classes.items():
        with in_file(folder):
            _add_folder(images, folder, searched)
    return images.finished()


def columns_of(table: Table, request: Request) -> list[str]:
    """The columns that hold image files, if the model has an input for images."""
    if all(value.shape is not None and len(value.shape) != 4 for value in request.inputs.values()):
        return []
    return [
        name
        for name, cell in table.first.items()
        if isinstance(cell, bytes) or (isinstance(cell, dict) and cell.keys() == {"bytes", "path"})
    ]


def read_table(table: Table, columns: Sequence[str], request: Request) -> Examples:
    if len(columns) > 1:
        raise Error(f"{some(columns)} could each be the image. Give --column features=NAME.")
    images, column = _Images(request), columns[0]
    for row in table:
        with blamed(row.place):
            cell = row.cell(column)
            if not isinstance(stored := cell["bytes"] if isinstance(cell, dict) else cell, bytes):
                raise Error(f"{column!r} holds no image itself. Give --data the images' folder.")
            images.add(stored, row)
    examples = images.finished()
    examples.columns = table.columns | {"image": column}
    examples.unused = [name for name in table.unused() if name != column]
    examples.remarks.update(table.remarks)
    return examples


class _Images:
    def __init__(self, request: Request) -> None:
        names = [name for name, value in request.inputs.items() if not is_training_switch(value)]
        if len(names) != 1:
            raise Error(f"images feed one input, and the model has {some(names)}.")
        self._request, self._input, self._pixels = request, names[0], Pixels()
        self.examples = Examples(self._batch)

    def add(self, stored: Stored, row: Row | None = None) -> None:
        self._pixels.note(stored)
        content = stored if isinstance(stored, bytes) else stored.read_bytes()
        self.examples.add(stored, hashlib.sha256(content).digest(), row=row)

    def finished(self) -> Examples:
        for kind, white in self._pixels.whites().items():
            self.examples.remarks[f"Took {white:,} for white in the images of {kind}."] = 1
        return self.examples

    def _batch(self, images: Sequence[Stored]) -> Arrays:
        processor, prepared = self._request.image_processor, []
        fixed = [self._request.fixed_size(self._input, axis) for axis in (1, 2, 3)]
        has_channels_last = fixed[2] == 3 and fixed[0] != 3
        for stored in images:
            with blamed(f"cannot read {repr(str(stored)) if isinstance(stored, Path) else 'it'}"):
                prepared.append(
                    np.asarray(processor(self._pixels.shown(stored))["pixel_values"][0])
                )
            self._check_size(prepared[-1].shape[-2:], fixed[:2] if has_channels_last else fixed[1:])
        with blamed("the image settings give no fixed size"):
            batch = np.stack(prepared)
        return {self._input: np.moveaxis(batch, 1, 3) if has_channels_last else batch}

    def _check_size(self, made: Sequence[int], fixed: Sequence[Any]) -> None:
        if len(self._request.inputs[self._input].shape or ()) != 4:
            return
        height, width = (size or own for size, own in zip(fixed, made, strict=True))
        if (height, width) != tuple(made):
            raise Error(
                f"the image settings make {made[0]} by {made[1]} pixels, and the model takes "
                f"{height} by {width}. Set `size`, and `crop_size` if it has one, to "
                f'{{"height": {height}, "width": {width}}} in preprocessor_config.json, or give '
                "--processor the model's own settings."
            )


def _classes(folder: Path, request: Request) -> list[Path]:
    """The folder of each class, or the whole folder where no labels are needed."""
    if not request.needs_labels:
        return [folder]
    found = [p for p in sorted(folder.iterdir()) if p.is_dir() and not is_hidden(Path(p.name))]
    with in_file(folder):
        if not found:
            raise Error("it holds no tables, no .npy files and no folder of images for each class.")
        if splits.are_splits(names := [path.name for path in found]):
            first = next((p for p in found if splits.of(p.name) == splits.TRAIN), found[0])
            raise Error(
                f"{some(names)} seem to be parts of the data, not classes. Give one to --data, "
                f"such as {str(first)!r}, and perhaps another to --validation."
            )
    return found


def _add_folder(images: _Images, folder: Path, searched: Sequence[Path]) -> None:
    formats, remarks = library("PIL.Image").registered_extensions().items(), images.examples.remarks
    suffixes = {suffix for suffix, kind in formats if kind in FORMATS}
    if folder not in searched:
        loose = (p for p in folder.iterdir() if p.is_file() and not is_hidden(Path(p.name)))
        remarks["Skipped {} images that are in no class's folder."] += sum(
            path.suffix.lower() in suffixes for path in loose
        )
    for file in (file for path in searched for file in sorted(path.rglob("*"))):
        place = file.relative_to(folder)
        if is_hidden(place) or file.is_dir():
            continue
        if file.suffix.lower() not in suffixes:
            remarks[f"Skipped {{}} files of the type {file.suffix.lower()!r}."] += 1
            continue
        with blamed(f"cannot read {place.as_posix()!r}"):
            images.add(file)
        images.examples.labels.add(place.parts[0], place.as_posix())
