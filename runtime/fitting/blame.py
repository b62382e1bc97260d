"""Finds the fewest nodes that show a runtime's fault, by bisection."""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import origins
from acdc.ir.errors import RunError
from acdc.runtime.fitting.parts import Part, Whole
from acdc.runtime.fitting.runners import DIFFERS, HANGS, Fault
from acdc.runtime.fitting.trials import Trials

_HINTS = 2
"""How many of the nodes that a message names are tried before the bisection."""
_THINNED = 12
"""Up to this many nodes, each is left out in turn."""

Nodes = Sequence[ir.Node]


class Blame(NamedTuple):
    fault: Fault
    culprit: Part
    """The smallest part that shows the fault."""
    setting: Part
    """That part with the nodes that bring its inputs and outputs to usual types and ranks."""


class Blamer:
    def __init__(
        self, whole: Whole, fault: Fault, trials: Trials, suspects: Collection[str] = ()
    ) -> None:
        """Takes the labels of the user's nodes that are `suspects`, to try those first."""
        self.whole, self._fault, self._trials = whole, fault, trials
        self._suspects = [n for n in whole.nodes if origins.given_label(n) in suspects][-1:]
        self._seen: dict[tuple[frozenset[ir.Node], bool], Fault | None] = {}

    def blame(self) -> Blame | None:
        """Finds the smallest part that shows the fault, or None if no part does."""
        ends = [node for node in self.whole.nodes if self.whole.ends(node)]
        hinted = ([self._end_after(node)] for node in (*self._suspects, *self._named()[:_HINTS]))
        suspects = next((nodes for nodes in hinted if self.shows(nodes, True)), ends)
        found = _fewest(suspects, lambda nodes: bool(self.shows(nodes, True)))
        if (fault := self.shows(found, True)) is None:
            return None
        setting = self.whole.part(found, True)
        inner = _fewest(setting.nodes, lambda nodes: bool(self.shows(nodes, False)), self._named())
        if len(setting.nodes) > 1 and (own := self.shows(inner, False)):
            return Blame(own, self.whole.part(inner, False), setting)
        return Blame(fault, setting, setting)

    def shows(self, nodes: Nodes, is_closed: bool) -> Fault | None:
        """The fault that these nodes show alone, if it is of the same kind as the whole's."""
        key = frozenset(nodes), is_closed
        if key not in self._seen:
            try:
                part = self.whole.part(nodes, is_closed)
            except RunError:  # onnxruntime cannot run it alone either
                return None
            can_run = part.case.inputs and part.model.graph.outputs
            fault = self._trials.fault(part.model, [part.case]) if can_run else None
            is_alike = fault and _family(fault) == _family(self._fault)
            self._seen[key] = fault if is_alike else None
        return self._seen[key]

    def _named(self) -> list[ir.Node]:
        """The nodes that the runtime's message names, or else the first of each op that it does."""
        words = set(re.findall(r"[\w/.:-]*\w", self._fault.detail))
        words |= set(re.findall(r"[A-Za-z0-9]+", self._fault.detail))
        by_name = [
            node for node in self.whole.nodes if len(node.name or "") > 4 and node.name in words
        ]
        by_op = {node.op_type: node for node in reversed(self.whole.nodes) if node.op_type in words}
        return [] if self._fault.kind == DIFFERS else [*by_name, *by_op.values()]

    def _end_after(self, node: ir.Node) -> ir.Node:
        while not self.whole.ends(node):
            users = (user for user in node.successors() if user.graph is node.graph)
            if (user := next(users, None)) is None:
                break
            node = user
        return node


def _family(fault: Fault) -> str:
    return fault.kind if fault.kind in (DIFFERS, HANGS) else ""


def _fewest(nodes: Nodes, fails: Callable[[Nodes], bool], first: Nodes = ()) -> Nodes:
    """A small subset of `nodes` that still fails, given that they all do."""
    for node in [node for node in first if node in nodes][:_HINTS]:
        if len(nodes) > 1 and fails([node]):
            return [node]
    while len(nodes) > 1:
        middle = len(nodes) // 2
        if (half := next(filter(fails, (nodes[:middle], nodes[middle:])), None)) is None:
            return _across(nodes, middle, fails) if fails(nodes) else nodes
        nodes = half
    return nodes


def _across(nodes: Nodes, middle: int, fails: Callable[[Nodes], bool]) -> Nodes:
    """A small subset that fails, where the cause has nodes on both sides of the middle."""
    end = bisect_left(range(len(nodes)), True, middle + 1, key=lambda n: fails(nodes[:n]))
    start = bisect_left(range(middle), True, 1, key=lambda n: not fails(nodes[n:end])) - 1
    kept = list(nodes[start:end])
    if len(kept) > 2 and fails([kept[0], kept[-1]]):
        return [kept[0], kept[-1]]
    for node in kept[1:-1] if len(kept) <= _THINNED else ():
        if fails(fewer := [other for other in kept if other is not node]):
            kept = fewer
    return kept
