"""What acdc guesses from the habits of exporters. No standard promises any of this."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

CACHE_SWITCH = "use_cache_branch"
"""The input by which optimum's merged decoders choose whether to read their cache."""

TOKENS, MASK = "input_ids", "attention_mask"
POSITIONS, TOKEN_TYPES = "position_ids", "token_type_ids"
DECODER_TOKENS = "decoder_input_ids"
"""The inputs of a text model, as transformers names them."""
SPAN_ENDS = ("start_logits", "end_logits")
SENTENCE_EMBEDDING = "sentence_embedding"
"""The output of optimum's export of sentence-transformers, which is pooled already."""
SOUNDS = ("input_features", "input_values")
ENCODER, DECODER = HALVES = ("encoder", "decoder")
"""The two modules of a model such as T5, which transformers keeps side by side."""
PARENT_MODULE = "acdc.parent_module"
"""The metadata key for PyTorch's name of the submodule with which a node was exported."""
LENGTH_KEYS = ("max_position_embeddings", "n_positions")
"""The keys of `config.json` that tell how many tokens a model takes."""

_ANONYMOUS_SIZES = {None, "", "?", "-1", "None", "unk", "unknown", "dynamic"}
_CACHE = re.compile("past|cache", re.IGNORECASE)
_LENGTHS = re.compile(r"length|(^|_)lens?($|_)")
_ROTARY_TABLE = re.compile(r"(cos|sin)_cache|inv_freq|freqs_(cis|cos|sin)")
_ANONYMOUS_TENSOR = re.compile(r"(onnx::\w+?_|val_|_v_|const_fold_opt__)?\d+(_\w+)?")
_PARAMETER = re.compile(r"(\.[wb]_\d+|[._](weights?|bias|offset|bn_scale))$")
_SCORES = re.compile("logit|prob|score", re.IGNORECASE)
_FEATURES = re.compile("hidden|embed|pooler|feature", re.IGNORECASE)
_COUNTS_FROM_PADDING = re.compile(
    "(xlm-)?roberta.*|camembert|data2vec-text|esm|ibert|layoutlmv3|lilt|longformer|luke|markuplm"
    "|mpnet|xmod|(altclip|bridgetower|clap)_text_model"
)
_MINUS_INFINITY = -1e4  # the mildest stand-in that exporters write


def size_name(size: int | ir.SymbolicDim) -> str | None:
    """The name of an open size, unless it means "any" and not "the same as there"."""
    return None if isinstance(size, int) or size.value in _ANONYMOUS_SIZES else size.value


def names_mask(name: str) -> bool:
    return "mask" in name


def names_decoders_mask(name: str) -> bool:
    return names_mask(name) and "encoder" not in name


def names_positions(name: str) -> bool:
    return "position" in name


def names_lengths(name: str) -> bool:
    return bool(_LENGTHS.search(name))


def names_scores(name: str) -> bool:
    return bool(_SCORES.search(name))


def names_logits(name: str) -> bool:
    return "logit" in name.lower()


def names_features(name: str) -> bool:
    return bool(_FEATURES.search(name))


def first_position(config: Mapping[str, Any]) -> int:
    """The position of the first token: 0, or one past the padding's id in RoBERTa and its kin."""
    is_offset = _COUNTS_FROM_PADDING.fullmatch(str(config.get("model_type")))
    return int(config.get("pad_token_id", 1)) + 1 if is_offset else 0


def from_tokens(
    arrays: Mapping[str, NDArray[Any]], config: Mapping[str, Any]
) -> dict[str, NDArray[Any]]:
    """The inputs of a text model that follow from its tokens and their mask."""
    if (tokens := arrays.get(TOKENS)) is None or tokens.ndim != 2:
        return {}
    mask, start = arrays.get(MASK, np.ones_like(tokens)), first_position(config)
    counted = np.cumsum(mask, -1, np.int64)
    positions = counted * mask + start - 1 if start else np.maximum(counted - 1, 0)
    return {TOKEN_TYPES: np.zeros_like(tokens), POSITIONS: positions}


def names_cache(name: str) -> bool:
    """Whether an input holds the keys or values of earlier positions."""
    return bool(_CACHE.search(name))


def names_new_cache(name: str) -> bool:
    """Whether an output holds the keys or values for later runs."""
    return "present" in name or names_cache(name)


def past_of(present: str) -> str:
    """The input that takes this output in a decoder's next run."""
    return present.replace("present", "past_key_values", 1)


def names_encoders(name: str) -> bool:
    """Whether a decoder's input comes from the encoder, or describes that."""
    return ENCODER in name


def names_encoders_cache(name: str) -> bool:
    return names_cache(name) and names_encoders(name)


def names_rotary_table(name: str) -> bool:
    return bool(_ROTARY_TABLE.search(name))


def names_batch(size: int | ir.SymbolicDim) -> bool:
    return "batch" in (size_name(size) or "").lower()


def is_anonymous(name: str) -> bool:
    """Whether a tensor was only numbered, as PyTorch does with a matrix that it has transposed."""
    return bool(_ANONYMOUS_TENSOR.fullmatch(name))


def names_parameter(name: str) -> bool:
    return bool(_PARAMETER.search(name))


def is_literal(model: ir.Model, name: str) -> bool:
    """Whether a Constant node holds a number from the code. Paddle keeps its weights in others."""
    return model.producer_name == "pytorch" or "constant" in name.lower()


def blocked(mask: NDArray[np.float32]) -> NDArray[np.bool_]:
    """The places that an additive mask hides."""
    return mask <= _MINUS_INFINITY


def modules_of(node: ir.Node) -> list[str]:
    """PyTorch's names for the layer: in the whole model first, and then in its own file."""
    own, parent = own_modules_of(node), node.metadata_props.get(PARENT_MODULE)
    return [f"{parent}.{name}" for name in own if parent] + own


def own_modules_of(node: ir.Node) -> list[str]:
    """PyTorch's names for a node's layer, from the metadata or else from the node's name.

    In node names, the exporter writes `layer1/layer1.0` for `layer1.0`. Both readings are returned,
    the true one first.
    """
    scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes", "").split("'")[1::2]
    if len(scopes) > 1:
        return list(filter(None, [scopes[-2]]))
    parts = (node.name or "").rpartition("/")[0].strip("/").split("/")
    kept = [a for a, b in pairwise([*parts, ""]) if not re.fullmatch(rf"{re.escape(a)}(\.\d+)+", b)]
    return list(filter(None, dict.fromkeys([".".join(kept), ".".join(parts)])))


def is_from_genai(model: ir.Model) -> bool:
    """Whether onnxruntime-genai's builder, which names layers in its own way, wrote the model."""
    return model.producer_name == "onnxruntime-genai"
