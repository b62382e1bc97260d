"""Shortens a decoder before its step is built, since every later pass reads every node."""

from collections.abc import Hashable

import onnx_ir as ir

from acdc.ir import exporters, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.constants import stored_tensor
from acdc.ir.ops import key_of
from acdc.passes.context import Context
from acdc.passes.gradients import efficient
from acdc.passes.optimize.common_subexpressions import merge_common_subexpressions
from acdc.passes.training.caches import share_sizes

_EMPTY_SIZES_SINCE = 14  # the opset from which a Reshape takes a zero at its word


def condense(model: ir.Model, context: Context) -> None:
    if efficient.suits(model, context.options):
        merge_common_subexpressions(model.graph, lambda node: not _is_index(node))
        if model.opset_imports.get("", 0) >= _EMPTY_SIZES_SINCE:
            _share_cache_sizes(model)


def _is_index(node: ir.Node) -> bool:
    """Whether a node is a constant that no flag can name as a weight."""
    tensor = stored_tensor(node.outputs[0]) if node.op_type == "Constant" else None
    return tensor is not None and tensor.dtype == idioms.INT64 and not node.metadata_props


def _share_cache_sizes(model: ir.Model) -> None:
    """Has the caches that are declared alike, and that grow alike, share one mask."""
    op, firsts = Builder(model), dict[Hashable, ir.Value]()
    for cache in (value for value in model.graph.inputs if exporters.names_cache(walk.name(value))):
        sizes = tuple(
            n if isinstance(n, int) else exporters.size_name(n) for n in cache.shape or ()
        )
        uses = [use for use in cache.uses() if _only_appends(*use)]
        if uses and sizes and None not in sizes:
            share_sizes(op, cache, firsts.setdefault(sizes, cache), uses)


def _only_appends(node: ir.Node, index: int) -> bool:
    return key_of(node) == ("", "Concat") and not index and node.outputs[0].is_graph_output()
