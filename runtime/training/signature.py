"""What a step must be fed: the model's inputs, and what its loss reads."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import exporters, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error
from acdc.ir.names import Namer
from acdc.ir.shapes import Shapes
from acdc.ir.shapes.implied import implied_sizes
from acdc.passes.config.options import Options
from acdc.passes.training import losses
from acdc.passes.training.predictions import class_labels

_KEEP_ELEMENTS = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


class Prediction(NamedTuple):
    """What the model gave for a few rows."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    rows: int


class Signature:
    """A trial of the model on the first rows completes it."""

    def __init__(
        self, model: ir.Model, options: Options, config: Callable[[], Mapping[str, Any]]
    ) -> None:
        self._model, self._config, graph = model, config, model.graph
        self.inputs = {walk.name(value): value for value in graph.inputs}
        self.loss, self.has_function = losses.chosen(options), options.traced_loss is not None
        taken = (value.name for value in (*graph.inputs, *graph.outputs))
        self.target = Namer(taken).fresh("target") if self.loss else None
        has_classes = isinstance(self.loss, losses.OfClasses)
        self.labels: NDArray[Any] | None = class_labels(model) if has_classes else None
        """The model's own names for its classes."""
        self.prediction: Prediction | None = None
        self.extras: Mapping[str, tuple[str, np.dtype[Any]]] | None = None
        """For each further array that the loss reads, its input and its type."""

    @cached_property
    def implied_sizes(self) -> Mapping[str, int]:
        return implied_sizes(Shapes(self._model))

    @cached_property
    def table_rows(self) -> Mapping[str, int | None]:
        return {name: _table_rows(value) for name, value in self.inputs.items()}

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
        """The inputs of a text model that follow from its tokens and their mask."""
        if (tokens := arrays.get(exporters.TOKENS)) is None or tokens.ndim != 2:
            return {}
        found = {exporters.TOKEN_TYPES: np.zeros_like(tokens)}
        mask = arrays.get(exporters.MASK, np.ones_like(tokens))
        found[exporters.POSITIONS] = np.maximum(np.cumsum(mask, -1, np.int64) - 1, 0)
        return {
            name: x.astype(dtype.numpy())
            for name, x in found.items()
            if self.can_derive(name) and name not in arrays and (dtype := self.inputs[name].dtype)
        }

    def for_decoder(
        self, arrays: Mapping[str, NDArray[Any]], labels: NDArray[Any] | None
    ) -> dict[str, NDArray[Any]]:
        """A decoder reads the label before the one that it predicts."""
        labels = arrays.get(self.target or "target", labels)
        is_missing = exporters.DECODER_TOKENS in self.inputs.keys() - arrays.keys()
        if not is_missing or labels is None or labels.ndim != 2:
            return {}
        if (start := self._config().get("decoder_start_token_id")) is None:
            raise Error("the model's config.json must give its decoder_start_token_id.")
        before = np.insert(labels[:, :-1], 0, start, axis=1)
        return {exporters.DECODER_TOKENS: np.where(before == losses.IGNORED, start, before)}

    def can_derive(self, name: str) -> bool:
        if name not in (exporters.POSITIONS, exporters.TOKEN_TYPES) or name not in self.inputs:
            return False
        value = self.inputs[name]
        return not value.is_initializer() and (value.shape is None or len(value.shape) == 2)


def is_open(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) or size < 0


def _table_rows(ids: ir.Value) -> int | None:
    """The length of the shortest stored table from which all these values pick."""
    lengths = []
    for node, index in ids.uses():
        if node.op_type in _KEEP_ELEMENTS and index == 0:
            lengths.append(_table_rows(node.outputs[0]))
        elif node.op_type in ("Gather", "GatherBlockQuantized") and index == 1:
            table = stored_tensor(walk.inputs(node)[0])
            axis = walk.attribute(node, "axis", walk.attribute(node, "gather_axis", 0))
            if table is not None and node.graph is ids.graph:  # a branch may never be taken
                lengths.append(table.shape.numpy()[axis])
    return min(filter(None, lengths), default=None)
