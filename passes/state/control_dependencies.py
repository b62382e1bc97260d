"""Adds the control edges that make effects happen in program order."""

import math
from collections import defaultdict
from itertools import groupby

import onnx_ir as ir

from acdc.ir import ops, walk
from acdc.ir.edges import Edges
from acdc.ir.effects import in_place
from acdc.ir.effects.dead_code import remove_dead_code
from acdc.ir.effects.hazards import hazards
from acdc.ir.effects.table import Effects, Kind
from acdc.passes.context import Context
from acdc.passes.state.inlining import inline_effects


def control_dependencies(model: ir.Model, context: Context) -> None:
    inline_effects(model, context)
    effects = context.effects(model)
    nodes = list(filter(effects.of, walk.nodes(model.graph)))
    context.report.undeclared_ops = sorted(
        {ops.name_of(n) for n in nodes if effects.is_undeclared(n)}
    )
    if any(effect.kind is Kind.READ for node in nodes for effect in effects.of(node)):
        remove_dead_code(model, effects)  # an edge would force an unused read to run
        effects = context.effects(model)
    for graph in walk.graphs(model.graph) if nodes else ():
        _order(graph, effects)
    _order_reads_before_overwrites(model, context.overwrites_weights)
    context.is_ordered = True


def _order(graph: ir.Graph, effects: Effects) -> None:
    edges = Edges(graph)
    for later, group in groupby(hazards(graph, effects), lambda hazard: hazard.later):
        edges.add((hazard.earlier for hazard in group), later)


def _order_reads_before_overwrites(model: ir.Model, with_weights: bool) -> None:
    """Lets a host give a variable and its next value one buffer.

    Then the update of a table's row copies nothing, and a step holds each weight once.
    """
    waits: dict[ir.Node, list[ir.Node]] = defaultdict(list)
    for variable, (writer, readers) in in_place.overwrites(model).items():
        if writer.op_type in in_place.SCATTERS or (with_weights and _is_large(variable)):
            waits[writer] += readers
    if waits:
        edges = Edges(model.graph)
        for writer, readers in waits.items():
            edges.add(readers, writer)


def _is_large(variable: ir.Value) -> bool:
    if variable.dtype is None or variable.shape is None or not variable.shape.is_static():
        return False
    return math.prod(variable.shape.numpy()) * variable.dtype.itemsize >= in_place.WORTH_BYTES
