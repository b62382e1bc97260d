"""Watches a pipeline, and keeps the graph as each pass leaves it, in the form the page reads.

A box is a node, an input, an output or a variable. It keeps its number from pass to pass. A stage
lists the boxes of one graph as indices into `boxes`, so a box that does not change is stored once.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import count
from typing import Any

import onnx_ir as ir

from acdc.ir import interface, marks, ops, printer, walk
from acdc.ir.errors import printable
from acdc.ir.shapes import Shapes
from acdc.ir.variables import Variables
from acdc.passes.config.waivers import RULES
from acdc.passes.context import Context
from acdc.passes.policy import findings

Box = dict[str, Any]


class History:
    def __init__(self) -> None:
        self._counter = count()
        self._numbers: dict[Hashable, int] = {}
        self._nodes: dict[ir.Node, tuple[str, ...]] = {}
        """Those of the latest graph, each with its op and the names of its outputs."""
        self._original_outputs: set[str | None] = set()
        self._gradient_values: set[str | None] = set()
        self._boxes: dict[str, int] = {}
        self._stages: list[list[int]] = []
        self._passes: list[dict[str, Any]] = []

    def __call__(self, name: str | None, model: ir.Model, context: Context) -> None:
        added, removed = self._renumber(model)
        if name is None:
            self._original_outputs = {value.name for value in model.graph.outputs}
        backward = self._backward_nodes(model, added, made_by_gradients=name == "gradients")
        stage = [
            self._boxes.setdefault(json.dumps(box), len(self._boxes))
            for box in _Drawing(model, context, self._number, backward).boxes()
        ]
        if not self._stages or stage != self._stages[-1]:
            self._stages.append(stage)
        self._passes.append(
            {
                "name": name and _shown(name),
                "stage": len(self._stages) - 1,
                "nodes": len(self._nodes),
                "added": _tally(map(ops.name_of, added)) if name else [],
                "removed": _tally(removed),
                "seconds": context.report.seconds.get(name or ""),
            }
        )

    def all_stages(self) -> dict[str, Any]:
        boxes = [json.loads(box) for box in self._boxes]
        return {"boxes": boxes, "stages": self._stages, "passes": self._passes}

    def last_stage(self) -> dict[str, Any]:
        stored = list(self._boxes)
        boxes = [json.loads(stored[index]) for index in self._stages[-1]]
        return {"boxes": boxes, "stages": [list(range(len(boxes)))], "passes": [], "summary": []}

    def _number(self, item: Hashable) -> int:
        if item not in self._numbers:
            self._numbers[item] = next(self._counter)
        return self._numbers[item]

    def _renumber(self, model: ir.Model) -> tuple[list[ir.Node], list[str]]:
        """The new nodes, and the ops of those that are gone. A copy of a node is that node."""
        before = self._nodes
        self._nodes = {
            node: (ops.name_of(node), *map(walk.name, node.outputs))
            for node in walk.nodes(model.graph)
        }
        gone: dict[tuple[str, ...], list[ir.Node]] = {}
        for node in reversed(before):
            if node not in self._nodes:
                gone.setdefault(before[node], []).append(node)
        added = []
        for node, signature in self._nodes.items():
            if node not in before and gone.get(signature):
                self._numbers[node] = self._number(gone[signature].pop())
            elif node not in before:
                added.append(node)
        return added, [signature[0] for signature, nodes in gone.items() for _ in nodes]

    def _backward_nodes(
        self, model: ir.Model, added: list[ir.Node], made_by_gradients: bool
    ) -> set[ir.Node]:
        """What differentiation added, and what later passes put in its place.

        It may also spell out an op of the forward pass, which the original outputs then need.
        """
        forward = _needed([v for v in model.graph.outputs if v.name in self._original_outputs])
        new, found = set(added), set[ir.Node]()
        for node in reversed(self._nodes):
            if node in forward or marks.role(node):
                continue
            users = (use.node for value in node.outputs for use in value.uses())
            if any(value.name in self._gradient_values for value in node.outputs) or (
                node in new and (made_by_gradients or not found.isdisjoint(users))
            ):
                found.add(node)
        self._gradient_values = {v.name for node in found for v in node.outputs if v.name}
        return found


def _needed(values: list[ir.Value]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    while values:
        if (node := values.pop().producer()) is not None and node not in found:
            found.add(node)
            values += walk.inputs(node)
            values += (value for body in walk.bodies(node) for value in body.outputs)
    return found


class _Drawing:
    """The boxes of a model as it is now, each after those that it depends on."""

    def __init__(
        self,
        model: ir.Model,
        context: Context,
        number: Callable[[Hashable], int],
        backward: set[ir.Node],
    ) -> None:
        self._graph, self._number, self._backward = model.graph, number, backward
        self._effects, self._shapes = context.effects(model), Shapes(model)
        self._breaches: dict[ir.Node | str, list[str]] = defaultdict(list)
        # An open order is drawn as an edge.
        for found in findings(model, context, (r for r in RULES if r != "unordered-hazard")):
            if not found.waivers:
                self._breaches[found.node or found.where].append(_shown(found.reason))
        self._variables = {*Variables(model).all, *(v for v, _ in interface.state_pairs(model))}

    def boxes(self) -> Iterator[Box]:
        graph = self._graph
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values()]):
            if kind := self._kind(value):
                denied = self._breaches.get(walk.name(value))
                yield self._terminal(kind, value) | {
                    "outputs": [self._value(value)],
                    "denied": denied,
                }
        yield from self._nodes(graph, "")
        for value in graph.outputs:
            yield self._terminal("output", value) | {"inputs": [self._operand(value)]}

    def _kind(self, value: ir.Value) -> str | None:
        """Constants and weights get no box: they would double the size of every picture."""
        if value in self._variables:
            return "variable"
        is_fed = value.graph is self._graph and not value.is_initializer()
        return "input" if is_fed else None

    def _terminal(self, kind: str, value: ir.Value) -> Box:
        number = self._number((kind, value.name))
        return {"id": number, "op": kind, "name": _shown(value.name), "terminal": True}

    def _nodes(self, graph: ir.Graph, scope: str) -> Iterator[Box]:
        waits = printer.waits(graph, self._effects)
        for node in graph:
            name = _shown(node.name or next((v.name for v in node.outputs if v.name), ""))
            settings, results = [], list[list[Any]]()
            for key, attribute in node.attributes.items():
                if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
                    body = attribute.as_graph()
                    yield from self._nodes(
                        body, f"{scope}{name or _shown(node.op_type)} / {key} / "
                    )
                    results += map(self._operand, body.outputs)
                else:
                    settings.append(_shown(f"{key} = {printer.attribute_text(attribute)}"))
            box = {
                "op": _shown(ops.name_of(node)),
                "name": name,
                "scope": _shown(scope.removesuffix(" / ")),
                "attributes": settings,
                "inputs": [self._operand(value) for value in walk.inputs(node)],
                "results": results,
                "outputs": [self._value(value) for value in node.outputs if value.name],
                "effects": [_shown(str(effect)) for effect in self._effects.of(node)],
                "after": [
                    [self._number(earlier), _shown("; ".join(reasons))]
                    for earlier, reasons in waits[node].items()
                ],
                "denied": self._breaches.get(node),
                "gradient": node in self._backward,
                "role": _shown(marks.role(node)),
            }
            yield {"id": self._number(node)} | {key: fact for key, fact in box.items() if fact}

    def _value(self, value: ir.Value) -> list[Any]:
        type_text = printer.type_text(self._shapes[value].type, self._shapes.description(value))
        return [_shown(value.name), _shown(type_text)]

    def _operand(self, value: ir.Value) -> list[Any]:
        """Its name, its type, and the box that it comes from, if any."""
        kind = self._kind(value) if value.producer() is None else None
        source = value.producer() or (kind and (kind, value.name))
        return [*self._value(value), *([self._number(source)] if source else [])]


def _shown(text: str | None) -> str:
    """Characters that are invisible, or that turn the text around, appear as escapes."""
    text = text or ""
    return text if text.isprintable() else printable(text).replace("\n", "\\n")


def _tally(op_names: Iterable[str]) -> list[tuple[str, int]]:
    return Counter(map(_shown, op_names)).most_common()
