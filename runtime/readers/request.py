"""What a reader is told of the model, and the libraries that prepare its inputs."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import onnx_ir as ir

from acdc.ir import exporters, process
from acdc.ir.errors import Error
from acdc.runtime.installing import install_command

_TOKENIZER_FILES, _IMAGE_FILES = ("tokenizer*", "vocab*", "*.model"), ("*processor_config.json",)
_IMAGE_HINT = (
    " They are in a preprocessor_config.json, and say how an image is resized and scaled. For a "
    "model from torchvision, --processor microsoft/resnet-50 has the usual ones."
)


@dataclass(frozen=True)
class Request:
    inputs: Mapping[str, ir.Value]
    """The model's inputs that must be fed."""
    processor: str
    """A folder, or a name on the Hugging Face Hub."""
    config: Callable[[], Mapping[str, Any]]
    columns: Mapping[str, str]
    max_length: int | None
    features: Sequence[str] = ()
    """The feature columns of the training data. Validation data may have another order."""
    needs_labels: bool = True
    """False where the examples only serve as inputs."""

    @property
    def takes_tokens(self) -> bool:
        return exporters.TOKENS in self.inputs

    @property
    def has_processor(self) -> bool:
        """Whether the `processor` folder holds the tokenizer or the image settings."""
        files = _TOKENIZER_FILES if self.takes_tokens else _IMAGE_FILES
        return bool(self.processor) and _holds(Path(self.processor), files)

    @cached_property
    def tokenizer(self) -> Any:
        return self._loaded("AutoTokenizer", "tokenizer", _TOKENIZER_FILES, "")

    @cached_property
    def image_processor(self) -> Any:
        return self._loaded("AutoImageProcessor", "image settings", _IMAGE_FILES, _IMAGE_HINT)

    def fixed_size(self, name: str, axis: int) -> int | None:
        shape = self.inputs[name].shape if name in self.inputs else None
        size = shape[axis] if shape is not None and axis < len(shape) else None
        return size if isinstance(size, int) and size > 0 else None

    def _loaded(self, kind: str, what: str, files: Sequence[str], hint: str) -> Any:
        folder = Path(self.processor)
        if folder.is_dir() and not _holds(folder, files):
            raise Error(
                f"it needs the model's {what}, which the folder {str(folder.resolve())!r} lacks. "
                f"Give --processor a folder or a Hub name to take the {what} from.{hint}"
            )
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is missing
        with process.hiding("torch"):  # it would take two seconds and 300 MB, for nothing
            transformers = library("transformers")
            with blamed(f"cannot load the {what} of {self.processor!r}"):
                return getattr(transformers, kind).from_pretrained(
                    self.processor, trust_remote_code=False
                )


def _holds(folder: Path, files: Sequence[str]) -> bool:
    return any(next(folder.glob(name), None) for name in files)


def library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise Error(f"reading it needs {error.name}. Run: {install_command('data')}") from error


@contextmanager
def blamed(where: str) -> Iterator[None]:
    """Turns any exception into an Error that says `where`: libraries raise all kinds of them."""
    try:
        yield
    except MemoryError:
        raise
    except Error as error:
        error.args = (f"{where}: {error.args[0]}",)
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise Error(f"{where}: {reason}") from error
