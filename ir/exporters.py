"""What acdc guesses from the habits of exporters. No standard promises any of this."""

import re

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

CACHE_SWITCH = "use_cache_branch"
"""The input by which optimum's merged decoders choose whether to read their cache."""

_ANONYMOUS_SIZES = {None, "", "?", "-1", "None", "unk", "unknown", "dynamic"}
_CACHE = re.compile("past|cache", re.IGNORECASE)
_ROTARY_TABLE = re.compile(r"(cos|sin)_cache|inv_freq|freqs_(cis|cos|sin)")
_MINUS_INFINITY = -1e4  # the mildest stand-in that exporters write


def size_name(size: int | ir.SymbolicDim) -> str | None:
    """The name of an open size, unless it means "any" and not "the same as there"."""
    return None if isinstance(size, int) or size.value in _ANONYMOUS_SIZES else size.value


def names_mask(name: str) -> bool:
    return "mask" in name


def names_cache(name: str) -> bool:
    """Whether an input holds the keys or values of earlier positions."""
    return bool(_CACHE.search(name))


def names_encoders_cache(name: str) -> bool:
    return names_cache(name) and "encoder" in name


def names_rotary_table(name: str) -> bool:
    return bool(_ROTARY_TABLE.search(name))


def blocked(mask: NDArray[np.float32]) -> NDArray[np.bool_]:
    """The places that an additive mask hides."""
    return mask <= _MINUS_INFINITY


def module_of(node: ir.Node) -> str | None:
    """PyTorch's name for the layer, which one exporter keeps in metadata and one in node names."""
    scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes", "").split("'")[1::2]
    path = (node.name or "").rpartition("/")[0].strip("/").replace("/", ".")
    return (scopes[-2] if len(scopes) > 1 else path) or None
