"""Walks along values that have a single use."""

from collections.abc import Container

import onnx_ir as ir

from acdc.ir import edges, walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr


class Chain:
    """The nodes that one op is to replace. Nothing else may need what they compute."""

    def __init__(self, op: Builder, pinned: Container[ir.Value]) -> None:
        self._op, self._pinned = op, pinned

    def users(self, value: ir.Value) -> list[ir.Node]:
        """Returns a value's users other than Shape, or none if the value must stay."""
        if value in self._pinned or value.is_graph_output():
            return []
        found = [node for node in value.consumers() if node.op_type != "Shape"]
        are_plain = (
            not n.domain and n.graph is value.graph and not edges.has_edges(n) for n in found
        )
        return found if all(are_plain) else []

    def user(self, value: ir.Value, *op_types: str) -> ir.Node | None:
        found = self.users(value)
        return found[0] if len(found) == 1 and found[0].op_type in op_types else None

    def maker(self, x: Expr, *op_types: str) -> tuple[Expr, ...]:
        """Returns the inputs of the node that makes `x`, if it has such a type and one user."""
        node = x.value.producer()
        if node is None or node.domain or node.op_type not in op_types or edges.has_edges(node):
            return ()
        return tuple(map(self._op, walk.inputs(node))) if len(self.users(x.value)) == 1 else ()

    def before(self, x: Expr, op_type: str) -> Expr:
        """Returns the first input of the `op_type` node that makes `x`, or else `x`."""
        return (*self.maker(x, op_type), x)[0]

    def unscaled(self, x: Expr) -> tuple[Expr, float]:
        """Splits `x` into a value and its constant factor."""
        for a, b in (inputs, inputs[::-1]) if (inputs := self.maker(x, "Mul")) else ():
            if (number := _number(b)) is not None and a.fact.shape == x.fact.shape:
                return a, number
        if (inputs := self.maker(x, "Div")) and (number := _number(inputs[1])):
            return inputs[0], 1 / number
        return x, 1.0


def _number(x: Expr) -> float | None:
    return None if x.constant is None or x.constant.size != 1 else float(x.constant.item())
