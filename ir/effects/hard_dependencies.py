"""Which dependencies outlast onnxruntime's optimizer.

It folds a Shape whose answer it knows, and then deletes the nodes above it, effects included. It
inlines an If whose condition is constant, and drops a Dropout whose mask is unused. A dependency
that none of this can remove is *hard*.
"""

from collections import deque
from collections.abc import Collection, Container

import onnx_ir as ir

from acdc.ir import marks, schemas, walk
from acdc.ir.control_flow import last_carried
from acdc.ir.edges import Edges
from acdc.ir.effects.table import Effects, is_random
from acdc.ir.ops import key_of

# The inputs of which an op needs only the type or shape, or that an optimizer can work out.
_SOFT_INPUTS: dict[str, Container[int]] = {
    "CastLike": {1},
    "Expand": {1},
    "EyeLike": {0},
    "Reshape": {1},
    "Shape": {0},
    "Size": {0},
}


def hard_inputs(node: ir.Node) -> list[ir.Value]:
    if marks.role(node) == marks.Role.WRAPPER:  # it stands for the node inside
        return walk.operands(node)
    soft = () if node.domain else _SOFT_INPUTS.get(node.op_type, ())
    if node.op_type in ("Squeeze", "Unsqueeze") and any(v.shape is not None for v in node.outputs):
        soft = {1}  # with a declared shape it can be fused into a Reshape before it
    return [v for index, v in enumerate(node.inputs) if v is not None and index not in soft]


class Paths:
    """Proves that one node of a graph runs before another, by a path of hard inputs."""

    def __init__(self, graph: ir.Graph) -> None:
        self.position = {node: index for index, node in enumerate(graph)}

    def unordered(self, earlier: Collection[ir.Node], later: ir.Node) -> list[ir.Node]:
        """Those of the `earlier` nodes that have no such path to `later`."""
        missing = dict.fromkeys(earlier)
        horizon = min((self.position[node] for node in earlier), default=0)
        frontier, seen = deque([later]), {later}
        while frontier and missing:  # breadth first, since a gate's path is short
            for value in hard_inputs(frontier.popleft()):
                node = value.producer()
                if node is not None and node not in seen and self.position.get(node, -1) >= horizon:
                    seen.add(node)
                    missing.pop(node, None)
                    frontier.append(node)
        return list(missing)


def run_time_values(model: ir.Model) -> set[ir.Value]:
    """The values that no optimizer can compute before the run."""
    graphs = walk.graphs(model.graph)
    found = {value for graph in graphs for value in graph.inputs if not value.is_initializer()}
    for node in walk.nodes(model.graph):
        is_custom = not schemas.history(key_of(node)) and not _is_call(node, model)
        if (
            is_custom
            or key_of(node) == ("", "RandomUniform")
            or (not _is_call(node, model) and not found.isdisjoint(hard_inputs(node)))
        ):
            found.update(node.outputs)
    return found


def _is_call(node: ir.Node, model: ir.Model) -> bool:
    return node.op_identifier() in model.functions


def witness(node: ir.Node, waits: bool = False) -> int | None:
    """The index of the output whose use keeps all of a node alive, or None if any will do."""
    if marks.role(node) == marks.Role.CARRIER:
        return last_carried(node)
    if key_of(node) == ("", "Dropout") and is_random(node):
        data, result = walk.inputs(node)[0], node.outputs[0]
        graph = walk.graph_of(node)
        untouched = data.producer() is None and data.graph is graph and not waits
        return None if untouched or result.is_graph_output() else 1
    return None


def unanchored(graph: ir.Graph, effects: Effects, edges: Edges) -> list[ir.Node]:
    """The nodes that need an anchor: they must run, but no output has a hard dependency on them."""
    hard, used = set(graph.outputs), set(graph.outputs)
    awaited: set[ir.Node] = set()
    found = []
    for node in reversed(graph):
        is_hard = node in awaited or not hard.isdisjoint(node.outputs)
        is_used = is_hard or not used.isdisjoint(node.outputs)
        if effects.must_run(node) and node not in awaited:
            index = witness(node, bool(edges.before(node)))
            if index is not None:
                kept = not hard.isdisjoint(node.outputs[index : index + 1])
            else:
                kept = is_used if effects.only_draws(node) else is_hard
            if not kept:
                found.append(node)
                is_hard = is_used = True
        if is_hard:
            hard.update(hard_inputs(node))
            awaited.update(edges.before(node))
        if is_used:
            used.update(walk.operands(node))
    return found[::-1]
