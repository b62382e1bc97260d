"""Gradients of If and Loop. A Scan is made a Loop first.

The forward node gains outputs for the values of its body that the backward body needs, so no
effect is repeated and no number is drawn again.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import control_flow, edits, limits, walk
from acdc.ir.build import idioms, regions
from acdc.ir.build.builder import Builder
from acdc.ir.build.containers import empty, pack, unpack
from acdc.ir.build.expr import Expr
from acdc.ir.effects.table import Effects
from acdc.ir.errors import Error
from acdc.ir.ops import key_of
from acdc.ir.shapes.bodies import steadiness
from acdc.ir.variables import before_identities
from acdc.passes.gradients import containers, residuals
from acdc.passes.gradients.path import Path

Seeds = Iterable[tuple[ir.Value, Expr]]


class Region(NamedTuple):
    """What a rule for control flow works with."""

    op: Builder
    path: Path
    effects: Effects
    pull_back: Callable[[Sequence[ir.Node], Seeds, Sequence[ir.Value]], list[Expr | None]]

    def gradients(
        self,
        nodes: Sequence[ir.Node],
        seeds: Iterable[tuple[ir.Value, Expr | None]],
        sources: Sequence[ir.Value],
    ) -> list[Expr]:
        op = self.op
        # The copy keeps what holds for a seed in this body from being believed outside it.
        own = [(value, op.Identity(g)) for value, g in seeds if g is not None]
        found = zip(self.pull_back(nodes, own, sources), sources, strict=True)
        return [containers.zeros(op, op(source)) if g is None else g for g, source in found]

    def builder(self) -> Builder:
        """Returns a second builder, for nodes that go elsewhere than those that `op` holds."""
        other = Builder(self.op.model, self.op.shapes)
        other.scope, other.differentiates = self.op.scope, self.op.differentiates
        return other


def branch(region: Region, node: ir.Node, incoming: Sequence[Expr | None]) -> Seeds:
    op, path = region.op, region.path
    captured = path.captured(node, (n for body in walk.bodies(node) for n in path.nodes(body)))
    ahead, behind = region.builder(), region.builder()
    forward = {name: walk.attribute(node, name) for name in ("then_branch", "else_branch")}

    def export(taken: ir.Graph, value: ir.Value) -> Expr:
        for body in forward.values():
            end = ahead(value) if body is taken else empty(ahead, op.shapes[value])
            ahead.append(body, end)
            control_flow.declare_output(body, end.value, op.shapes[value].type)
        result = behind.Identity(edits.output(node, len(taken.outputs) - 1))
        op.shapes.assume(result.value, op.shapes[value])  # this holds in the backward branch only
        return result

    backward = {}
    for name, body in forward.items():
        seeds = list(zip(body.outputs, incoming, strict=False))
        backward[name] = op.body(partial(region.gradients, path.nodes(body), seeds, captured))
        constants = residuals.constant_nodes(body)
        residuals.hand_over(behind, body, backward[name], constants, partial(export, body))
    return zip(captured, op.If(node.inputs[0], outputs=len(captured), **backward), strict=True)


def loop(region: Region, node: ir.Node, incoming: Sequence[Expr | None]) -> Seeds:
    """Runs the iterations backwards. The gradients of captured values are carried, and add up."""
    if control_flow.loop_depth(node) > limits.LOOP_DEPTH:
        raise Error(
            f"its loops nest more than {limits.LOOP_DEPTH} deep, acdc's limit for a gradient."
        )
    op, path, ports = region.op, region.path, control_flow.ports(node)
    count = len(ports.carried)
    incoming = [*incoming, *[None] * (count + len(ports.stacked) - len(incoming))]
    slots = [
        i
        for i, port in enumerate(ports.carried)
        if port.entering in path or incoming[i] is not None
    ]
    carried = [ports.carried[slot] for slot in slots]
    stacks = [
        (item, g) for item, g in zip(ports.stacked, incoming[count:], strict=True) if g is not None
    ]
    # A row that each iteration takes has its gradient stacked, not added to zeros of full size.
    lookups = [n for n in path.nodes(ports.body) if _takes_a_row(n, ports.body, op)]
    nodes = [n for n in path.nodes(ports.body) if n not in lookups]
    captured = path.captured(node, nodes)
    sources = [*(port.entering for port in carried), *captured, *(n.outputs[0] for n in lookups)]
    tape = _Tape(region, node)
    last = tape.trips - 1

    def step(index: Expr, *sums: Expr) -> list[Expr]:
        seeds = [
            *zip((port.leaving for port in carried), sums, strict=False),
            *((item, op.Gather(g, last - index)) for item, g in stacks),
            *zip(captured, sums[len(carried) :], strict=True),
        ]
        return region.gradients(nodes, seeds, sources)

    def final(slot: int) -> Expr:
        g = incoming[slot]
        return containers.zeros(op, op(edits.output(node, slot))) if g is None else g

    initial = [*map(final, slots), *(containers.zeros(op, op(value)) for value in captured)]
    ends = [*(port.leaving for port in carried), *captured]
    like = [containers.gradient_fact(op.shapes[value]) for value in ends]
    results = regions.repeat(op, tape.trips, step, initial, like)
    tape.hand_over(results[0], last)
    yield from zip([*(port.initial for port in carried), *captured], results, strict=False)
    for lookup, rows in zip(lookups, results[len(initial) :], strict=True):
        table = op(lookup.inputs[0])
        yield table.value, _rows_to_table(op, rows, table, walk.attribute(lookup, "axis", 0))


def _takes_a_row(node: ir.Node, body: ir.Graph, op: Builder) -> bool:
    if key_of(node) != ("", "Gather"):
        return False
    table, index = map(op, walk.inputs(node))
    is_counter = before_identities(index.value) is body.inputs[0] and index.fact.shape == ()
    return is_counter and table.value.graph is not body and table.fact.shape is not None


def _rows_to_table(op: Builder, backwards: Expr, table: Expr, axis: int) -> Expr:
    sizes, trips = idioms.extents(op, table), op.Gather(op.Shape(backwards), [0])
    length = sizes.pop(axis)
    rows = idioms.reshape(op, idioms.flip(op, backwards, 0), [trips, *sizes])  # if there are none
    padded = op.Pad(rows, [*[0] * table.rank, length - trips, *[0] * len(sizes)])
    return idioms.move_axis(op, padded, 0, axis)


class _Tape:
    """Has a forward Loop record values of its body, and a backward one play them back."""

    def __init__(self, region: Region, node: ir.Node) -> None:
        self._node, (self._body,) = node, walk.bodies(node)
        self._ahead, self._behind = region.builder(), region.builder()
        self._invariant = residuals.invariant_nodes(self._body, region.effects)
        self._is_steady = steadiness(node, region.op.shapes.__getitem__)
        op = region.op
        self.trips = op.Gather(op.Shape(self._stack(self._ahead(self._body.inputs[0]))), 0)

    def hand_over(self, result: Expr, last: Expr) -> None:
        producer = result.value.producer()
        assert producer is not None
        (backward,), op = walk.bodies(producer), self._behind
        iteration = op(last.value) - op(backward.inputs[0])

        def fetch(value: ir.Value) -> Expr:
            parts = pack(self._ahead, self._ahead(value))
            self._ahead.append(self._body, *parts)
            played = [self._play(part, iteration) for part in parts]
            return unpack(op, played, op.shapes[value].type)

        residuals.hand_over(op, self._body, backward, self._invariant, fetch)

    def _play(self, x: Expr, iteration: Expr) -> Expr:
        if x.fact.shape is not None and all(map(self._is_steady, x.shape)):
            return self._behind.Gather(self._stack(x), iteration)
        return self._behind.SequenceAt(self._collect(x), iteration)

    def _stack(self, x: Expr) -> ir.Value:
        control_flow.declare_output(self._body, x.value, x.fact.type)
        return edits.output(self._node, len(self._body.outputs) - 2)

    def _collect(self, x: Expr) -> ir.Value:
        """Collects each iteration's value in a sequence, since its shape may change."""
        op = self._ahead
        none = op.SequenceEmpty(dtype=empty(op, x.fact).dtype)
        op.insert_before(self._node, none)
        none.value.type = none.fact.type

        def through(body: ir.Graph, entering: Sequence[ir.Value]) -> list[ir.Value]:
            longer = op.SequenceInsert(entering[0], x)
            op.append(body, longer)
            return [longer.value]

        self._node, (collected,) = control_flow.carry(
            self._node, [none.value], [none.value], through
        )
        return collected


REGION_RULES = {("", "If"): branch, ("", "Loop"): loop}
