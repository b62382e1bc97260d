"""The model that is judged, in the forms that rules need. The model itself is never edited."""

from collections.abc import Callable, Iterator
from functools import cached_property

import onnx_ir as ir

from acdc.ir import functions, ops, walk
from acdc.ir.effects.table import Effects
from acdc.ir.shapes import Shapes
from acdc.passes.context import Context
from acdc.passes.state.inlining import inline_effects

NodePath = tuple[str, ...]
"""From the main graph or a function, through each holder and its attribute, to a node."""

# An inlined node also gets the metadata of its call, so calls are numbered under another key.
_NUMBER, _CALL_NUMBER = "acdc.origin", "acdc.origin_call"


def label(node: ir.Node) -> str:
    """A node without a name goes by its first output, else by its first input."""
    values = (*node.outputs, *walk.inputs(node))
    return node.name or f"{node.op_type}({next((v.name for v in values if v.name), '')})"


def node_paths(model: ir.Model) -> dict[ir.Node, NodePath]:
    """For every node, in program order, and then for those of the functions."""

    def within(graph: ir.Graph, outer: NodePath) -> Iterator[tuple[ir.Node, NodePath]]:
        for node in graph:
            yield node, (path := (*outer, label(node)))
            for body in walk.bodies(node):
                slot = next((n for n, a in node.attributes.items() if a.value is body), body.name)
                yield from within(body, (*path, slot or "body"))

    paths = dict(within(model.graph, ()))
    for (domain, name, _), function in model.functions.items():
        paths.update(within(function.graph, (ops.spell((domain, name)),)))
    return paths


class Subject:
    def __init__(self, model: ir.Model, context: Context) -> None:
        self.model, self.context, self.options = model, context, context.options

    @cached_property
    def paths(self) -> dict[ir.Node, NodePath]:
        return node_paths(self.model)

    @cached_property
    def flat(self) -> ir.Model:
        """With every call inlined, so that a function is judged by what each caller gives it."""
        return self._copy(functions.inline)

    @cached_property
    def shapes(self) -> Shapes:
        """Of `flat`."""
        return Shapes(self.flat)

    @cached_property
    def program(self) -> ir.Model:
        """With the calls inlined that hide effects."""
        return self._copy(lambda model: inline_effects(model, self.context))

    @cached_property
    def effects(self) -> Effects:
        """Of `program`."""
        return self.context.effects(self.program)

    def original(self, node: ir.Node) -> ir.Node:
        """The node of the file that a node of any of these forms stands for."""
        number = node.metadata_props.get(_NUMBER) or node.metadata_props.get(_CALL_NUMBER)
        return node if node in self.paths or number is None else self._nodes[int(number)]

    @cached_property
    def _nodes(self) -> list[ir.Node]:
        return list(self.paths)

    def _copy(self, edit: Callable[[ir.Model], None]) -> ir.Model:
        if not self.model.functions:
            return self.model
        copy = self.model.clone()
        for number, node in enumerate(node_paths(copy)):
            is_call = node.op_identifier() in copy.functions
            node.metadata_props[_CALL_NUMBER if is_call else _NUMBER] = str(number)
        edit(copy)
        return copy
