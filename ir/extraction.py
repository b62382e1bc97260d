"""Copies a part of the main graph into a model of its own, in which values keep their names."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from acdc.ir import cloning, names, ops, walk


def taken_by(nodes: Sequence[ir.Node], first: Iterable[ir.Value] = ()) -> list[ir.Value]:
    """The values that `nodes` use and do not make, starting with any such values in `first`."""
    own = set(nodes)
    used = (value for node in nodes for value in walk.operands(node))
    return [value for value in dict.fromkeys([*first, *used]) if value.producer() not in own]


def is_constant(node: ir.Node | None) -> bool:
    return node is not None and ops.key_of(node) == ("", "Constant")


def extract(
    model: ir.Model,
    name: str,
    nodes: Sequence[ir.Node],
    taken: Sequence[ir.Value],
    outputs: Iterable[ir.Value],
) -> ir.Model:
    """Copies `nodes` into a model. Of `taken`, constants come along and the rest become inputs."""
    graph = ir.Graph([], [], nodes=[], name=name, opset_imports=dict(model.opset_imports))
    copies: cloning.Substitution = {}
    constants = []
    for value in taken:
        if (producer := value.producer()) is not None and is_constant(producer):
            constants.append(producer)
            continue
        copies[value] = copy = ir.Value(
            name=value.name, type=value.type, shape=value.shape, const_value=value.const_value
        )
        if value.is_initializer():
            graph.register_initializer(copy)
        if value.is_graph_input() or not value.is_initializer():
            graph.inputs.append(copy)
    for node in (*constants, *nodes):
        graph.append(copy_node := cloning.clone(node, copies, name, {}))
        copy_node.name = node.name
        for original, made in zip(node.outputs, copy_node.outputs, strict=True):
            names.insist(made, original.name)
    for value in outputs:
        result = copies[value]
        assert result is not None
        graph.outputs.append(result)
    part = ir.Model(graph, ir_version=model.ir_version)
    names.settle(part)
    return part
