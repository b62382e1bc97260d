"""Lowers control edges and acdc's own ops to plain ONNX, and proves the order that results."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from acdc.ir import control_flow, edges, edits, interface, marks, names, ops, opsets, walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import INT64
from acdc.ir.edges import Edges
from acdc.ir.effects import hard_dependencies
from acdc.ir.effects.order_proof import must_stay_whole, order_faults
from acdc.ir.effects.table import ASSERT, Effects
from acdc.ir.errors import Error
from acdc.ir.marks import Role
from acdc.ir.schemas import ACDC
from acdc.passes.context import Context
from acdc.passes.lowering import tokens
from acdc.passes.lowering.own_ops import lower_own_op
from acdc.passes.lowering.random_streams import separate_random_streams
from acdc.passes.lowering.size_names import tell_sizes_apart

_NODE_METADATA_SINCE = 10  # the IR version in which nodes can bear marks


def lower(model: ir.Model, context: Context) -> None:
    if context.has_changed(model):
        for part in filter(None, (model, context.backward)):
            tell_sizes_apart(part)
    effects = context.effects(model)
    if not any(
        effects.of(n) or edges.has_edges(n) or n.domain == ACDC for n in walk.nodes(model.graph)
    ):
        model.opset_imports.pop(ACDC, None)
        _record(model, context)
        return
    if _needs_tokens(model, effects):
        opsets.require(model, tokens.OPSET)
        names.settle(model)
    op = Builder(model)
    for node in [node for node in walk.nodes(model.graph) if node.domain == ACDC]:
        lower_own_op(op, node)
    model.opset_imports.pop(ACDC, None)
    lowering = _Lowering(op, context.effects(model))
    if (done := lowering.graph(model.graph)) is not None:
        boundary = interface.Interface(model)
        boundary.add_output(done.value, interface.DONE, ir.TensorType(INT64), ir.Shape([0]))
    separate_random_streams(op)
    context.report.control_edges = lowering.edge_count
    _record(model, context)
    _prove_order(model, context)


def _needs_tokens(model: ir.Model, effects: Effects) -> bool:
    return any(
        any(edges.has_edges(node) or must_stay_whole(node, effects) for node in graph)
        or hard_dependencies.unanchored(graph, effects, Edges(graph))
        for graph in walk.graphs(model.graph)
    )


class _Lowering:
    def __init__(self, op: Builder, effects: Effects) -> None:
        self._op = op
        self._effects = effects
        holds_if = any(must_stay_whole(node, effects) for node in walk.nodes(op.model.graph))
        self._run_time = hard_dependencies.run_time_values(op.model) if holds_if else set()
        self.edge_count = 0

    def graph(self, graph: ir.Graph) -> Expr | None:
        """Lower a graph's edges. Returns a token for all that must run and that no output needs."""
        for node in list(graph):
            self._bodies(node)
        order = Edges(graph)
        has_effects = any(map(self._effects.of, graph))
        anchored = hard_dependencies.unanchored(graph, self._effects, order) if has_effects else []
        awaited = {*anchored, *(earlier for earlier, _ in order.pairs())}
        taps: dict[ir.Node, Expr] = {}
        for node in list(graph):
            waits = [taps[earlier] for earlier in order.before(node)]
            self.edge_count += len(waits)
            edges.erase(node)
            if (token := self._node(node, waits, node in awaited)) is not None:
                taps[node] = token
        if not anchored:
            return None
        self._op.scope = "acdc"
        done = tokens.join([taps[node] for node in anchored])
        tokens.scaffold(self._op.append(graph, done))
        return done

    def _bodies(self, node: ir.Node) -> None:
        """Lowers a node's bodies, and makes it yield a token for all that must run in them."""
        done = {body: self.graph(body) for body in walk.bodies(node)}
        op = self._op
        if all(token is None for token in done.values()):
            is_ordered = done and (edges.has_edges(node) or not self._effects.only_draws(node))
            if not is_ordered or tokens.handiest(op, node.outputs) is not None:
                return
        op.scope = tokens.scope_for(node)
        start = op(np.zeros(0, np.int64))
        tokens.scaffold(op.insert_before(node, start))
        start.value.type, start.value.shape = ir.TensorType(INT64), ir.Shape([0])

        def through(body: ir.Graph, entering: Sequence[ir.Value]) -> list[ir.Value]:
            token = done[body]
            leaving = op.Identity(entering[0]) if token is None else op(entering[0]) + token
            tokens.scaffold(op.append(body, leaving))
            return [leaving.value]

        carrier, _ = control_flow.carry(node, [start.value], [start.value], through)
        marks.mark(carrier, Role.CARRIER)
        if not self._run_time.isdisjoint(carrier.outputs):
            self._run_time.update(carrier.outputs)

    def _node(self, node: ir.Node, waits: list[Expr], is_awaited: bool) -> Expr | None:
        """Make a node wait for some tokens. Returns its own, if that is awaited."""
        op = self._op
        must_hide = must_stay_whole(node, self._effects) and node.inputs[0] not in self._run_time
        if not (waits or is_awaited or must_hide):
            return None
        op.scope = tokens.scope_for(node)
        index = hard_dependencies.witness(node, bool(waits))
        entry = tokens.entry(op, node)
        exit = tokens.handiest(op, node.outputs) if index is None else edits.output(node, index)
        needs_wrapper = (waits and entry is None) or (is_awaited and exit is None)
        if must_hide or needs_wrapper:
            waits = [*waits, tokens.run_time_token(op)]
        if needs_wrapper:
            node = tokens.wrap(op, node, tokens.join(waits))
            exit = node.outputs[-1]
        elif waits and entry is not None:
            tokens.gate(op, node, entry, tokens.join(waits))
        if not is_awaited:
            return None
        assert exit is not None
        token = tokens.tap(op, exit)
        tokens.scaffold(op.insert_after(node, token))
        return token


def _record(model: ir.Model, context: Context) -> None:
    """Stamp a changed model, with the declarations that let a later rewrite order it alike."""
    nodes = list(walk.nodes(model.graph))
    marked = any(map(marks.role, nodes))
    # An old runtime skips the marks, but refuses their IR version. Who names an opset has one.
    if marked and context.options.opset_limit is None and not context.was_lowered:
        interface.require_ir_version(model, _NODE_METADATA_SINCE)
    if marked or nodes != context.original_nodes or interface.is_stamped(model):
        interface.stamp(model)
        effects, declared = context.effects(model), {}
        for node in nodes:
            if (declaration := effects.declaration(node)) is None:
                continue
            key = ASSERT if marks.role(node) == Role.ASSERT else ops.key_of(node)
            if key != ASSERT or not declaration.ordered:
                declared[ops.qualified_name(key)] = declaration.to_json()
        interface.extend_table(model, "effects", declared)


def _prove_order(model: ir.Model, context: Context) -> None:
    fault = next((text for _, text in order_faults(model, context.effects(model))), None)
    if fault is None:
        return
    if context.is_ordered:
        raise Error(
            f"the result is not in program order: {fault}. A pass that adds effects must come "
            "before control_dependencies."
        )
    context.warn(f"Without the pass control_dependencies, {fault}.")
