"""Describes a model for the page, as one box for each node, input, output, variable and function.

Constants and weights get no box, since they would double the size of every picture.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import onnx_ir as ir

from acdc.cli.page.value_types import ValueTypes
from acdc.ir import control_flow, interface, marks, ops, origins, printer, schemas, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import printable
from acdc.ir.variables import Variables, is_write
from acdc.passes.config.waivers import RULES
from acdc.passes.context import Context
from acdc.passes.policy import findings

Facts = dict[str, Any]


class BoxIds(Protocol):
    def __call__(self, *keys: Hashable) -> int:
        """Return the id of the box that a node, or any one of these other keys, stands for."""


class _Scope(NamedTuple):
    """Where a box lies, if it is not in the main graph."""

    label: str
    holder: int | None = None
    """The id of the node or the function whose body this is."""


_BACKWARD = _Scope("backward model")


def boxes(model: ir.Model, context: Context, id_of: BoxIds) -> Iterator[Facts]:
    """Yield the boxes in topological order. Those of the backward model of `--split` come last."""
    forward = _Describer(model, context, id_of)
    yield from forward.boxes()
    if context.backward is not None:
        yield from _Describer(context.backward, context, id_of, forward).boxes()


def escaped(text: str | None) -> str:
    """Escape the characters that are invisible, or that reverse the direction of the text."""
    text = text or ""
    return text if text.isprintable() else printable(text).replace("\n", "\\n")


class _Describer:
    def __init__(
        self, model: ir.Model, context: Context, id_of: BoxIds, forward: "_Describer | None" = None
    ) -> None:
        """For a backward model, `forward` has described the model whose outputs feed it."""
        self._model, self._id_of = model, id_of
        self._scope = _BACKWARD if forward else None
        self._forward_interface: dict[str | None, int] = forward._interface if forward else {}
        self._interface: dict[str | None, int] = {}
        self._input_ids: dict[ir.Value, int] = {}
        self._effects, self._types = context.effects(model), ValueTypes(model)
        self._violations: dict[ir.Node | str, list[str]] = defaultdict(list)
        # An unordered hazard is drawn as an edge instead.
        for found in findings(model, context, (r for r in RULES if r != "unordered-hazard")):
            if not found.waivers:
                self._violations[found.node or found.where].append(escaped(found.reason))
        reasons = context.obstacles.get("denied-op", ())
        self._obstacles = {
            node: reason.removeprefix(f"{origins.blame(node)}: ")
            for node, reason in zip(context.stuck, reasons, strict=False)
        }
        self._handles, self._next_values = Variables(model), dict(interface.state_pairs(model))
        self._variables = {*self._handles.all, *self._next_values}
        self._needed = set(self._needed_nodes(model.graph))
        self._function_graphs = {*walk.every_graph(model)} - {*walk.graphs(model.graph)}

    def boxes(self) -> Iterator[Facts]:
        graph = self._model.graph
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values()]):
            if value in self._variables or not value.is_initializer():
                yield self._input_box(value, self._scope)
        yield from self._node_boxes(graph, self._scope)
        for value in graph.outputs:
            box = self._interface_box("output", value, self._scope)
            yield _with(box, inputs=[self._operand(value)])
        for key, function in self._model.functions.items():
            scope = _Scope("body", self._id_of(("function", key)))
            yield from self._body_boxes(function.graph, scope, None)
            box = {"id": scope.holder, "op": "function", "rounded": True}
            name = escaped(ops.display_name(key[:2]))
            yield _with(box, name=name, bodies=[self._body(function.graph, scope)])

    def _needed_nodes(self, graph: ir.Graph) -> Iterator[ir.Node]:
        for node in walk.needed_for(graph, graph.outputs, filter(self._effects.must_run, graph)):
            yield node
            for body in walk.bodies(node):
                yield from self._needed_nodes(body)

    def _interface_id(self, kind: str, value: ir.Value) -> int:
        """A seed or a gradient that moves to the backward model keeps its id. So does a variable
        that is renamed."""
        key = kind, value.name, value.name in self._forward_interface
        return self._id_of(value, key) if kind == "variable" else self._id_of(key)

    def _interface_box(self, kind: str, value: ir.Value, scope: _Scope | None) -> Facts:
        self._interface[value.name] = box_id = self._interface_id(kind, value)
        box = {"id": box_id, "op": kind, "rounded": True}
        return _with(box, name=escaped(value.name), inside=scope)

    def _input_box(self, value: ir.Value, scope: _Scope | None) -> Facts:
        box = self._interface_box("variable" if value in self._variables else "input", value, scope)
        self._input_ids[value] = box["id"]
        if value.name in self._forward_interface:
            box["inputs"] = [self._value(value) | {"from": self._forward_interface[value.name]}]
        if value in self._next_values:
            box["next"] = self._interface_id("output", self._next_values[value])
        denied = self._violations.get(walk.name(value))
        return _with(box, outputs=[self._value(value)], denied=denied)

    def _body_boxes(self, body: ir.Graph, scope: _Scope, holder: ir.Node | None) -> Iterator[Facts]:
        self._input_ids |= {value: self._id_of((scope, value.name)) for value in body.inputs}
        sources: dict[ir.Value, list[Facts]] = defaultdict(list)
        for value, role, source in _sources_of_inputs(holder, body) if holder else ():
            sources[value].append(self._operand(source) | {"port": role})
        for value in body.inputs:
            box = {"id": self._input_ids[value], "op": "body input", "rounded": True}
            box |= {"name": escaped(value.name), "inside": scope}
            yield _with(box, inputs=sources[value], outputs=[self._value(value)])
        for value in filter(self._variables.__contains__, body.initializers.values()):
            yield self._input_box(value, scope)
        yield from self._node_boxes(body, scope)

    def _body(self, body: ir.Graph, scope: _Scope) -> Facts:
        inputs, results = (list(map(self._operand, x)) for x in (body.inputs, body.outputs))
        return {"label": scope.label, "inputs": inputs, "results": results}

    def _node_boxes(self, graph: ir.Graph, scope: _Scope | None) -> Iterator[Facts]:
        # A function's effects depend on its callers. `normalize` inlines those that have any.
        is_function = graph in self._function_graphs
        waits = {} if is_function else printer.waits(graph, self._effects)
        for node in graph:
            bodies = []
            for label, body in printer.named_bodies(node):
                inner = _Scope(escaped(label), self._id_of(node))
                yield from self._body_boxes(body, inner, node)
                bodies.append(self._body(body, inner))
            box = _with(self._node_box(node), inside=scope, bodies=bodies)
            if not is_function:
                box = _with(
                    box,
                    effects=[escaped(str(effect)) for effect in self._effects.of(node)],
                    after=[
                        [self._id_of(earlier), escaped("; ".join(reasons))]
                        for earlier, reasons in waits[node].items()
                    ],
                    unused=node not in self._needed,
                )
            yield box

    def _node_box(self, node: ir.Node) -> Facts:
        box = {"id": self._id_of(node), "op": escaped(node.op_type)}
        if node.op_identifier() in self._model.functions:
            box["calls"] = self._id_of(("function", node.op_identifier()))
        if is_write(node) and (variable := self._handles.of(node.inputs[0])) is not None:
            box["writes"] = self._interface_id("variable", variable)
        schema = schemas.of(node, self._model.opset_imports)
        return _with(
            box,
            domain=escaped(node.domain),
            name=escaped(node.name or next((v.name for v in node.outputs if v.name), "")),
            attributes=list(map(escaped, printer.attribute_texts(node))),
            inputs=_ports(node.inputs, schema.input if schema else None, self._operand),
            outputs=_ports(node.outputs, schema.output if schema else None, self._value),
            denied=self._violations.get(node),
            obstacle=escaped(self._obstacles.get(node)),
            gradient=origins.is_gradient(node) and not marks.role(node),
            role=escaped(marks.role(node)),
        )

    def _value(self, value: ir.Value) -> Facts:
        if value.graph in self._function_graphs:  # each call may give it another type
            text, is_declared = printer.type_text(value.type, value.shape), value.type is not None
        else:
            text, is_declared = self._types.text(value)
        facts = {"name": escaped(value.name), "type": escaped(text)}
        return _with(facts, declared=is_declared, contents=escaped(self._contents(value)))

    def _contents(self, value: ir.Value) -> str | None:
        fixed = stored_tensor(value)
        tensor = value.const_value if fixed is None else fixed
        if tensor is None or (text := printer.contents_text(tensor)) is None:
            return None
        if value in self._variables:
            return f"{text} at first"
        return f"{text} unless it is fed" if fixed is None else text

    def _operand(self, value: ir.Value) -> Facts:
        """Describe a value together with the id of the box that it comes from, if it has one."""
        node = value.producer()
        source = self._input_ids.get(value) if node is None else self._id_of(node)
        return self._value(value) | ({} if source is None else {"from": source})


def _sources_of_inputs(holder: ir.Node, body: ir.Graph) -> Iterator[tuple[ir.Value, str, ir.Value]]:
    """Yield an input of the body, the words for how it is fed, and the value that feeds it."""
    carried: list[tuple[ir.Value | None, ir.Value, ir.Value]] = []
    scanned: list[tuple[ir.Value, ir.Value]] = []
    if ops.key_of(holder) == ("", "SequenceMap"):
        scanned += zip(walk.inputs(holder), body.inputs, strict=False)
    elif control_flow.is_loop(holder):
        if holder.op_type == "Loop":
            if (limit := walk.input_at(holder, 0)) is not None:
                yield body.inputs[0], "counts up to", limit
            carried.append((walk.input_at(holder, 1), body.inputs[1], body.outputs[0]))
        ports = control_flow.ports(holder)
        carried += ports.carried
        scanned += ports.scanned
    for initial, value, result in carried:
        if initial is not None:
            yield value, "in the first iteration", initial
        yield value, "in later iterations", result
    yield from ((item, "one item of", whole) for whole, item in scanned)


def _ports(
    values: Sequence[ir.Value | None],
    parameter: Callable[[int], schemas.Parameter | None] | None,
    describe: Callable[[ir.Value], Facts],
) -> list[Facts]:
    """Describe inputs or outputs under the schema's names. An omitted one keeps its place."""
    ports = []
    for index, value in enumerate(values):
        formal = parameter(index) if parameter else None
        facts = describe(value) if value is not None and value.name else {}
        ports.append(_with(facts, port=formal and formal.name))
    return ports


def _with(facts: Facts, **optional: object) -> Facts:
    """Add the entries that are not empty. Leaving the others out keeps the page small."""
    return facts | {key: fact for key, fact in optional.items() if fact}
