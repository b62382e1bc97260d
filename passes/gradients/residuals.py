"""Hands a backward graph the values that it needs from a forward one which it cannot see into."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.cloning import Substitution
from acdc.ir.effects.table import Effects
from acdc.ir.ops import key_of

_MEASUREMENTS = {("", name) for name in ("OptionalHasElement", "SequenceLength", "Shape", "Size")}


def invariant_nodes(body: ir.Graph, effects: Effects) -> list[ir.Node]:
    """The pure nodes of a loop's body that give the same in every iteration."""
    found: dict[ir.Node, None] = {}
    for node in body:
        inner = (value for value in walk.inputs(node) if value.graph is body)
        if not walk.bodies(node) and not effects.of(node):  # noqa: SIM102
            if all(value.producer() in found for value in inner):
                found[node] = None
    return list(found)


def constant_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if key_of(node) == ("", "Constant")]


def hand_over(
    op: Builder,
    forward: ir.Graph,
    backward: ir.Graph,
    repeated: Iterable[ir.Node],
    fetch: Callable[[ir.Value], Expr],
) -> None:
    """Makes `backward` use no value of `forward`.

    The `repeated` nodes are built again with `op`, and `fetch` is asked for every other value.
    Of a tensor that is only measured, the measure is handed over.
    """
    values: Substitution = {}
    op.replay(repeated, values)
    _measure_ahead(forward, backward, values)
    results = []
    for node in list(walk.nodes(backward)):
        for index, value in enumerate(node.inputs):
            if value is not None and value.graph is forward:
                if value not in values:
                    values[value] = fetch(value).value
                node.replace_input_with(index, values[value])
                results.append(op(values[value]))
    op.prepend(backward, *results)


def measurements(forward: ir.Graph, backward: Iterable[ir.Node]) -> list[ir.Node]:
    """The nodes that measure a value of `forward` which the others have no use for."""
    nodes = dict.fromkeys(backward)
    needed = {value for node in nodes if not _is_measurement(node) for value in walk.operands(node)}
    return [
        node
        for node in filter(_is_measurement, nodes)
        for value in walk.inputs(node)
        if value.graph is forward and value not in needed and value.producer() not in nodes
    ]


def _measure_ahead(forward: ir.Graph, backward: ir.Graph, repeated: Substitution) -> None:
    moved: dict[object, ir.Value] = {}
    for node in measurements(forward, backward):
        (value,), (measure,) = walk.inputs(node), node.outputs
        if value not in repeated:
            backward.remove(node)
            key = node.op_type, value, walk.attribute(node, "start"), walk.attribute(node, "end")
            if moved.setdefault(key, measure) is measure:
                forward.append(node)
            else:
                measure.replace_all_uses_with(moved[key])
                node.replace_input_with(0, None)


def _is_measurement(node: ir.Node) -> bool:
    is_inner = not any(value.is_graph_output() for value in node.outputs)
    return key_of(node) in _MEASUREMENTS and is_inner and len(walk.inputs(node)) == 1
