"""Proves from a lowered graph's data flow alone that its effects run, and in program order."""

from collections.abc import Iterator
from itertools import groupby

import onnx_ir as ir

from acdc.ir import marks, walk
from acdc.ir.control_flow import is_if
from acdc.ir.edges import Edges
from acdc.ir.effects import hard_dependencies
from acdc.ir.effects.hazards import hazards
from acdc.ir.effects.table import Effects
from acdc.ir.marks import Role
from acdc.ir.ops import describe


def order_faults(model: ir.Model, effects: Effects) -> Iterator[tuple[ir.Node, str]]:
    """Each way in which onnxruntime could misorder or drop an effect, and the node at risk."""
    if not any(map(effects.of, model.graph)):
        return
    run_time = hard_dependencies.run_time_values(model)
    # A wrapper holds one node and nothing that could be folded, so that node needs no anchor.
    wrappers = (node for node in walk.nodes(model.graph) if marks.role(node) == Role.WRAPPER)
    wrapped = {branch for wrapper in wrappers for branch in walk.bodies(wrapper)}
    for graph in walk.graphs(model.graph):
        paths = hard_dependencies.Paths(graph)
        for later, group in groupby(hazards(graph, effects), lambda hazard: hazard.later):
            reasons = {hazard.earlier: hazard.reason for hazard in group}
            for earlier in paths.unordered(reasons, later):
                why = reasons[earlier]
                yield later, f"{describe(later)} may run before {describe(earlier)} ({why})"
        for node in (
            () if graph in wrapped else hard_dependencies.unanchored(graph, effects, Edges(graph))
        ):
            yield node, f"{describe(node)} must run, but no output depends on it"
        for node in graph:
            if must_stay_whole(node, effects) and node.inputs[0] not in run_time:
                risk = "may be inlined, which frees its effects from their order"
                yield node, f"{describe(node)} {risk}"


def must_stay_whole(node: ir.Node, effects: Effects) -> bool:
    """Whether a node is an If whose outputs stand for its effects, which inlining would undo."""
    if not is_if(node):
        return False
    return not effects.only_draws(node) or any(
        inner.op_type in ("Bernoulli", "Dropout") and effects.of(inner)
        for body in walk.bodies(node)
        for inner in walk.nodes(body)
    )
