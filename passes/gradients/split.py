"""Takes the backward graph out into a model of its own."""

import onnx_ir as ir

from acdc.ir import edits, extraction, interface, ops, walk
from acdc.ir.effects.dead_code import remove_dead_code
from acdc.ir.errors import Error
from acdc.ir.interface import Interface
from acdc.ir.shapes import Shapes
from acdc.passes.context import Context
from acdc.passes.gradients import residuals


def split(model: ir.Model, context: Context) -> None:
    """Moves the backward pass to `context.backward`. The forward model keeps every effect."""
    graph, effects = model.graph, context.effects(model)
    seeds = [value for value in graph.inputs if value.name in context.seeds.values()]
    gradients = [value for value in graph.outputs if value.name in context.gradients.values()]
    kept = [value for value in graph.outputs if value not in set(gradients)]
    forward = dict.fromkeys(walk.needed_for(graph, kept, filter(effects.of, graph)))
    if user := next((n for n in forward if not set(seeds).isdisjoint(walk.operands(n))), None):
        raise Error(f"{ops.describe(user)} needs the backward pass, so the model cannot be split.")
    behind = [node for node in walk.needed_for(graph, gradients) if node not in forward]
    graph.outputs[:] = kept
    context.backward = backward = _extract(model, behind, gradients, seeds)
    graph.inputs[:] = [value for value in graph.inputs if value not in seeds]
    edits.remove(behind)
    for table in ("gradients", "seeds"):
        interface.extend_table(backward, table, interface.read_table(model.metadata_props, table))
        model.metadata_props[f"acdc.{table}"] = "{}"
    remove_dead_code(model, context.effects(model))


def _extract(
    model: ir.Model, nodes: list[ir.Node], gradients: list[ir.Value], seeds: list[ir.Value]
) -> ir.Model:
    """Extracts the backward model. `nodes` loses the measurements that the forward one takes."""
    ahead = set(residuals.measurements(model.graph, nodes))
    nodes[:] = [node for node in nodes if node not in ahead]
    taken = extraction.taken_by(nodes, seeds)
    boundary, shapes = Interface(model), Shapes(model)
    for value in taken:
        if not extraction.is_constant(value.producer()):
            boundary.expose(value, shapes)
    return extraction.extract(model, "backward", nodes, taken, gradients)
