"""Control edges: "run this node after that one", for two nodes of one graph.

An edge is stored in its nodes' metadata: the earlier node bears a label, and the later one lists
the labels that it waits for. So edges survive cloning, saving and inlining, and a node is replaced
by handing its metadata on. Only lowering knows how an edge is expressed in plain ONNX.
"""

from collections import defaultdict
from collections.abc import Iterable

import onnx_ir as ir

from acdc.ir.errors import Error
from acdc.ir.names import Namer
from acdc.ir.ops import describe

_LABEL, _AFTER = "acdc.label", "acdc.after"


class Edges:
    """The control edges of one graph. Make a new one after nodes were added or replaced."""

    def __init__(self, graph: ir.Graph) -> None:
        self._position = {node: index for index, node in enumerate(graph)}
        self._bearers: dict[str, list[ir.Node]] = defaultdict(list)
        self._before: dict[ir.Node, dict[ir.Node, None]] = {}
        for node in graph:
            for label in node.metadata_props.get(_AFTER, "").split():
                if label not in self._bearers:
                    raise Error(
                        f"{describe(node)} has a control edge from a node that is gone, "
                        "or that no longer stands before it."
                    )
                self._before.setdefault(node, {}).update(dict.fromkeys(self._bearers[label]))
            if _LABEL in node.metadata_props:
                self._bearers[node.metadata_props[_LABEL]].append(node)
        self._labels = Namer(self._bearers)

    def before(self, node: ir.Node) -> list[ir.Node]:
        """The nodes that `node` waits for, in program order."""
        return sorted(self._before.get(node, ()), key=self._position.__getitem__)

    def pairs(self) -> list[tuple[ir.Node, ir.Node]]:
        return [(earlier, later) for later in self._position for earlier in self.before(later)]

    def add(self, earlier: Iterable[ir.Node], later: ir.Node) -> None:
        """Make `later` wait, except where it does already or takes the earlier node's output."""
        producers = {value.producer() for value in later.inputs if value is not None}
        for node in earlier:
            if node is not later and node not in producers:
                self._before.setdefault(later, {})[node] = None
        self._store(later)

    def bypass(self, doomed: Iterable[ir.Node]) -> None:
        """Take nodes out of their edges, and keep the order that held through them."""
        gone = set(doomed)
        for later in [node for node in self._position if node in self._before]:
            waits = self._before[later]
            for earlier in gone.intersection(waits):
                del waits[earlier]
                waits.update(self._before.get(earlier, {}))
            self._store(later)

    def _store(self, node: ir.Node) -> None:
        labels = dict.fromkeys(self._label(earlier) for earlier in self.before(node))
        node.metadata_props.pop(_AFTER, None)
        if labels:
            node.metadata_props[_AFTER] = " ".join(labels)

    def _label(self, node: ir.Node) -> str:
        if _LABEL not in node.metadata_props:
            node.metadata_props[_LABEL] = self._labels.fresh("edge")
        return node.metadata_props[_LABEL]


def has_edges(node: ir.Node) -> bool:
    return _LABEL in node.metadata_props or _AFTER in node.metadata_props


def inherit(old: ir.Node, new: ir.Node) -> None:
    """Give `new` the edges of the node that it replaces, alone or with others."""
    for key in (_LABEL, _AFTER):
        if key in old.metadata_props:
            new.metadata_props[key] = old.metadata_props[key]


def erase(node: ir.Node) -> None:
    for key in (_LABEL, _AFTER):
        node.metadata_props.pop(key, None)
