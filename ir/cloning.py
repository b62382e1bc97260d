"""Copies of nodes, with their subgraphs, that work on other values."""

from collections.abc import Mapping

import onnx_ir as ir

from acdc.ir import edges, names, origins, walk

Substitution = dict[ir.Value, ir.Value | None]
"""Maps values to their replacements. None omits an optional input; an unlisted value stays."""


def clone(
    node: ir.Node, values: Substitution, scope: str, settings: Mapping[str, ir.Attr]
) -> ir.Node:
    """Copies a node, and maps its outputs in `values`. `settings` fills attribute references."""
    copy = _Cloner(values, scope, settings).node(node)
    edges.erase(copy)
    return copy


class _Cloner:
    def __init__(self, values: Substitution, scope: str, settings: Mapping[str, ir.Attr]) -> None:
        self._values, self._scope, self._settings = values, scope, settings

    def node(self, node: ir.Node) -> ir.Node:
        copy = ir.Node(
            node.domain,
            node.op_type,
            [None if value is None else self._values.get(value, value) for value in node.inputs],
            [found for a in node.attributes.values() if (found := self._attribute(a)) is not None],
            overload=node.overload,
            outputs=[self._value(value, node.op_type) for value in node.outputs],
            version=node.version,
            metadata_props=dict(node.metadata_props),
        )
        names.propose_within(copy, self._scope)
        origins.note_copy(copy, node)
        return copy

    def _attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        source = attribute
        if attribute.ref_attr_name is not None:
            if attribute.ref_attr_name not in self._settings:
                return None
            source = self._settings[attribute.ref_attr_name]
        is_graph = source.type == ir.AttributeType.GRAPH
        return ir.Attr(
            attribute.name, source.type, self._graph(source.value) if is_graph else source.value
        )

    def _graph(self, graph: ir.Graph) -> ir.Graph:
        inputs = [self._value(value, "input") for value in graph.inputs]
        stored = [self._value(value, "stored") for value in graph.initializers.values()]
        for copy, name in zip(stored, graph.initializers, strict=True):
            names.insist(copy, name)
        nodes = [self.node(node) for node in graph]
        outputs = [self._values[value] or value for value in graph.outputs]
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=stored, name=graph.name)

    def _value(self, value: ir.Value, hint: str) -> ir.Value:
        copy = ir.Value(name="", type=value.type, shape=value.shape, const_value=value.const_value)
        if value.name or walk.is_used(value):
            names.propose(copy, f"{self._scope}/{hint}")
        self._values[value] = copy
        return copy
