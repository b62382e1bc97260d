"""How a folder of sentence-transformers makes one vector of a text."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from acdc.ir.errors import Error, in_file, some
from acdc.ir.files import checkpoint, texts

MODULES = "modules.json"
_POOLINGS = {
    **dict.fromkeys(("cls", "cls_token"), "cls"),
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    **dict.fromkeys(("max", "max_tokens"), "max"),
    "lasttoken": "last",
}
_ACTIVATIONS = {"Identity": "Identity", "Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid"}
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class Dense(NamedTuple):
    weight: NDArray[Any]
    bias: NDArray[Any] | None
    activation: str
    """The op type of its activation."""


@dataclass(frozen=True)
class Sentences:
    root: Path

    @classmethod
    def of(cls, root: Path) -> Self | None:
        return cls(root) if (root / MODULES).is_file() else None

    @cached_property
    def modules(self) -> list[tuple[str, Path]]:
        """The class name and the folder of each module."""
        listed = texts.read_json(self.root / MODULES)
        with in_file(self.root / MODULES):
            if not isinstance(listed, list) or not all(isinstance(one, dict) for one in listed):
                raise Error("it must list the modules, as sentence-transformers writes it.")
        return [
            (str(one.get("type")).rpartition(".")[2], self.root / str(one.get("path", "")))
            for one in listed
        ]

    @cached_property
    def pooling(self) -> str | None:
        for kind, folder in self.modules:
            if kind == "Pooling":
                return self._pooling(folder / "config.json")
        return None

    @cached_property
    def layers(self) -> list[Dense | None]:
        """The layers behind the pooling, in order. None stands for scaling to a length of 1."""
        found: list[Dense | None] = []
        for kind, folder in self.modules:
            if kind in ("Dense", "Normalize"):
                found.append(_dense(folder) if kind == "Dense" else None)
            elif kind not in ("Transformer", "Pooling", "Dropout"):
                with in_file(self.root / MODULES):
                    raise Error(
                        f"acdc does not know its module {kind!r}. Export the whole model, with "
                        "`optimum-cli export onnx --library-name sentence_transformers`."
                    )
        return found

    @property
    def max_length(self) -> int | None:
        return self._settings("sentence_bert_config.json").get("max_seq_length")

    def prepared(self, text: str, use: str = "") -> str:
        """Prefixes a text with the prompt for a `query` or a `document`, or the default one."""
        prompts, default, is_lower = self._wording
        names = (name for name in (*_PROMPT_NAMES.get(use, ()), default) if name in prompts)
        text = prompts.get(next(names, ""), "") + text
        return text.lower() if is_lower else text

    @cached_property
    def _wording(self) -> tuple[dict[str, str], str, bool]:
        own = self._settings("config_sentence_transformers.json")
        is_lower = bool(self._settings("sentence_bert_config.json").get("do_lower_case"))
        return own.get("prompts") or {}, own.get("default_prompt_name") or "", is_lower

    def _settings(self, name: str) -> dict[str, Any]:
        return texts.read_table(self.root / name) if (self.root / name).exists() else {}

    def _pooling(self, path: Path) -> str:
        config = texts.read_table(path)
        flags = (key for key, is_on in config.items() if is_on is True and "pooling_mode_" in key)
        named = config.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in flags]
        modes = [named] if isinstance(named, str) else named
        with in_file(path):
            if len(modes) != 1 or modes[0] not in _POOLINGS:
                raise Error(f"acdc cannot pool by {some(modes)}. Give --pooling.")
            if config.get("include_prompt") is False and any(self._wording[0].values()):
                raise Error("acdc cannot leave the prompt out of the pooling. Give --pooling.")
        return _POOLINGS[modes[0]]


def _dense(folder: Path) -> Dense:
    config = texts.read_table(folder / "config.json")
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    with in_file(folder):
        if activation not in _ACTIVATIONS:
            raise Error(f"acdc does not know its activation {activation!r}.")
        if not (file := folder / "model.safetensors").exists():
            raise Error("it has no model.safetensors. Save it again with sentence-transformers.")
        if "linear.weight" not in (arrays := checkpoint.read(file)):
            raise Error("its model.safetensors holds no 'linear.weight'.")
    return Dense(arrays["linear.weight"], arrays.get("linear.bias"), _ACTIVATIONS[activation])
