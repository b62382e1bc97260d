"""Adds the control edges that make effects happen in program order."""

from itertools import groupby

import onnx_ir as ir

from acdc.ir import interface, ops, walk
from acdc.ir.edges import Edges
from acdc.ir.effects.dead_code import remove_dead_code
from acdc.ir.effects.hazards import hazards
from acdc.ir.effects.in_place import InPlace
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
    _order_reads_before_overwrites(model)
    context.is_ordered = True


def _order(graph: ir.Graph, effects: Effects) -> None:
    edges = Edges(graph)
    for later, group in groupby(hazards(graph, effects), lambda hazard: hazard.later):
        edges.add((hazard.earlier for hazard in group), later)


def _order_reads_before_overwrites(model: ir.Model) -> None:
    """Orders a variable's reads before its write, so that a host can update it in place."""
    pairs = interface.state_pairs(model)
    if pairs:
        analysis, edges = InPlace(model), Edges(model.graph)
        for variable, following in pairs:
            if found := analysis.overwrite(variable, following):
                edges.add(analysis.paths.unordered(found.readers, found.writer), found.writer)
