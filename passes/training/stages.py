"""Cuts a step at its collectives, for which stock onnxruntime has no op. The host does those."""

from dataclasses import dataclass, field

import onnx_ir as ir

from acdc.ir import edits, extraction, interface, names, ops, walk
from acdc.ir.build.builder import Builder
from acdc.ir.effects.table import Effects, is_random
from acdc.ir.errors import Error, some
from acdc.ir.schemas import ALL_REDUCE
from acdc.ir.shapes import Shapes
from acdc.passes.context import Context, Stage
from acdc.passes.lowering import lower
from acdc.passes.state.control_dependencies import control_dependencies


@dataclass
class _Cut:
    nodes: list[ir.Node] = field(default_factory=list)
    collectives: list[ir.Node] = field(default_factory=list)


def stages(model: ir.Model, context: Context) -> None:
    """Cuts the step into `context.stages`. The model itself becomes a single replica's step."""
    graph = model.graph
    _refuse_drift(model, context)
    for node in list(filter(_is_collective, graph)):
        _give_own_buffer(node)
    names.settle(model)
    cuts = _cut(graph, context.effects(model))
    computed = {node for cut in cuts for node in cut.nodes}
    passed_on = [value for value in graph.outputs if value.producer() not in computed]
    taken = [extraction.taken_by(c.nodes, passed_on if c is cuts[-1] else ()) for c in cuts]
    terms = [walk.inputs(node)[0] for cut in cuts for node in cut.collectives]
    leaving = {*graph.outputs, *terms, *(value for values in taken for value in values)}
    shapes = Shapes(model)
    for value in leaving.difference(graph.inputs, graph.outputs):
        value.type, value.shape = shapes[value].type, shapes[value].declared_shape
    for cut, inputs in zip(cuts, taken, strict=True):
        outputs = [value for node in cut.nodes for value in node.outputs if value in leaving]
        outputs += passed_on if cut is cuts[-1] else ()
        part = extraction.extract(model, "stage", cut.nodes, inputs, outputs)
        _finish(part, model, context)
        sums = [(walk.name(walk.inputs(n)[0]), walk.name(n.outputs[0])) for n in cut.collectives]
        context.stages.append(Stage(part, sums))
    op = Builder(model)
    for node in list(filter(_is_collective, graph)):
        op.replace(node, op(node.inputs[0]))


def _is_collective(node: ir.Node) -> bool:
    return ops.key_of(node) == ALL_REDUCE


def _refuse_drift(model: ir.Model, context: Context) -> None:
    """Refuses a variable that would differ between replicas, since only one of them saves it."""
    pairs = interface.state_pairs(model)
    common = {context.learning_rate, *(variable.name for variable, _ in pairs)}
    own = {v for v in model.graph.inputs if v.name not in common and not v.is_initializer()}
    for node in model.graph:
        differs = not own.isdisjoint(walk.operands(node)) or any(map(is_random, walk.nodes([node])))
        if differs and not _is_collective(node):
            own.update(node.outputs)
    if drifting := [walk.name(variable) for variable, following in pairs if following in own]:
        raise Error(
            f"the model's variable {some(drifting)} depends on the rows that a replica sees, and "
            "acdc does not know how to combine its values. Train this model in one process."
        )


def _give_own_buffer(collective: ir.Node) -> None:
    """Copies a collective's operand if anything else sees it, since the host sums in place."""
    (term,) = walk.inputs(collective)
    node = term.producer()
    is_computed = node is not None and not extraction.is_constant(node) and not _is_collective(node)
    if not is_computed or len(term.uses()) > 1 or term.is_graph_output():
        collective.replace_input_with(0, edits.copy(walk.graph_of(collective), term, collective))


def _cut(graph: ir.Graph, effects: Effects) -> list[_Cut]:
    """Groups nodes into stages. Each ends before the first node that waits for a collective."""
    cuts, pending = [_Cut()], set[ir.Value]()
    for node in graph:
        if _is_collective(node):
            cuts[-1].collectives.append(node)
            pending.update(node.outputs)
        elif not extraction.is_constant(node):
            if pending and (effects.of(node) or not pending.isdisjoint(walk.operands(node))):
                cuts.append(_Cut())
                pending.clear()
            cuts[-1].nodes.append(node)
    return [*cuts, _Cut()] if pending else cuts


def _finish(part: ir.Model, whole: ir.Model, context: Context) -> None:
    interface.extend_table(part, "effects", interface.read_table(whole.metadata_props, "effects"))
    inputs, outputs = ({v.name for v in side} for side in (part.graph.inputs, part.graph.outputs))
    state = interface.read_table(whole.metadata_props, "state")
    within = {name: new for name, new in state.items() if name in inputs and new in outputs}
    interface.extend_table(part, "state", within)
    own = Context(context.options)
    control_dependencies(part, own)
    lower(part, own)
    names.settle(part)
