"""Training starts each row from an empty cache, and keeps none. So all inputs have one length."""

from collections.abc import Container, Iterable, Mapping

import onnx_ir as ir

from acdc.ir import edits, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.exporters import TOKENS
from acdc.ir.ops import key_of
from acdc.ir.shapes.inference import NEVER_EMPTY


def accept_empty_caches(model: ir.Model) -> None:
    """Lets attention with a sliding window take an empty cache, and padded rows.

    It keeps its window with a cache that grows, so only the cache's outputs change.
    """
    for node in walk.nodes(model.graph):
        if key_of(node) == ("com.microsoft", "GroupQueryAttention"):
            node.attributes.pop("sliding_window_cache", None)


def skip_empty_caches(model: ir.Model, empty: Mapping[str, tuple[int, ...]]) -> None:
    """Takes the inputs that are always fed with these empty shapes out of their Concats.

    Then all layers are proven to have keys of one length, and so share one mask.
    """
    for cache in (value for value in model.graph.inputs if value.name in empty):
        shape = empty[walk.name(cache)]
        for node in [node for node in cache.consumers() if key_of(node) == ("", "Concat")]:
            others = [value for value in walk.inputs(node) if value is not cache]
            is_idle = len(others) == 1 and not shape[walk.attribute(node, "axis")]
            if is_idle and not node.outputs[0].is_graph_output():
                node.outputs[0].replace_all_uses_with(others[0])
                edits.remove([node])


def share_token_sizes(model: ir.Model, alike: Container[str]) -> None:
    """Reshapes the inputs that are always fed in the shape of the tokens, which proves that."""
    op, fed = Builder(model), {value.name: value for value in model.graph.inputs}
    fed[TOKENS].meta[NEVER_EMPTY] = True
    for value in (value for name, value in fed.items() if name in alike):
        share_sizes(op, value, fed[TOKENS], value.uses())


def share_sizes(
    op: Builder, fed: ir.Value, like: ir.Value, uses: Iterable[tuple[ir.Node, int]]
) -> None:
    """Has these uses read an input in the shape of another. That proves it, or fails the run."""
    op.scope = walk.name(fed)
    op.prepend(op.model.graph, same := idioms.reshape_like(op, op(fed), op(like)))
    for user, index in uses:
        user.replace_input_with(index, same.value)
