"""Merges the nodes that compute the same from the same values."""

from collections.abc import Callable, Hashable

import onnx_ir as ir

from acdc.ir import edits, walk
from acdc.ir.constants import CONTENTS_LIMIT


def merge_common_subexpressions(graph: ir.Graph, is_pinned: Callable[[ir.Node], bool]) -> bool:
    first: dict[Hashable, ir.Node] = {}
    duplicates = []
    for node in graph:
        key = None if is_pinned(node) or walk.bodies(node) else _expression_key(node)
        if key is None or any(map(ir.Value.is_graph_output, node.outputs)):
            continue
        if (original := first.setdefault(key, node)) is not node:
            for copy, value in zip(node.outputs, original.outputs, strict=True):
                copy.replace_all_uses_with(value)
            duplicates.append(node)
    edits.remove(duplicates)
    return bool(duplicates)


def _expression_key(node: ir.Node) -> Hashable | None:
    settings: list[Hashable] = []
    for name, attribute in sorted(node.attributes.data.items()):
        if attribute.type == ir.AttributeType.TENSOR:
            tensor = attribute.value
            if tensor.size > CONTENTS_LIMIT or tensor.dtype.is_string():
                return None
            settings.append((name, tensor.dtype, tensor.shape.numpy(), tensor.tobytes()))
        elif attribute.type == ir.AttributeType.TENSORS:
            return None
        else:
            settings.append((name, repr(attribute.value)))  # repr tells 0.0 from -0.0
    present = tuple([bool(value.name) for value in node.outputs])
    return node.op_identifier(), tuple(node.inputs), tuple(settings), present
