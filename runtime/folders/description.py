"""What kind of model it is, as its graph shows and its folder declares."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import onnx_ir as ir

from acdc.ir import exporters, functions, names, walk
from acdc.ir.shapes import Shapes
from acdc.passes.gradients.selection import Values
from acdc.passes.training import head
from acdc.passes.training.predictions import class_labels, table_rows
from acdc.runtime.folders.folder import Folder
from acdc.runtime.folders.sentences import Sentences

_WIDTH_KEYS = ("hidden_size", "d_model", "dim", "n_embd")
_MOST_OF_THE_WORDS = 0.9  # an output layer may be padded, or lack the tokens added later


class Kind(Enum):
    NEXT_TOKEN = "a language model"
    MASKED = "a model that fills in masked tokens"
    TRANSLATOR = "an encoder and a decoder"
    SPANS = "a model of spans"
    TAGGER = "a tagger of tokens"
    CLASSIFIER = "a classifier"
    SCORER = "a model with one score for each row"
    ENCODER = "an encoder"
    UNKNOWN = "a model of unknown kind"


@dataclass(frozen=True)
class Description:
    """Describes a model by its `output`. The folder's architecture may have further layers."""

    model: ir.Model
    output: str
    folder: Folder | None = None
    sentences: Sentences | None = None

    @cached_property
    def config(self) -> Mapping[str, Any]:
        return self.folder.config if self.folder else {}

    @cached_property
    def inputs(self) -> dict[str, ir.Value]:
        """The inputs that must be fed."""
        return {walk.name(v): v for v in self.model.graph.inputs if not v.is_initializer()}

    @cached_property
    def kind(self) -> Kind:
        outputs = {value.name for value in self.model.graph.outputs}
        if exporters.DECODER_TOKENS in self.inputs:
            return Kind.TRANSLATOR
        if self.output in exporters.SPAN_ENDS and outputs.issuperset(exporters.SPAN_ENDS):
            return Kind.SPANS
        if (gives_scores := self._gives_scores()) is not True:
            return Kind.UNKNOWN if gives_scores is None else Kind.ENCODER
        if self._is("ForQuestionAnswering"):
            return Kind.SPANS
        if self._has_words or self._is("ForCausalLM", "LMHeadModel", "ForMaskedLM"):
            return Kind.MASKED if self._is("ForMaskedLM", "ForPreTraining") else Kind.NEXT_TOKEN
        if self.rank == 3 and exporters.TOKENS in self.inputs:
            return Kind.TAGGER if self.width or self._is("Classification") else Kind.UNKNOWN
        return Kind.SCORER if self.rank == 1 or self.width == 1 else Kind.CLASSIFIER

    @property
    def is_declared_causal(self) -> bool:
        has_cache = any(map(exporters.names_cache, self.inputs))
        return has_cache or self._is("ForCausalLM", "LMHeadModel")

    @property
    def problem_type(self) -> str | None:
        return self.config.get("problem_type")

    @cached_property
    def classes(self) -> list[str]:
        if (own := class_labels(self.model)) is not None:
            return list(map(str, own.tolist()))
        with suppress(KeyError, TypeError, ValueError):
            return list(map(str, json.loads(self.model.metadata_props[head.CLASSES])))
        return self.folder.classes if self.folder else []

    @property
    def rank(self) -> int | None:
        return None if self._sizes is None else len(self._sizes)

    @property
    def width(self) -> int | None:
        last = self._sizes[-1] if self._sizes else None
        return last if isinstance(last, int) and last > 0 else None

    def _gives_scores(self) -> bool | None:
        """Whether the output holds scores (True) or features (False), or None if it is unclear."""
        if exporters.names_scores(self.output) or exporters.names_features(self.output):
            return exporters.names_scores(self.output)
        if self._has_words or (self.width and self.width == len(self.classes)):
            return True
        if self.width and self.width in map(self.config.get, _WIDTH_KEYS):
            return False
        has_cache = any(map(exporters.names_cache, self.inputs))
        return True if self.width == 1 or (has_cache and self.width is None) else None

    @property
    def _has_words(self) -> bool:
        """Whether each token gets a score for each word."""
        if exporters.TOKENS not in self.inputs or self.rank not in (3, None):
            return False
        words = table_rows(self.inputs[exporters.TOKENS]) or self.config.get("vocab_size")
        if self.width is None or not words:
            return any(map(exporters.names_cache, self.inputs))
        return bool(self.width >= _MOST_OF_THE_WORDS * words)

    def _is(self, *endings: str) -> bool:
        return any(str(name).endswith(endings) for name in self.config.get("architectures") or ())

    @cached_property
    def _sizes(self) -> list[Any] | None:
        model = self.model
        if model.functions and all(value.name != self.output for value in model.graph.outputs):
            functions.inline(model := model.clone())
            names.settle(model)
        value = Values(model).target(self.output)
        declared = None if value.shape is None else list(value.shape)
        if declared and isinstance(declared[-1], int):
            return declared
        proven = Shapes(model)[value].shape
        return declared if proven is None else list(proven)
