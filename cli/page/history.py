"""Watches a pipeline, and keeps the graph as each pass leaves it, in the form the page reads.

A box keeps its number from pass to pass. A stage lists the boxes of one graph as indices into
`boxes`, so a box that does not change is stored once. `origins` has, for each node that a pass
made, the numbers of the boxes that it came from, and how.
"""

import json
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import count
from typing import Any

import onnx_ir as ir

from acdc.cli.page.boxes import boxes, shown
from acdc.ir import ops, origins, walk
from acdc.ir.origins import Origin
from acdc.passes.context import Context

_RELATIONS = ("copy", "for", "gradient")
"""Several steps in a row count as the one that stands last here."""


class History:
    def __init__(self) -> None:
        self._counter = count()
        self._terminals: dict[Hashable, int] = {}
        self._nodes: dict[ir.Node, int] = {}
        """Those of the latest graph."""
        self._drawn: dict[Origin, int] = {}
        self._ops: dict[int, str] = {}
        self._origins: dict[int, list[tuple[str, int | str]]] = {}
        self._boxes: dict[str, int] = {}
        self._stages: list[list[int]] = []
        self._passes: list[dict[str, Any]] = []

    def __call__(self, name: str | None, model: ir.Model, context: Context) -> None:
        models = [model] if context.backward is None else [model, context.backward]
        added, removed = self._renumber([n for part in models for n in walk.nodes(part.graph)])
        stage = [
            self._boxes.setdefault(json.dumps(box), len(self._boxes))
            for box in boxes(model, context, self._number)
        ]
        if not self._stages or stage != self._stages[-1]:
            self._stages.append(stage)
        self._passes.append(
            {
                "name": name and shown(name),
                "stage": len(self._stages) - 1,
                "nodes": len(self._nodes),
                "added": self._tally(added) if name else [],
                "removed": self._tally(removed),
                "seconds": context.report.seconds.get(name or ""),
            }
        )

    def all_stages(self) -> dict[str, Any]:
        return {
            "boxes": [json.loads(box) for box in self._boxes],
            "stages": self._stages,
            "passes": self._passes,
            "origins": self._origins,
        }

    def last_stage(self) -> dict[str, Any]:
        stored = list(self._boxes)
        last = [json.loads(stored[index]) for index in self._stages[-1]]
        stages = [list(range(len(last)))]
        return {"boxes": last, "stages": stages, "passes": [], "origins": {}, "summary": []}

    def _number(self, item: Hashable) -> int:
        if isinstance(item, ir.Node):
            return self._nodes[item]
        if item not in self._terminals:
            self._terminals[item] = next(self._counter)
        return self._terminals[item]

    def _renumber(self, nodes: list[ir.Node]) -> tuple[list[int], list[int]]:
        """The boxes that are new, and those that are gone. A node lives on in its first copy."""
        before, self._nodes = self._nodes, {}
        present = set(nodes)
        gone = dict.fromkeys(number for node, number in before.items() if node not in present)
        added = []
        for node in nodes:
            if node in before:
                number = before[node]
            elif (original := self._original(node)) is not None and original in gone:
                number = original
                del gone[number]
            else:
                number = next(self._counter)
                added.append(node)
            self._nodes[node], self._ops[number] = number, ops.name_of(node)
            self._drawn.setdefault(origins.of(node), number)
        for node in added:
            if links := list(dict.fromkeys(self._links(origins.of(node), _RELATIONS[0]))):
                self._origins[self._nodes[node]] = links
        return [self._nodes[node] for node in added], list(gone)

    def _original(self, node: ir.Node) -> int | None:
        origin: Origin | None = origins.of(node)
        while origin is not None and origin not in self._drawn:
            origin = origin.copied
        return None if origin is None else self._drawn[origin]

    def _links(self, origin: Origin, so_far: str) -> Iterator[tuple[str, int | str]]:
        """They lead past the nodes that came and went within one pass."""
        steps = [("gradient" if origin.is_gradient else "for", one) for one in origin.sources]
        for step, earlier in (*steps, ("copy", origin.copied)):
            relation = max(so_far, step, key=_RELATIONS.index)
            if earlier in self._drawn:
                yield relation, self._drawn[earlier]
            elif earlier is not None and earlier.given is not None:  # in a function: not drawn
                yield relation, shown(" > ".join(earlier.given.path))
            elif earlier is not None:
                yield from self._links(earlier, relation)

    def _tally(self, numbers: Iterable[int]) -> list[tuple[str, int]]:
        return Counter(shown(self._ops[number]) for number in numbers).most_common()
