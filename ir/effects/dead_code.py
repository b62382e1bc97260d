"""Removes what nothing needs. Stock optimizers would take effects with it."""

import onnx_ir as ir

from acdc.ir import edges, edits, walk
from acdc.ir.effects.table import Effects


def remove_dead_code(model: ir.Model, effects: Effects) -> None:
    graphs = walk.graphs(model.graph)
    for graph in reversed(graphs):  # inner ones first, which frees what they capture
        dead = []
        for node in reversed(graph):
            if not any(map(walk.is_used, node.outputs)) and not effects.must_run(node):
                edits.detach(node)
                dead.append(node)
        if any(map(edges.has_edges, dead)):
            edges.Edges(graph).bypass(dead)
        graph.remove(dead)
    for graph in graphs:
        for name, value in list(graph.initializers.items()):
            if not walk.is_used(value) and not value.is_graph_input():
                del graph.initializers[name]
