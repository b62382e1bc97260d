"""What a step must be fed: the model's inputs, and what its loss reads."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import exporters, walk
from acdc.ir.errors import Error
from acdc.ir.names import Namer
from acdc.ir.shapes import Shapes
from acdc.ir.shapes.implied import implied_sizes
from acdc.passes.training.loss_pass import TARGET
from acdc.passes.training.losses import IGNORED, CrossEntropy, Loss, Traced
from acdc.passes.training.predictions import class_labels, table_rows


class Prediction(NamedTuple):
    """The name, shape and type of the model's prediction for a few rows."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    rows: int


class Signature:
    """The inputs of a model and its loss. A trial on the first rows fills in `prediction`."""

    def __init__(
        self, model: ir.Model, loss: Loss | Traced | None, config: Callable[[], Mapping[str, Any]]
    ) -> None:
        self._model, self._config, graph = model, config, model.graph
        self.inputs = {walk.name(value): value for value in graph.inputs}
        self.loss, self.has_function = (
            loss if isinstance(loss, Loss) else None,
            isinstance(loss, Traced),
        )
        taken = (value.name for value in (*graph.inputs, *graph.outputs))
        self.target = Namer(taken).fresh(TARGET) if self.loss else None
        has_classes = isinstance(self.loss, CrossEntropy)
        self.labels: NDArray[Any] | None = class_labels(model) if has_classes else None
        """The model's own names for its classes."""
        self.is_taught = False
        self.emptied: Mapping[str, tuple[int, ...]] = {}
        """The caches that the model now takes to be empty."""
        self.prediction: Prediction | None = None
        self.tried_length: int | None = None
        """The number of tokens in each row of that trial."""
        self.extras: Mapping[str, tuple[str, np.dtype[Any]]] | None = None
        """For each further array that the loss reads, its input and its type."""

    @property
    def weighs(self) -> bool:
        """Whether rows may have weights. A teacher's targets do not come with the data."""
        return self.target is not None or self.is_taught

    @cached_property
    def implied_sizes(self) -> Mapping[str, int]:
        return implied_sizes(Shapes(self._model))

    @cached_property
    def table_rows(self) -> Mapping[str, int | None]:
        return {name: table_rows(value) for name, value in self.inputs.items()}

    def is_cache(self, name: str) -> bool:
        value = self.inputs[name]
        if name == exporters.CACHE_SWITCH:
            return True
        # Without that switch, a decoder reads what the encoder left in its cache.
        is_read = exporters.names_encoders_cache(name) and exporters.CACHE_SWITCH not in self.inputs
        if is_read or not exporters.names_cache(name):
            return False
        is_float = isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
        shape = list(value.shape or ())
        return is_float and len(shape) > 2 and any(map(is_open, shape[1:]))

    def derived(self, arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        config = self._config() if exporters.POSITIONS in self.inputs else {}
        found = exporters.from_tokens(arrays, config)
        return {
            name: x.astype(dtype.numpy())
            for name, x in found.items()
            if self.can_derive(name) and name not in arrays and (dtype := self.inputs[name].dtype)
        }

    def for_decoder(
        self, arrays: Mapping[str, NDArray[Any]], labels: NDArray[Any] | None
    ) -> dict[str, NDArray[Any]]:
        """Returns the decoder's input tokens, if the data lacks them: the labels, shifted."""
        labels = arrays.get(self.target or "target", labels)
        is_missing = exporters.DECODER_TOKENS in self.inputs.keys() - arrays.keys()
        if not is_missing or labels is None or labels.ndim != 2:
            return {}
        if (start := self._config().get("decoder_start_token_id")) is None:
            raise Error("the model's config.json must give its decoder_start_token_id.")
        before = np.insert(labels[:, :-1], 0, start, axis=1)
        return {exporters.DECODER_TOKENS: np.where(before == IGNORED, start, before)}

    def can_derive(self, name: str) -> bool:
        if name not in (exporters.POSITIONS, exporters.TOKEN_TYPES) or name not in self.inputs:
            return False
        value = self.inputs[name]
        return not value.is_initializer() and (value.shape is None or len(value.shape) == 2)


def is_open(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) or size < 0
