"""Undoes lowering, so that passes apply on top of a rewritten model."""

import onnx_ir as ir

from acdc.ir import control_flow, edits, interface, marks, walk
from acdc.ir.edges import Edges
from acdc.ir.errors import Error
from acdc.ir.marks import Role
from acdc.ir.ops import describe
from acdc.ir.schemas import ACDC
from acdc.passes.lowering.own_ops import lift_own_op
from acdc.passes.state.promotion import lift_variable

_TOKEN_ROLES = (Role.TAP, Role.SCAFFOLD)


def lift(model: ir.Model) -> None:
    graph = model.graph
    graph.outputs[:] = [v for v in graph.outputs if marks.role(v.producer()) not in _TOKEN_ROLES]
    _lift_graph(graph)
    for variable, following in interface.state_pairs(model):
        lift_variable(graph, variable, following)
    if any(node.domain == ACDC for node in walk.nodes(graph)):
        model.opset_imports[ACDC] = 1


def _lift_graph(graph: ir.Graph) -> None:
    _gates_to_edges(graph)
    scaffolding = []
    for node in list(graph):
        role = marks.role(node)
        if role in (*_TOKEN_ROLES, Role.GATE):
            scaffolding.append(node)
        elif role in (Role.ASSERT, Role.STOP_GRADIENT):
            lift_own_op(node)
        elif role == Role.WRAPPER:
            _unwrap(node)
        else:
            if role == Role.CARRIER:
                marks.unmark(node)
                node = control_flow.drop_last_carried(node)
            for body in walk.bodies(node):
                _lift_graph(body)
    edits.remove(scaffolding)
    for node in scaffolding:
        if any(map(walk.is_used, node.outputs)):
            raise Error(
                f"{describe(node)} belongs to a control edge that another tool has changed. "
                "Rewrite the original model again."
            )


def _gates_to_edges(graph: ir.Graph) -> None:
    edges = Edges(graph)
    for node in graph:
        tokens = walk.inputs(node) if marks.role(node) == Role.WRAPPER else []
        for index, value in enumerate(node.inputs):
            gate = None if value is None else value.producer()
            if gate is not None and marks.role(gate) == Role.GATE:
                node.replace_input_with(index, gate.inputs[0])
                tokens.extend(walk.inputs(gate)[1:])
        if tokens:
            edges.add(_tapped(tokens), node)


def _tapped(tokens: list[ir.Value]) -> list[ir.Node]:
    """The nodes whose taps went into some tokens."""
    found, seen = [], set(tokens)
    for token in tokens:
        node = token.producer()
        if node is not None and marks.role(node) == Role.TAP:
            found.append(walk.inputs(node)[0].producer())
        elif node is not None and marks.role(node) == Role.SCAFFOLD:
            tokens.extend(value for value in walk.inputs(node) if value not in seen)
            seen.update(walk.inputs(node))
    return [node for node in found if node is not None]


def _unwrap(wrapper: ir.Node) -> None:
    held = wrapper.attributes["else_branch"].as_graph()
    inner = next(node for node in held if marks.role(node) is None)
    node = edits.copy_node(inner, inner.inputs, [ir.Value(name="") for _ in inner.outputs])
    results = [new for new, old in zip(node.outputs, inner.outputs, strict=True) if old.name]
    edits.swap(wrapper, node, zip(wrapper.outputs, results, strict=False))
