"""The sizes that are equal because a node fails otherwise."""

from collections.abc import Callable, Iterable
from itertools import combinations

import onnx_ir as ir

from acdc.ir import ops, walk
from acdc.ir.shapes.facts import Fact
from acdc.ir.shapes.rules import BROADCASTING
from acdc.ir.shapes.sizes import Size, product

_Facts = Callable[[ir.Value], Fact]
_Pairs = list[tuple[Size, Size]]

_PACKED = ("com.microsoft", "MatMulNBits")
_PRODUCTS = {("", "Gemm"), ("", "MatMul"), ("", "MatMulInteger"), _PACKED}


def inner_sizes(nodes: Iterable[ir.Node], facts: _Facts) -> _Pairs:
    """For each matrix product, the two axes over which it sums. They do not broadcast."""
    pairs = []
    for node in (node for node in nodes if ops.key_of(node) in _PRODUCTS):
        left, right = (facts(value).shape for value in walk.inputs(node)[:2])
        if left and ops.key_of(node) == _PACKED:
            pairs.append((left[-1], walk.attribute(node, "K")))
        elif left and right:
            columns = left[0] if walk.attribute(node, "transA") else left[-1]
            pairs.append((columns, right[-1] if walk.attribute(node, "transB") else right[-2:][0]))
    return pairs


def volumes(nodes: Iterable[ir.Node], facts: _Facts) -> _Pairs:
    """For each Reshape, the number of elements before and after."""
    ends = (
        (facts(walk.inputs(node)[0]).shape, facts(node.outputs[0]).shape)
        for node in nodes
        if ops.key_of(node) == ("", "Reshape")
    )
    return [(product(a), product(b)) for a, b in ends if a is not None and b is not None]


def cannot_run(node: ir.Node, facts: _Facts) -> bool:
    """Whether two numbers differ that the node needs to be equal, or to broadcast."""
    stretched = [pair for pair in _aligned(node, facts) if 1 not in pair]
    pairs = [*inner_sizes([node], facts), *volumes([node], facts), *stretched]
    return any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)


def _aligned(node: ir.Node, facts: _Facts) -> _Pairs:
    """The sizes that a node broadcasts against each other."""
    inputs = list(map(facts, walk.inputs(node)))
    shapes = [x.shape or () for x in inputs]
    if ops.key_of(node) == ("", "Expand"):
        shapes[1] = () if inputs[1].contents is None else tuple(inputs[1].contents.ravel().tolist())
    elif ops.key_of(node) == ("", "MatMul"):
        shapes = [shape[:-2] for shape in shapes]
    elif node.domain or node.op_type not in BROADCASTING or "axis" in node.attributes:
        return []  # with an axis, an early opset aligns them otherwise
    backwards = combinations((shape[::-1] for shape in shapes), 2)
    return [pair for a, b in backwards for pair in zip(a, b, strict=False)]
