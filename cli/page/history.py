"""Watches a pipeline, and takes a snapshot of the graph after each pass.

A box keeps its id from pass to pass. A snapshot is a list of indices into `boxes`, so a box that
does not change is stored once. For each node that a pass made, `origins` has the ids of the boxes
that it came from, and how it relates to each.
"""

import json
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import count, pairwise
from typing import Any

import onnx_ir as ir

from acdc.cli.page.boxes import boxes, escaped
from acdc.ir import names, ops, origins, walk
from acdc.ir.origins import Origin
from acdc.passes.context import Context

_RELATIONS = ("copy", "for", "gradient")
"""A chain of several relations counts as the one that stands last in this list."""


class History:
    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self._new_ids = count()
        self._node_ids: dict[ir.Node, int] = {}
        """This holds only the nodes of the latest graph."""
        self._other_ids: dict[Hashable, int] = {}
        self._origin_ids: dict[Origin, int] = {}
        self._ids_in_functions: set[int] = set()
        self._ops: dict[int, str] = {}
        self._origins: dict[int, list[tuple[str, int]]] = {}
        self._boxes: dict[str, int] = {}
        self._snapshots: list[list[int]] = []
        self._passes: list[dict[str, Any]] = []
        self._left_in_float32: dict[int, str] = {}

    def __call__(self, name: str | None, model: ir.Model, context: Context) -> None:
        """A `name` of None means that a run of a pipeline begins."""
        self._latest = model, context
        main_nodes, function_nodes = _nodes_of(model, context)
        nodes = main_nodes + function_nodes
        if name is None and self._last_pass == "quantize":  # the next run works on a copy
            self._node_ids = dict(zip(nodes, self._node_ids.values(), strict=True))
            self._origin_ids |= {origins.of(node): id for node, id in self._node_ids.items()}
            return
        if name is None:  # any earlier run was a trial, as for `--precision int8`
            self._clear()
        added, removed = self._assign_ids(nodes, set(function_nodes))
        snapshot = [
            self._boxes.setdefault(json.dumps(box), len(self._boxes))
            for box in boxes(model, context, self._id_of)
        ]
        if name == "quantize" and (done := context.report.quantization) is not None:
            self._left_in_float32 = self._find_layers(done.wide, [*self._snapshots[-1], *snapshot])
        if not self._snapshots or snapshot != self._snapshots[-1]:
            self._snapshots.append(snapshot)
        self._passes.append(
            {
                "name": name and escaped(name),
                "snapshot": len(self._snapshots) - 1,
                "nodes": len(main_nodes),
                "functionNodes": len(function_nodes),
                "added": self._count_ops(added) if name else [],
                "removed": self._count_ops(removed),
                "seconds": context.report.seconds.get(name or ""),
            }
        )

    @property
    def is_empty(self) -> bool:
        return not self._passes

    @property
    def _last_pass(self) -> str | None:
        return self._passes[-1]["name"] if self._passes else None

    def unfinished_pass(self, pipeline: Sequence[str]) -> str | None:
        """Return the pass that follows the last recorded one, if there is any."""
        return dict(pairwise([None, *pipeline])).get(self._last_pass)

    def record_failure(self, name: str) -> None:
        """Take a snapshot of what the failed pass had done so far."""
        model, context = self._latest
        names.settle(model)
        self(name, model, context)
        self._passes[-1]["failed"] = True

    def all_snapshots(self) -> dict[str, Any]:
        return {
            "boxes": [json.loads(box) for box in self._boxes],
            "snapshots": self._snapshots,
            "passes": self._passes,
            "origins": self._origins,
            "leftInFloat32": self._left_in_float32,
        }

    def last_snapshot(self) -> dict[str, Any]:
        stored = list(self._boxes)
        last = [json.loads(stored[index]) for index in self._snapshots[-1]]
        return {"boxes": last, "snapshots": [list(range(len(last)))], "passes": [], "origins": {}}

    def _id_of(self, *keys: Hashable) -> int:
        if isinstance(keys[0], ir.Node):
            return self._node_ids[keys[0]]
        known = [self._other_ids[key] for key in keys if key in self._other_ids]
        box_id = known[0] if known else next(self._new_ids)
        self._other_ids.update(dict.fromkeys(keys, box_id))
        return box_id

    def _assign_ids(
        self, nodes: list[ir.Node], in_functions: set[ir.Node]
    ) -> tuple[list[int], list[int]]:
        """Return the ids that are new, and those that are gone.

        The first copy of a node that is gone takes over its id, unless inlining made the copy.
        """
        before, self._node_ids = self._node_ids, {}
        present = set(nodes)
        gone = dict.fromkeys(box_id for node, box_id in before.items() if node not in present)
        added = []
        for node in nodes:
            if node in before:
                box_id = before[node]
            elif (
                (original := self._original(node)) is not None
                and original in gone
                and (original in self._ids_in_functions) == (node in in_functions)
            ):
                box_id = original
                del gone[box_id]
            else:
                box_id = next(self._new_ids)
                added.append(node)
            self._node_ids[node], self._ops[box_id] = box_id, ops.name_of(node)
            self._origin_ids.setdefault(origins.of(node), box_id)
        self._ids_in_functions = {self._node_ids[node] for node in in_functions}
        for node in added:
            if links := list(dict.fromkeys(self._links(origins.of(node), _RELATIONS[0]))):
                self._origins[self._node_ids[node]] = links
        return [self._node_ids[node] for node in added], list(gone)

    def _original(self, node: ir.Node) -> int | None:
        origin: Origin | None = origins.of(node)
        while origin is not None and origin not in self._origin_ids:
            origin = origin.copied
        return None if origin is None else self._origin_ids[origin]

    def _links(self, origin: Origin, so_far: str) -> Iterator[tuple[str, int]]:
        """Yield the boxes that a node came from, past the nodes that one pass made and removed."""
        steps = [("gradient" if origin.is_gradient else "for", one) for one in origin.sources]
        for step, earlier in (*steps, ("copy", origin.copied)):
            relation = max(so_far, step, key=_RELATIONS.index)
            if earlier in self._origin_ids:
                yield relation, self._origin_ids[earlier]
            elif earlier is not None:
                yield from self._links(earlier, relation)

    def _find_layers(self, reasons: Mapping[str, str], indices: Iterable[int]) -> dict[int, str]:
        """Give each reason to a box. A report names a layer by its node, or else by its weight."""
        stored, found = list(self._boxes), {}
        reasons = {escaped(name): reason for name, reason in reasons.items()}
        for box in (json.loads(stored[index]) for index in indices):
            weights = (value.get("name") for value in box.get("inputs", ()) if "from" not in value)
            for name in () if box.get("rounded") else reasons.keys() & {box.get("name"), *weights}:
                found[box["id"]] = reasons[name]
        return found

    def _count_ops(self, ids: Iterable[int]) -> list[tuple[str, int]]:
        return Counter(escaped(self._ops[box_id]) for box_id in ids).most_common()


def _nodes_of(model: ir.Model, context: Context) -> tuple[list[ir.Node], list[ir.Node]]:
    """Return the nodes of the main graphs with their bodies, and those of the functions."""
    models = [model] if context.backward is None else [model, context.backward]
    functions = (function for part in models for function in part.functions.values())
    return (
        [node for part in models for node in walk.nodes(part.graph)],
        [node for function in functions for node in walk.nodes(function.graph)],
    )
