"""Training starts each row from an empty cache, and keeps none."""

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.ops import key_of


def accept_empty_caches(model: ir.Model) -> None:
    """A cache of one window's size refuses to be empty, and refuses padded rows.

    Attention keeps its window with a cache that grows, so only the cache's outputs change.
    """
    for node in walk.nodes(model.graph):
        if key_of(node) == ("com.microsoft", "GroupQueryAttention"):
            node.attributes.pop("sliding_window_cache", None)
