"""Which nodes of a graph must wait for which, so that its effects happen in program order."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from acdc.ir.effects.resources import ANYTHING, BERNOULLI, SHARED, Resource
from acdc.ir.effects.table import Effects, Kind


class Hazard(NamedTuple):
    earlier: ir.Node
    later: ir.Node
    kind: str
    resource: Resource

    @property
    def reason(self) -> str:
        if self.resource == ANYTHING:
            return "one of the two may touch any resource"
        if self.resource in (SHARED, BERNOULLI):
            return f"both are on {self.resource.label}"
        return f"{self.kind} of {self.resource.label}"


@dataclass
class _History:
    write: ir.Node | None = None
    reads: list[ir.Node] = field(default_factory=list)
    """The nodes that have read the resource since its last write."""

    def frontier(self) -> list[ir.Node]:
        """The nodes that the next write must wait for.

        The reads already wait for the last write.
        """
        return self.reads or ([] if self.write is None else [self.write])


def hazards(graph: ir.Graph, effects: Effects) -> Iterator[Hazard]:
    """Yields the pairs of nodes whose order implies all others: at most two for each effect."""
    histories: dict[Resource, _History] = {}
    barrier: ir.Node | None = None  # the last node that may touch any resource
    for node in graph:
        ordered = [effect for effect in effects.of(node) if effect.kind is not Kind.RUN]
        if any(effect.resource == ANYTHING for effect in ordered):
            for history in histories.values() or [_History(barrier)]:
                yield from (Hazard(n, node, "barrier", ANYTHING) for n in history.frontier())
            histories, barrier = {}, node
            continue
        for kind, resource in ordered:
            history = histories.setdefault(resource, _History())
            if kind is Kind.WRITE and history.reads:
                yield from (Hazard(n, node, "write after read", resource) for n in history.reads)
            elif history.write is not None:
                yield Hazard(history.write, node, f"{kind.name.lower()} after write", resource)
            elif barrier is not None:
                yield Hazard(barrier, node, "barrier", ANYTHING)
            if kind is Kind.WRITE:
                histories[resource] = _History(node)
            else:
                history.reads.append(node)
