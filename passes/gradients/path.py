"""Which nodes lie between the sources and the targets of a gradient, at any depth."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Sequence

import onnx_ir as ir

from acdc.ir import control_flow, walk
from acdc.ir.effects.resources import ANYTHING, SHARED, Resource
from acdc.ir.effects.table import Effects, Kind
from acdc.ir.errors import Error
from acdc.ir.ops import describe, key_of
from acdc.ir.schemas import ACDC, CUSTOM_GRADIENT, ROW_LOSSES, OpKey
from acdc.ir.shapes import Shapes
from acdc.passes.gradients.codes import Codes
from acdc.passes.gradients.registry import PIECEWISE_CONSTANT

# The inputs on whose value the result does not depend, or is not meant to.
IGNORED_INPUTS: dict[OpKey, Container[int]] = {
    ("", "CastLike"): {1},
    ("", "EyeLike"): {0},
    ("", "RandomNormalLike"): {0},
    ("", "RandomUniformLike"): {0},
    (ACDC, "StopGradient"): {0},
    ROW_LOSSES: {1},
}


_FLOATS = {None, *(dtype for dtype in ir.DataType if dtype.is_floating_point())}
"""With None for a type that is not known."""


class Flow:
    """How gradients can flow through a model: along floats and codes, and not behind a stop."""

    def __init__(self, shapes: Shapes, stops: Collection[ir.Value]) -> None:
        self.shapes = shapes
        self.codes = Codes(shapes)
        self.stops = set(stops)
        self.causes: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        """For each value, those from which it is directly computed."""
        for node in walk.nodes(shapes.model.graph):
            for value, causes in self._links(node):
                if value not in self.stops and self.carries_gradient(value):
                    self.causes[value] += filter(self.carries_gradient, causes)

    def carries_gradient(self, value: ir.Value) -> bool:
        type = self.shapes[value].type
        return type is None or type.dtype in _FLOATS or value in self.codes

    def inputs(self, node: ir.Node) -> list[ir.Value]:
        taken: Sequence[ir.Value | None]
        if (key := key_of(node)) == CUSTOM_GRADIENT:
            taken = node.inputs[: -len(node.outputs)]
        elif ignored := IGNORED_INPUTS.get(key):
            taken = [value for index, value in enumerate(node.inputs) if index not in ignored]
        else:
            taken = walk.operands(node)
        return [v for v in taken if v is not None and self.carries_gradient(v)]

    def _links(self, node: ir.Node) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
        if control_flow.is_if(node):
            for branch in walk.bodies(node):
                yield from (
                    (v, [end]) for v, end in zip(node.outputs, branch.outputs, strict=False)
                )
        elif control_flow.is_loop(node):
            loop = control_flow.ports(node)
            turns = [[port.initial, port.leaving] for port in loop.carried]
            yield from zip((port.entering for port in loop.carried), turns, strict=True)
            yield from ((item, [whole]) for whole, item in loop.scanned)
            yield from zip(node.outputs, [*turns, *([v] for v in loop.stacked)], strict=False)
        else:
            inputs = self.inputs(node)
            yield from ((value, inputs) for value in node.outputs)

    def upstream(
        self, targets: Iterable[ir.Value], blocked: Container[OpKey] = ()
    ) -> set[ir.Value]:
        """The values that the targets depend on, but not through the `blocked` ops."""
        pending = list(targets)
        found = set(pending)
        while pending:
            value = pending.pop()
            if (node := value.producer()) is None or key_of(node) not in blocked:
                pending += (cause for cause in self.causes[value] if cause not in found)
                found.update(self.causes[value])
        return found

    def downstream(self, sources: Iterable[ir.Value]) -> dict[ir.Value, ir.Value | None]:
        """The values that depend on the sources, each with the one through which it does."""
        results = defaultdict(list)
        for value, causes in self.causes.items():
            for cause in causes:
                results[cause].append(value)
        found: dict[ir.Value, ir.Value | None] = dict.fromkeys(sources)
        pending = list(found)
        for cause in pending:
            for value in results[cause]:
                if value not in found:
                    found[value] = cause
                    pending.append(value)
        return found


class Path:
    """`value in path` says that a value depends on a source, and that a target depends on it."""

    def __init__(
        self, flow: Flow, sources: Iterable[ir.Value], targets: Iterable[ir.Value]
    ) -> None:
        self.flow = flow
        self._active = flow.downstream(sources)
        self._needed = flow.upstream(targets, PIECEWISE_CONSTANT)
        active, causes = self._active.keys(), flow.causes
        self._carried = {value for value in self._needed if not active.isdisjoint(causes[value])}

    def __contains__(self, value: object) -> bool:
        return value in self._active and value in self._needed

    def crosses(self, node: ir.Node) -> bool:
        return not self._carried.isdisjoint(node.outputs) and key_of(node) not in PIECEWISE_CONSTANT

    def nodes(self, graph: ir.Graph) -> list[ir.Node]:
        return list(filter(self.crosses, graph))

    def captured(self, node: ir.Node, inner: Iterable[ir.Node]) -> list[ir.Value]:
        """The values from outside that the path takes into some nodes of a node's bodies."""
        outside = set(walk.operands(node))
        taken = (value for n in inner for value in self.flow.inputs(n))
        return [value for value in dict.fromkeys(taken) if value in outside and value in self]

    def route(self, node: ir.Node) -> str:
        """The values from a source to a node, for a message."""
        value = next((v for v in walk.operands(node) if v in self._active), None)
        steps = []
        while value is not None:
            steps.append(repr(value.name))
            value = self._active[value]
        steps.reverse()
        return " -> ".join(steps if len(steps) <= 5 else [*steps[:2], "...", *steps[-2:]])

    def refuse_hidden_links(self, effects: Effects) -> None:
        """Refuses a gradient that would have to pass through a custom op's resource."""
        writers: dict[Resource, ir.Node] = {}

        def touched(node: ir.Node) -> list[tuple[Kind, Resource]]:
            if effects.is_undeclared(node) or node.domain == ACDC or walk.bodies(node):
                return []
            return [e for e in effects.of(node) if e.kind is not Kind.RUN and e.resource != SHARED]

        def note_writes(node: ir.Node) -> None:
            written = [resource for kind, resource in touched(node) if kind is Kind.WRITE]
            if written and any(value in self._active for value in self.flow.inputs(node)):
                writers.update(dict.fromkeys(written, node))

        for node in filter(effects.of, walk.nodes(self.flow.shapes.model.graph)):
            is_needed = any(v in self._needed and v not in self.flow.stops for v in node.outputs)
            for _, resource in touched(node) if is_needed else ():
                aliases = list(writers) if resource == ANYTHING else [resource, ANYTHING]
                if writer := next((writers[r] for r in aliases if r in writers), None):
                    raise Error(
                        f"the gradient would have to pass through {resource.label}, from "
                        f"{describe(node)} back to {describe(writer)}, and acdc cannot follow it "
                        "there. Use --stop-gradient on what the first of these returns."
                    )
            # In a loop, every write comes before the next iteration's reads.
            for inner in walk.nodes([node]) if control_flow.is_loop(node) else [node]:
                note_writes(inner)
