"""Sizes that a model's inputs leave open, though its ops or its feeds allow only one."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import exporters, walk
from acdc.ir.shapes.facts import Fact
from acdc.ir.shapes.inference import Shapes

_CACHES = {"GroupQueryAttention": slice(3, 5), "MultiHeadAttention": slice(6, 8)}


def for_feeds(model: ir.Model, feeds: Mapping[str, NDArray[Any]]) -> Shapes:
    """What is proven of a run on inputs that have the shapes of these arrays."""
    shapes = Shapes(model)
    for value in (value for value in model.graph.inputs if value.name in feeds):
        shapes.assume(value, Fact(value.type, feeds[walk.name(value)].shape))
    return shapes


def implied_sizes(shapes: Shapes) -> dict[str, int]:
    """The one value that each named open size can have, such as a head's width or the channels."""
    found = {}
    for node in walk.nodes(shapes.model.graph):
        if node.op_type == "Conv" and not node.domain:
            images, filters, *_ = walk.inputs(node)
            if images.is_graph_input() and len(images.shape or ()) > 1 and images.shape:
                name, each = (
                    exporters.size_name(images.shape[1]),
                    (shapes[filters].shape or (None,) * 2)[1],
                )
                if name and isinstance(each, int):
                    found[name] = each * walk.attribute(node, "group", 1)
        if node.domain != "com.microsoft" or node.op_type not in _CACHES:
            continue
        for cache in node.inputs[_CACHES[node.op_type]]:
            if cache and cache.shape and (name := exporters.size_name(cache.shape[-1])):
                width, heads = (
                    (shapes[node.outputs[0]].shape or [None])[-1],
                    walk.attribute(node, "num_heads"),
                )
                if isinstance(width, int) and heads:
                    found[name] = width // heads
    return found
