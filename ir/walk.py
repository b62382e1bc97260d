"""Questions about a graph's structure that see through subgraphs."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx
import onnx_ir as ir

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
_FLAT = frozenset(
    schema.name
    for schema in onnx.defs.get_all_schemas()
    if not any(a.type == onnx.defs.OpSchema.AttrType.GRAPH for a in schema.attributes.values())
    if not schema.domain
)
"""The standard ops that take no subgraph. Asking for those first halves the time of a walk."""


def bodies(node: ir.Node) -> list[ir.Graph]:
    """The subgraphs that a node holds."""
    found: list[ir.Graph] = []
    if node.op_type in _FLAT and not node.domain:
        return found
    for attribute in node.attributes.data.values():
        if (kind := attribute.type) is _GRAPH and not attribute.is_ref():
            found.append(attribute.value)
        elif kind is _GRAPHS and not attribute.is_ref():
            found.extend(attribute.value)
    return found


def graphs(graph: ir.Graph) -> list[ir.Graph]:
    """A graph and all that it holds, outer ones first."""
    return list(nodes_by_graph(graph))


def nodes_by_graph(graph: ir.Graph) -> dict[ir.Graph, list[ir.Node]]:
    """Each of those graphs, with its own nodes. A list is much faster to read than a graph."""
    found, pending = {}, [graph]
    for outer in pending:
        found[outer] = own = list(outer)
        pending += [b for n in own if n.op_type not in _FLAT or n.domain for b in bodies(n)]
    return found


def nodes(graph: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """The nodes of a graph and its subgraphs, in program order."""
    for node in graph:
        yield node
        if node.op_type not in _FLAT or node.domain:
            for body in bodies(node):
                yield from nodes(body)


def values(graph: ir.Graph, own: Iterable[ir.Node] = ()) -> list[ir.Value]:
    """The values that a graph itself defines. `own` are its nodes, if they are at hand."""
    made = [value for node in own or graph for value in node.outputs]
    return [*dict.fromkeys([*graph.inputs, *graph.initializers.values()]), *made]


def inputs(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, without the optional ones that it leaves out."""
    return [value for value in node.inputs if value is not None]


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    """All that a node takes from outside: its inputs, and what its subgraphs capture."""
    found = [value for value in node.inputs if value is not None]
    for body in bodies(node):
        used = (value for inner in body for value in operands(inner))
        found.extend(value for value in dict.fromkeys(used) if value.graph is not body)
    return found


def needed_for(
    graph: ir.Graph, values: Iterable[ir.Value], roots: Iterable[ir.Node] = ()
) -> list[ir.Node]:
    """The `roots`, and the nodes of a graph that they or the values need, in order."""
    needed, chosen = set(values), set(roots)
    for node in reversed(graph):
        if node in chosen or not needed.isdisjoint(node.outputs):
            chosen.add(node)
            needed.update(operands(node))
    return [node for node in graph if node in chosen]


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.data.get(name)
    return default if found is None else found.value


def name(value: ir.Value) -> str:
    return value.name or ""


def graph_of(node: ir.Node) -> ir.Graph:
    assert node.graph is not None, "the node was removed from its graph"
    return node.graph


def every_graph(model: ir.Model) -> list[ir.Graph]:
    roots = [model.graph, *(function.graph for function in model.functions.values())]
    return [graph for root in roots for graph in graphs(root)]
