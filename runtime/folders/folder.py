"""Finds the model in an exporter's folder, and what else belongs to it."""

import json
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from acdc.ir.errors import Error, in_file, some
from acdc.ir.files import texts

_CONFIG, _GENAI_CONFIG = "config.json", "genai_config.json"
_SETTINGS = (_CONFIG, _GENAI_CONFIG, "preprocessor_config.json", "tokenizer.json")
_ENCODER = "encoder_model.onnx"
_DECODERS = ("decoder_model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx")
_MODEL_FILE = re.compile(r"\.(onnx|ort$)")  # or its data file
_OTHER_FRAMEWORKS = {".bin", ".gguf", ".h5", ".msgpack", ".ot", ".pt", ".safetensors", ".xml"}


@dataclass(frozen=True)
class Folder:
    root: Path
    trained: tuple[Path, ...]
    """One model, or an encoder and its decoder."""
    followers: tuple[Path, ...] = ()
    """Other forms of that decoder, which must get the same weights."""

    @classmethod
    def of(cls, path: Path) -> Self:
        """From the folder, or from a model in it."""
        if not path.exists() and ".onnx" not in path.name:
            with in_file(path):
                raise Error(
                    "there is no such file or folder. A model on the Hub must be exported first, "
                    "as with `optimum-cli export onnx`."
                )
        if not path.is_dir():
            is_nested = path.parent.name == "onnx" and not _has_settings(path.parent)
            return cls(path.parent.parent if is_nested else path.parent, (path,))
        files = {
            f.name: f for f in sorted(path.glob("[!.]*.onnx")) or sorted(path.glob("onnx/*.onnx"))
        }
        named = _genai_model(path).get("decoder", {}).get("filename", "model.onnx")
        decoders = [files[name] for name in _DECODERS if name in files]
        if named in files or len(files) == 1:
            return cls(path, (files.get(named, *list(files.values())[:1]),))
        if decoders:
            encoders = [files[_ENCODER]] if _ENCODER in files else []
            return cls(path, (*encoders, decoders[0]), (*decoders[1:],))
        with in_file(path):
            if files:
                raise Error(f"it holds the models {some(files)}. Name the file to train.")
            raise Error(
                "it holds no .onnx file. Export the model, as with `optimum-cli export onnx`."
            )

    @property
    def models(self) -> tuple[Path, ...]:
        return *self.trained, *self.followers

    @cached_property
    def config(self) -> dict[str, Any]:
        """That of transformers, or what onnxruntime-genai's says of it."""
        if (self.root / _CONFIG).exists():
            return texts.read_table(self.root / _CONFIG)
        return {"max_position_embeddings": _genai_model(self.root).get("context_length")}

    @property
    def classes(self) -> list[str]:
        names = self.config.get("id2label") or {}
        return [str(names.get(str(number), number)) for number in range(len(names))]

    def the_rest(self, spared: Collection[Path]) -> tuple[list[Path], list[Path]]:
        """`spared` has the models' files. Returns others to copy, and those with old weights."""
        if not _has_settings(self.root):
            return [], []  # it is just where the model lies
        files = [f for f in self._files() if not any(map(f.resolve().is_relative_to, spared))]
        parts = set(map(_part, self.models))
        variants = [f for f in files if _MODEL_FILE.search(f.name) and _part(f) in parts]
        stale = [f for f in files if f.suffix in _OTHER_FRAMEWORKS or f in variants]
        return [f for f in files if f not in stale], stale

    def copy_the_rest(
        self, copy: Path, spared: Collection[Path], changes: Mapping[str, Any]
    ) -> list[str]:
        """Returns the files that stay out for their old weights."""
        copied, stale = self.the_rest(spared)
        for file in copied:
            (target := copy / file.relative_to(self.root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        if changes and (copy / _CONFIG).exists():
            merged = {**self.config, **changes}
            config = {key: x for key, x in merged.items() if x is not None or key not in changes}
            (copy / _CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
        return [f.relative_to(self.root).as_posix() for f in stale]

    def _files(self) -> Iterator[Path]:
        every = (file for file in sorted(self.root.rglob("*")) if file.is_file())
        return (file for file in every if not texts.is_hidden(file.relative_to(self.root)))


def _has_settings(folder: Path) -> bool:
    return any((folder / name).exists() for name in _SETTINGS)


def _genai_model(folder: Path) -> dict[str, Any]:
    path = folder / _GENAI_CONFIG
    return dict(texts.read_table(path).get("model", {})) if path.exists() else {}


def _part(file: Path) -> str:
    """Variants of one part start with the same word, as `model` and `model_quantized` do."""
    return re.split(r"[-_.]", file.name)[0]
