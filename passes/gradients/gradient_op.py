"""Lowers the standard's own `ai.onnx.preview.training::Gradient`, which no runtime implements."""

import onnx_ir as ir

from acdc.ir import ops, verifier, walk
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.cloning import Substitution
from acdc.ir.errors import Error
from acdc.passes.context import Context
from acdc.passes.gradients import containers
from acdc.passes.gradients.problem import Problem
from acdc.passes.gradients.selection import Values

_DOMAIN = "ai.onnx.preview.training"


def gradient_ops(model: ir.Model) -> list[ir.Node]:
    if _DOMAIN not in model.opset_imports:
        return []
    nodes = (node for graph in walk.every_graph(model) for node in graph)
    return [node for node in nodes if ops.key_of(node) == (_DOMAIN, "Gradient")]


def lower_gradient_op(model: ir.Model, context: Context, node: ir.Node) -> None:
    """Replaces a Gradient node with the gradient of `y` by `xs`, taken at the node's inputs."""
    graph, values, where = model.graph, Values(model), f"in {ops.describe(node)},"
    if node.graph is not graph:
        raise Error(f"{ops.describe(node)} stands in a subgraph. Move it to the main graph.")
    xs, zs = ([values.named(n, where) for n in walk.attribute(node, s, ())] for s in ("xs", "zs"))
    if len(walk.inputs(node)) != len(xs) + len(zs):
        raise Error(f"{ops.describe(node)} needs one input for each of its xs and zs.")
    op, y = Builder(model), values.named(walk.attribute(node, "y"), where)
    op.scope = scope_of(node)
    pairs = zip((*xs, *zs), walk.inputs(node), strict=True)
    moved: Substitution = {x: op.Identity(fed).value for x, fed in pairs if fed is not x}
    op.replay(_between(graph, set(moved), {*xs, *zs}, y), moved)
    y, *arguments = (moved.get(value) or value for value in (y, *xs, *zs))
    op.append(graph, *map(op, (y, *arguments)))

    problem = Problem(model, context, [y], arguments[: len(xs)], stops=arguments)
    op = problem.op
    found = problem.pull_back([containers.ones(op, op(problem.targets[0]))])
    pairs_found = zip(found, problem.sources, strict=True)
    results = [containers.zeros(op, op(x)) if g is None else g for g, x in pairs_found]
    op.replace(node, *results)
    verifier.sort(graph)  # the function may stand after the node
    if not any(other.domain == _DOMAIN for other in walk.nodes(graph)):
        del model.opset_imports[_DOMAIN]
    context.note_replaced("Gradient")


def _between(
    graph: ir.Graph, changed: set[ir.Value], arguments: set[ir.Value], y: ir.Value
) -> list[ir.Node]:
    """The nodes that compute `y` from the arguments, and that depend on a changed one."""
    needed, function = {y} - arguments, []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            needed.update(set(walk.operands(node)) - arguments)
            function.append(node)
    affected = []
    for node in reversed(function):
        if not changed.isdisjoint(walk.operands(node)):
            changed.update(node.outputs)
            affected.append(node)
    return affected
