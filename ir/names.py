"""Unique names. Passes name what they make freely; clashes are settled once, after each pass."""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from acdc.ir import walk

_SCOPE = "acdc.scope"


class _Proposal(str):
    """A provisional name. A mark in `meta` would take four more objects for each value."""

    __slots__ = ()


def propose(item: ir.Value | ir.Node, name: str) -> None:
    """Give a name that yields to every name that the model already has."""
    rename(item, _Proposal(name))


def insist(item: ir.Value | ir.Node, name: str | None) -> None:
    """Give a name that a proposed one cannot take away."""
    rename(item, None if name is None else str(name))


def rename(item: ir.Value | ir.Node, name: str | None) -> None:
    """Give another item's name, which stays provisional if it was."""
    if item.name == name and not (isinstance(item, ir.Value) and item.is_initializer()):
        item.name = None  # or onnx-ir would keep the equal text that it has
    item.name = name


def propose_within(node: ir.Node, scope: str) -> None:
    """Name a new node after its op, and after what it was built for."""
    propose(node, f"{scope}/{node.op_type}")
    node.meta.data[_SCOPE] = scope


def stem(node: ir.Node) -> str | None:
    """A node's name, less what `propose_within` added: replacing it must not lengthen names."""
    scope: str | None = node.meta.data.get(_SCOPE)
    return scope if scope and (node.name or "").startswith(f"{scope}/") else node.name


class Namer:
    """Hands out `name`, `name_2`, `name_3`, skipping those that are taken."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._taken = set(taken)
        self._tries: Counter[str] = Counter()

    def fresh(self, name: str) -> str:
        candidate = str(name)
        while candidate in self._taken:
            self._tries[name] += 1
            candidate = f"{name}_{self._tries[name] + 1}"
        self._taken.add(candidate)
        return candidate


def settle(model: ir.Model) -> None:
    """Rename what clashes. The model's inputs and outputs always keep their names."""
    graphs = walk.nodes_by_graph(model.graph)
    values = [value for graph, nodes in graphs.items() for value in walk.values(graph, nodes)]
    proposed = [v for v in values if type(v.name) is _Proposal and not v.is_initializer()]
    hints = [value.name for value in proposed]
    for value in proposed:
        value.name = None
    namer = Namer([value.name for value in values])
    for value, hint in zip(proposed, hints, strict=True):
        value.name = namer.fresh(hint or "value")
    given = {value.name for value in values}
    if len(given) < len(values) or not all(given):
        _settle_values(model.graph, set(), namer)
    for nodes in graphs.values():
        _settle_nodes(nodes)


def _settle_values(graph: ir.Graph, visible: set[str | None], namer: Namer) -> None:
    own: set[str | None] = set()
    for value in dict.fromkeys([*graph.inputs, *graph.outputs, *walk.values(graph)]):
        if not value.name and not walk.is_used(value):
            continue  # an optional output that is left out
        if not value.name or value.name in own or value.name in visible:
            value.name = namer.fresh(value.name or "value")
        own.add(value.name)
    # A subgraph sees what stands before its node, and may reuse the names that follow.
    visible.update(value.name for value in (*graph.inputs, *graph.initializers.values()))
    for node in graph:
        for body in walk.bodies(node):
            _settle_values(body, visible, namer)
        visible.update(value.name for value in node.outputs if value.name)
    visible -= own


def _settle_nodes(nodes: list[ir.Node]) -> None:
    named = [(name, node) for node in nodes if (name := node.name)]
    keepers = {name: node for name, node in reversed(named) if type(name) is not _Proposal}
    namer = Namer(keepers)
    for name, node in named if len(keepers) < len(named) else ():
        if keepers.get(name) is not node:
            node.name = namer.fresh(name)
