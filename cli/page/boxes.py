"""What the page says of a graph. A box is a node, an input, an output or a variable."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from acdc.ir import interface, marks, origins, printer, schemas, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import printable
from acdc.ir.shapes import Shapes
from acdc.ir.variables import Variables
from acdc.passes.config.waivers import RULES
from acdc.passes.context import Context
from acdc.passes.policy import findings

Facts = dict[str, Any]
Numbering = Callable[[Hashable], int]
"""Gives the number of a node's box, or of one that any other key stands for."""


class _Place(NamedTuple):
    """Of what is not in the main graph."""

    label: str
    holder: int | None = None


_BACKWARD = _Place("backward model")


def boxes(model: ir.Model, context: Context, number: Numbering) -> Iterator[Facts]:
    """Each comes after those that it depends on. What `--split` took out comes last."""
    forward = _Drawing(model, context, number)
    yield from forward.boxes()
    if context.backward is not None:
        yield from _Drawing(context.backward, context, number, forward).boxes()


def shown(text: str | None) -> str:
    """Characters that are invisible, or that turn the text around, appear as escapes."""
    text = text or ""
    return text if text.isprintable() else printable(text).replace("\n", "\\n")


class _Drawing:
    def __init__(
        self, model: ir.Model, context: Context, number: Numbering, ahead: "_Drawing | None" = None
    ) -> None:
        """A backward model has the forward one `ahead` of it."""
        self._model, self._number = model, number
        self._place = _BACKWARD if ahead else None
        self._handed: dict[str | None, int] = ahead._interface if ahead else {}
        self._interface: dict[str | None, int] = {}
        self._givers: dict[ir.Value, int] = {}
        self._effects, self._shapes = context.effects(model), Shapes(model)
        self._breaches: dict[ir.Node | str, list[str]] = defaultdict(list)
        # An open order is drawn as an edge.
        for found in findings(model, context, (r for r in RULES if r != "unordered-hazard")):
            if not found.waivers:
                self._breaches[found.node or found.where].append(shown(found.reason))
        self._variables = {*Variables(model).all, *(v for v, _ in interface.state_pairs(model))}

    def boxes(self) -> Iterator[Facts]:
        """Constants and weights get none: they would double the size of every picture."""
        graph = self._model.graph
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values()]):
            if value in self._variables or not value.is_initializer():
                box = self._terminal("variable" if value in self._variables else "input", value)
                if value.name in self._handed:
                    box["inputs"] = [self._value(value) | {"from": self._handed[value.name]}]
                self._givers[value] = box["id"]
                denied = self._breaches.get(walk.name(value))
                yield _stated(box, outputs=[self._value(value)], denied=denied)
        yield from self._nodes(graph, self._place)
        for value in graph.outputs:
            yield _stated(self._terminal("output", value), inputs=[self._operand(value)])

    def _terminal(self, kind: str, value: ir.Value) -> Facts:
        """A seed or a gradient that moves to the backward model stays the box that it was."""
        number = self._number((kind, value.name, value.name in self._handed))
        self._interface[value.name] = number
        return _stated(
            {"id": number, "op": kind, "terminal": True}, name=shown(value.name), inside=self._place
        )

    def _nodes(self, graph: ir.Graph, place: _Place | None) -> Iterator[Facts]:
        waits = printer.waits(graph, self._effects)
        for node in graph:
            bodies = []
            for key, body in printer.named_bodies(node):
                inner = _Place(shown(key), self._number(node))
                yield from (self._body_input(value, inner) for value in body.inputs)
                yield from self._nodes(body, inner)
                inputs, results = (list(map(self._operand, x)) for x in (body.inputs, body.outputs))
                bodies.append({"label": inner.label, "inputs": inputs, "results": results})
            schema = schemas.of(node, self._model.opset_imports)
            yield _stated(
                {"id": self._number(node), "op": shown(node.op_type)},
                domain=shown(node.domain),
                name=shown(node.name or next((v.name for v in node.outputs if v.name), "")),
                inside=place,
                attributes=list(map(shown, printer.attribute_texts(node))),
                inputs=_ports(node.inputs, schema.input if schema else None, self._operand),
                outputs=_ports(node.outputs, schema.output if schema else None, self._value),
                bodies=bodies,
                effects=[shown(str(effect)) for effect in self._effects.of(node)],
                after=[
                    [self._number(earlier), shown("; ".join(reasons))]
                    for earlier, reasons in waits[node].items()
                ],
                denied=self._breaches.get(node),
                gradient=origins.is_gradient(node) and not marks.role(node),
                role=shown(marks.role(node)),
            )

    def _body_input(self, value: ir.Value, place: _Place) -> Facts:
        self._givers[value] = number = self._number((place, value.name))
        box = {"id": number, "op": "body input", "terminal": True}
        return _stated(box, name=shown(value.name), inside=place, outputs=[self._value(value)])

    def _value(self, value: ir.Value) -> Facts:
        type_text = printer.type_text(self._shapes[value].type, self._shapes.description(value))
        facts = {"name": shown(value.name), "type": shown(type_text)}
        return _stated(facts, contents=shown(self._contents(value)))

    def _contents(self, value: ir.Value) -> str | None:
        fixed = stored_tensor(value)
        tensor = value.const_value if fixed is None else fixed
        if tensor is None or (text := printer.contents_text(tensor)) is None:
            return None
        if value in self._variables:
            return f"{text} at first"
        return f"{text} unless it is fed" if fixed is None else text

    def _operand(self, value: ir.Value) -> Facts:
        """With the box that it comes from, if any."""
        node = value.producer()
        source = self._givers.get(value) if node is None else self._number(node)
        return self._value(value) | ({} if source is None else {"from": source})


def _ports(
    values: Sequence[ir.Value | None],
    parameter: Callable[[int], schemas.Parameter | None] | None,
    describe: Callable[[ir.Value], Facts],
) -> list[Facts]:
    """One that is left out keeps its place, and has no name. `port` is the schema's word for it."""
    ports = []
    for index, value in enumerate(values):
        formal = parameter(index) if parameter else None
        facts = describe(value) if value is not None and value.name else {}
        ports.append(_stated(facts, port=formal and formal.name))
    return ports


def _stated(facts: Facts, **optional: object) -> Facts:
    return facts | {key: fact for key, fact in optional.items() if fact}
