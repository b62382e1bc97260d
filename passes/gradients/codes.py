"""Codes: the integers and tiny floats that stand for real numbers in a quantized model.

Gradients pass straight through rounding. That of a code is a float32 tensor, in units of the code.
"""

from dataclasses import replace

import onnx_ir as ir

from acdc.ir import ops, schemas, walk
from acdc.ir.build import calls
from acdc.ir.build.builder import Builder
from acdc.ir.build.idioms import cast
from acdc.ir.errors import Error
from acdc.ir.quantized import is_code_type, is_quantized_op
from acdc.ir.shapes import Fact, Shapes

GRADIENT_TYPE = ir.DataType.FLOAT

_INDEX_TYPES = {"tensor(int64)"}


def gradient_fact(fact: Fact) -> Fact:
    """The type and shape of a value's gradient."""
    return replace(fact, type=ir.TensorType(GRADIENT_TYPE)) if is_code_type(fact.dtype) else fact


class Codes:
    """The set of codes: tiny floats, integers from quantized ops, and what comes of those."""

    def __init__(self, shapes: Shapes) -> None:
        self._main = shapes.model.graph
        self._shapes = shapes
        self._plain: set[ir.Value] = set()

    def __contains__(self, value: ir.Value) -> bool:
        if not is_code_type(self._shapes[value].dtype):
            return False
        pending, seen = [value], set()
        while pending:
            current = pending.pop()
            if current in seen or current in self._plain:
                continue
            seen.add(current)
            node, dtype = current.producer(), self._shapes[current].dtype
            if dtype is not None and is_code_type(dtype):
                quantized = node and is_quantized_op(node) and current is node.outputs[0]
                if quantized or dtype.is_floating_point():
                    return True
                pending += self._origins(current)
        self._plain |= seen
        return False

    def _origins(self, value: ir.Value) -> list[ir.Value]:
        """The values whose magnitudes may have gone into this one."""
        node = value.producer()
        if node is None:  # what a loop carries comes from its previous iteration too
            body = value.graph if value.is_graph_input() else None
            return [] if body is None or body is self._main else self._alike(value, [body])
        history = schemas.history(ops.key_of(node))
        output = history[-1].output(node.outputs.index(value)) if history else None
        if output is not None and output.types == _INDEX_TYPES:
            return []
        return [*walk.operands(node), *self._alike(value, walk.bodies(node))]

    def _alike(self, value: ir.Value, graphs: list[ir.Graph]) -> list[ir.Value]:
        dtype = self._shapes[value].dtype
        return [v for graph in graphs for v in graph.outputs if self._shapes[v].dtype == dtype]


def in_floats(op: Builder, node: ir.Node, codes: Codes) -> ir.Node:
    """The node whose rule to apply: for an ordinary op on codes, the same op on their floats.

    That node only runs if the rule needs its result.
    """
    history = schemas.history(ops.key_of(node))
    if not history or is_quantized_op(node):
        return node
    if bodies := walk.bodies(node):
        crossing = [*walk.operands(node), *(v for b in bodies for v in (*b.inputs, *b.outputs))]
        if code := next((value for value in crossing if value in codes), None):
            raise Error(f"the quantized value {code.name!r} enters or leaves its subgraph.")
        return node
    if not any(value in codes for value in walk.inputs(node)):
        return node
    inputs, attributes = calls.arguments(op, node)
    bound = [(history[-1].input(i) or schemas.Parameter(""), x) for i, x in enumerate(inputs)]
    coded = {
        parameter.type_variable
        for parameter, x in bound
        if x is not None and x.value in codes and parameter.allows(GRADIENT_TYPE)
    }
    if not coded:
        return node
    floats = [
        cast(op, x, GRADIENT_TYPE) if x is not None and parameter.type_variable in coded else x
        for parameter, x in bound
    ]
    result, *_ = op[ops.name_of(node)](*floats, outputs=len(node.outputs), **attributes)
    float_node = result.value.producer()
    assert float_node is not None
    return float_node
