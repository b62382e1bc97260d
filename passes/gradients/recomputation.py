"""Trades time for memory: the backward pass computes forward values again, a segment at a time.

Only the values that pass from one segment to another are kept. A control edge holds each segment's
copy back until the gradient reaches it, and keeps onnxruntime from merging it with the original.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import onnx_ir as ir

from acdc.ir import cloning, schemas, walk
from acdc.ir.build.builder import scope_of
from acdc.ir.edges import Edges
from acdc.ir.ops import key_of
from acdc.ir.shapes import Fact
from acdc.passes.gradients.problem import Problem

_OPEN_SIZE = 64  # stands for a size that is not known; only proportions matter here
_SMALL = 1 << 17
_CHEAP = {("", name) for name in ("Cast", "Gelu", "Mul", "Reshape", "Sigmoid", "Transpose")}
_CHEAP |= {schemas.PACK, schemas.SILU}
_COSTLY = {schemas.ATTEND, schemas.ROW_LOSSES}

_Groups = dict[ir.Node | None, list[ir.Node]]
"""For each node that is computed again, those that are with it."""


def recompute(problem: Problem, backward: Sequence[ir.Node], seeds: Sequence[ir.Value]) -> None:
    """Has the backward pass compute forward values again; without `--recompute`, cheap ones."""
    graph, behind = problem.model.graph, set(backward)
    forward = [node for node in problem.path.nodes(graph) if node not in behind]
    needed = {value for node in backward for value in _read_by(node)}
    effects, compared = problem.context.effects(problem.model), _compared(problem, behind)

    def is_fixed(node: ir.Node) -> bool:
        is_seen = any(value.is_graph_output() or value in compared for value in node.outputs)
        return is_seen or bool(effects.of(node) or walk.bodies(node)) or key_of(node) in _COSTLY

    if problem.context.options.gradient.recompute:
        groups = _segments(forward, _cuts(problem, forward, needed), is_fixed)
    else:
        sizes = {
            v
            for node in forward
            for v in walk.inputs(node)
            if not problem.path.flow.carries_gradient(v)
        }
        # A SiLU's input is half as much to keep as its two results.
        needed |= {walk.inputs(node)[0] for node in forward if key_of(node) == schemas.SILU}
        groups = _cheap_groups([node for node in forward if not is_fixed(node)], needed | sizes)

    copies: cloning.Substitution = {}
    waits = []
    flowing, latest = set(seeds), None
    for node in backward:
        # It depends on constants alone, so onnxruntime would expand every matrix at the start.
        if latest and problem.is_efficient and node.op_type == "DequantizeLinear":
            waits.append((latest, node))
        for user in walk.nodes([node]):
            for index, value in enumerate(user.inputs):
                is_read = user.op_type != "Shape" or problem.context.options.gradient.recompute
                if value and is_read and latest and (group := groups.get(value.producer())):
                    again = [cloning.clone(n, copies, f"{scope_of(n)}/again", {}) for n in group]
                    group.clear()
                    graph.insert_before(node, again)
                    waits += [(latest, first) for first in _sources(again)]
                if value in copies:
                    user.replace_input_with(index, copies[value])
        if _carries_gradient(problem, node, flowing):
            flowing.update(node.outputs)
            if any(value.uses() for value in node.outputs):  # the others move to the graph's end
                latest = node
    edges = Edges(graph)
    for earlier, later in waits:
        edges.add([earlier], later)


def _read_by(node: ir.Node) -> Iterable[ir.Value]:
    return () if node.op_type == "Shape" else walk.operands(node)


def _segments(
    forward: Sequence[ir.Node], cuts: Sequence[int], is_fixed: Callable[[ir.Node], bool]
) -> _Groups:
    segment = {node: bisect_right(cuts, index) for index, node in enumerate(forward)}
    members: dict[int, list[ir.Node]] = defaultdict(list)
    for node, number in segment.items():
        is_passed_on = any(segment.get(user, number) > number for user in node.successors())
        # The last segment's values are needed at once.
        if number < len(cuts) and not (is_passed_on or is_fixed(node)):
            members[number].append(node)
    return {node: group for group in members.values() for node in group}


def _cheap_groups(forward: Sequence[ir.Node], needed: set[ir.Value]) -> _Groups:
    """Groups the nodes that follow cheaply from kept values, such as the gate of a SwiGLU."""
    groups: _Groups = {}
    for node in (node for node in forward if key_of(node) in _CHEAP):
        if all(map(_is_small_weight, walk.inputs(node))):  # an adapter, which is not worth an edge
            continue
        makers = [
            v.producer() for v in walk.inputs(node) if v not in needed or v.producer() in groups
        ]
        if all(maker is None or maker in groups or maker.op_type == "Constant" for maker in makers):
            joined = list(dict.fromkeys(n for maker in makers for n in groups.get(maker, ())))
            joined.append(node)
            groups |= dict.fromkeys(joined, joined)
    return groups


def _is_small_weight(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size < _SMALL


def _compared(problem: Problem, backward: set[ir.Node]) -> set[ir.Value]:
    """Returns the values that a rule tests for equality, which a copy may round otherwise."""
    facts = problem.op.shapes
    pending = [
        value
        for node in walk.nodes(backward)
        if node.op_type == "Equal" and all(facts[v].constant is None for v in walk.inputs(node))
        for value in walk.inputs(node)
        if problem.path.flow.carries_gradient(value)
    ]
    found = set()
    while pending:
        found.add(value := pending.pop())
        if (maker := value.producer()) in backward and maker:
            pending += set(walk.inputs(maker)) - found
    return found


def _carries_gradient(problem: Problem, node: ir.Node, flowing: set[ir.Value]) -> bool:
    is_float = problem.path.flow.carries_gradient(node.outputs[0])
    return is_float and not flowing.isdisjoint(walk.operands(node))


def _sources(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    own = set(nodes)
    return [node for node in nodes if own.isdisjoint(node.predecessors())]


def _cuts(problem: Problem, forward: Sequence[ir.Node], needed: set[ir.Value]) -> list[int]:
    """Returns where segments start: at narrow places, so that cuts and a segment weigh alike."""
    position = {node: index for index, node in enumerate(forward)}
    kept, changes = [0] * len(forward), [0] * (len(forward) + 1)
    for index, node in enumerate(forward):
        for value in filter(walk.is_used, node.outputs):
            size = _elements(problem.op.shapes[value])
            kept[index] += size * (value in needed)
            changes[index + 1] += size
            changes[max(position.get(user, index) for user in (node, *value.consumers())) + 1] -= (
                size
            )
    crossing, total = list(accumulate(changes)), sum(kept)
    if not total or len(forward) < 2:
        return []
    typical = sorted(crossing[1:-1])[len(forward) // 4] or 1
    count = max(2, round(math.sqrt(total / typical)))
    nearest = defaultdict(list)
    for index, before in enumerate(accumulate(kept[:-1]), 1):
        nearest[round(before / total * count)].append(index)
    return [min(nearest[n], key=crossing.__getitem__) for n in range(1, count) if nearest[n]]


def _elements(fact: Fact) -> int:
    shape = (_OPEN_SIZE,) * 2 if fact.shape is None else fact.shape
    return math.prod(size if isinstance(size, int) else _OPEN_SIZE for size in shape)
