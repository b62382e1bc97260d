"""Finds the model in an exporter's folder, and its settings."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from acdc.ir.errors import Error, in_file, some
from acdc.ir.files import texts
from acdc.runtime.folders.names import CONFIG, GENAI_CONFIG, MODEL, without_precision

_SETTINGS = (
    CONFIG,
    GENAI_CONFIG,
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "modules.json",
)
_ENCODER = "encoder_model.onnx"
_DECODERS = ("decoder_model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx")


@dataclass(frozen=True)
class Folder:
    root: Path
    trained: tuple[Path, ...]
    """One model, or an encoder and its decoder. For a rewrite, every model."""
    followers: tuple[Path, ...] = ()
    """Other variants of that decoder, which must get the same weights."""

    @classmethod
    def of(cls, path: Path) -> Self:
        """Finds the models to train, given the folder or a model in it."""
        if not path.exists() and ".onnx" not in path.name:
            with in_file(path):
                raise Error(
                    "there is no such file or folder. A model on the Hub must be exported first, "
                    "as with `optimum-cli export onnx`."
                )
        if not path.is_dir():
            is_nested = path.parent.name == "onnx" and not _has_settings(path.parent)
            return cls(path.parent.parent if is_nested else path.parent, (path,))
        files, named = _models_in(path), _main_name(path)
        decoders = [files[name] for name in _DECODERS if name in files]
        if named in files or len(files) == 1:
            return cls(path, (files.get(named, *list(files.values())[:1]),))
        if decoders:
            encoders = [files[_ENCODER]] if _ENCODER in files else []
            return cls(path, (*encoders, decoders[0]), (*decoders[1:],))
        with in_file(path):
            raise Error(f"it holds the models {some(files)}. Name the file to train.")

    @classmethod
    def with_every_model(cls, root: Path) -> Self:
        """Lists every model but the variants of another, such as `NAME_quantized.onnx`."""
        files, named = _models_in(root), _main_name(root)

        def is_variant(file: Path) -> bool:
            stems = {without_precision(file), Path(file.stem).stem} - {file.stem}
            return file.name != named and any(f"{stem}.onnx" in files for stem in stems)

        return cls(root, tuple(file for file in files.values() if not is_variant(file)))

    @property
    def models(self) -> tuple[Path, ...]:
        return *self.trained, *self.followers

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config of transformers, or as much of it as onnxruntime-genai's settings have."""
        if (self.root / CONFIG).exists():
            return texts.read_table(self.root / CONFIG)
        return {"max_position_embeddings": self.genai.get("context_length")}

    @property
    def classes(self) -> list[str]:
        names = self.config.get("id2label") or {}
        return [str(names.get(str(number), number)) for number in range(len(names))]

    @property
    def has_settings(self) -> bool:
        """Whether it has settings. Without any, it is just where the model lies."""
        return _has_settings(self.root)

    @property
    def genai(self) -> dict[str, Any]:
        """What onnxruntime-genai's settings say of the model."""
        return _genai_model(self.root)


def is_decoder(path: Path) -> bool:
    return path.name in _DECODERS


def _models_in(folder: Path) -> dict[str, Path]:
    if files := sorted(folder.glob("[!.]*.onnx")) or sorted(folder.glob("onnx/*.onnx")):
        return {file.name: file for file in files}
    with in_file(folder):
        raise Error("it holds no .onnx file. Export the model, as with `optimum-cli export onnx`.")


def _main_name(folder: Path) -> str:
    return str(_genai_model(folder).get("decoder", {}).get("filename", MODEL))


def _has_settings(folder: Path) -> bool:
    return any((folder / name).exists() for name in _SETTINGS)


def _genai_model(folder: Path) -> dict[str, Any]:
    path = folder / GENAI_CONFIG
    return dict(texts.read_table(path).get("model", {})) if path.exists() else {}
