"""A folder with a folder of images for each class."""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from acdc.ir.errors import Error, in_file, some
from acdc.ir.files.texts import is_hidden
from acdc.passes.training.modes import is_training_switch
from acdc.runtime.readers import records
from acdc.runtime.readers.examples import Arrays, Examples
from acdc.runtime.readers.paths import DataPaths
from acdc.runtime.readers.request import Request, blamed, library

_SPLITS = {"dev", "test", "train", "training", "val", "valid", "validation"}
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")


def read(paths: DataPaths, request: Request) -> Examples:
    names = [name for name, value in request.inputs.items() if not is_training_switch(value)]
    examples = Examples(partial(_batch, request, names[0]))
    for folder in paths.members:
        with in_file(folder):
            _add(folder, request, examples)
    return examples


def _add(folder: Path, request: Request, examples: Examples) -> None:
    classes = [p for p in sorted(folder.iterdir()) if p.is_dir() and not is_hidden(Path(p.name))]
    loose = [p for p in sorted(folder.iterdir()) if p.is_file() and not is_hidden(Path(p.name))]
    tables = [path.name for path in loose if path.suffix.lower() in records.SUFFIXES]
    is_for_tables = request.takes_tokens or (not classes and request.needs_labels)
    if tables and (is_for_tables or len(tables) == len(loose) + len(classes)):
        raise Error(
            f"it holds {some(tables)}. Give one to --data, and perhaps one to --validation."
        )
    if not classes and request.needs_labels:
        raise Error("it holds neither .npy files nor a folder of images for each class.")
    if request.needs_labels and {path.name.lower() for path in classes} <= _SPLITS:
        raise Error(
            f"{some(path.name for path in classes)} seem to be parts of the data, not classes. "
            "Give one to --data, and another to --validation."
        )
    names = [name for name, value in request.inputs.items() if not is_training_switch(value)]
    if len(names) != 1:
        raise Error(f"images feed one input, and the model has {some(names)}.")
    formats = library("PIL.Image").registered_extensions().items()
    suffixes = {suffix for suffix, kind in formats if kind in _FORMATS}
    if request.needs_labels:
        examples.remarks["Skipped {} images that are in no class's folder."] += sum(
            path.suffix.lower() in suffixes for path in loose
        )
    searched = classes if request.needs_labels else [folder]
    for file in (file for path in searched for file in sorted(path.rglob("*"))):
        place = file.relative_to(folder)
        if is_hidden(place) or file.is_dir():
            continue
        if file.suffix.lower() not in suffixes:
            examples.remarks[f"Skipped {{}} files of the type {file.suffix.lower()!r}."] += 1
            continue
        with blamed(f"cannot read {place.as_posix()!r}"):
            _opened(file)
            examples.add(file, hashlib.sha256(file.read_bytes()).digest())
        examples.labels.add(place.parts[0], place.as_posix())


def _opened(file: Path) -> Any:
    """As a viewer shows it: upright, in 8 bits, and on white where it is transparent."""
    image_module, operations = library("PIL.Image"), library("PIL.ImageOps")
    with image_module.open(file, formats=_FORMATS) as stored:
        image = operations.exif_transpose(stored)
    if image.mode.startswith("I"):  # a conversion would clip it
        image = image_module.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = image_module.new("RGBA", image.size, "white")
        image = image_module.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _batch(request: Request, name: str, files: Sequence[Path]) -> Arrays:
    processor, pixels = request.image_processor, []
    for file in files:
        with blamed(f"cannot read {str(file)!r}"):
            pixels.append(np.asarray(processor(_opened(file))["pixel_values"][0]))
    with blamed("the image settings give no fixed size"):
        batch = np.stack(pixels)
    has_channels_last = request.fixed_size(name, 3) == 3 and request.fixed_size(name, 1) != 3
    return {name: np.moveaxis(batch, 1, 3) if has_channels_last else batch}
