"""Estimates how many multiplications and other operations a node takes."""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from acdc.ir import families, walk
from acdc.ir.control_flow import is_if
from acdc.ir.shapes import Shapes

_OPEN_SIZE = 16
"""The size that is assumed for an axis of unknown length."""
_MOST_TURNS = 1024
"""Caps a Loop's trip count, which is often the largest integer if a condition ends it."""
_FILTERS_AT = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "FusedConv": 1, "QLinearConv": 3}
_RECURRENT = ("GRU", "LSTM", "RNN")


def operations(node: ir.Node, shapes: Shapes, seen: Mapping[str, Sequence[int]] = {}) -> int:
    """Estimates a node's operations. `seen` has the shapes that some values had in a run."""

    def sizes(value: ir.Value | None) -> list[int]:
        shape = value and (seen.get(walk.name(value)) or shapes[value].shape)
        return [n if isinstance(n, int) else _OPEN_SIZE for n in shape or ()]

    if bodies := walk.bodies(node):
        once = sum(operations(inner, shapes) for body in bodies for inner in body)
        return once * iterations(node, shapes)
    if node.op_type in (*families.VIEWS, *families.MEASURING) or not walk.inputs(node):
        return 0
    x, y = sizes(node.inputs[0]), sizes(next(iter(node.outputs), None))
    if node.op_type in _FILTERS_AT:
        filters = sizes(walk.input_at(node, _FILTERS_AT[node.op_type]))
        return math.prod(x if node.op_type == "ConvTranspose" else y) * math.prod(filters[1:])
    if "MatMul" in node.op_type or node.op_type.endswith("Gemm"):
        return math.prod(y) * math.prod(x[:1] if walk.attribute(node, "transA", 0) else x[-1:])
    if node.op_type in _RECURRENT:
        return math.prod(x[:2]) * sum(math.prod(sizes(w)) for w in node.inputs[1:3])
    return math.prod(y if node.op_type in families.MOVING else max(x, y, key=math.prod))


def iterations(node: ir.Node, shapes: Shapes) -> int:
    """About how often a node runs its subgraph."""
    count = node.inputs[0] if node.op_type == "Loop" else None
    (turns,) = (count and shapes[count].integers) or [1 if is_if(node) else _OPEN_SIZE]
    return min(turns, _MOST_TURNS)
