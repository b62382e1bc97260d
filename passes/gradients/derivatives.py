"""The derivatives that a rewrite can add. Each is made of one or two reverse passes."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build import idioms, regions
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.passes.gradients import containers, lean, precision, terminals
from acdc.passes.gradients.problem import Problem
from acdc.passes.gradients.recomputation import recompute
from acdc.passes.gradients.terminals import Terminal


def gradient(problem: Problem) -> list[ir.Value]:
    op, graph = problem.op, problem.model.graph
    sources = [Terminal.of(op, source) for source in problem.sources]
    seeds = [terminals.seed(problem, op(target)) for target in problem.targets]
    if problem.context.options.gradient.precision == "float16":
        scale = op(precision.add_loss_scale(problem.model))
        problem.context.loss_scale = scale.value
        seeds = [seed * idioms.cast(op, scale, seed) for seed in seeds]
        found = [g / idioms.cast(op, scale, g) for g in _dense(problem, seeds, sources)]
    else:
        found = _dense(problem, seeds, sources)
    results = [
        containers.typed_like(op, g, op(source))
        for g, source in zip(found, problem.sources, strict=True)
    ]
    placed = op.append(graph, *results)
    if problem.context.options.gradient.recompute or problem.is_lean:
        recompute(problem, placed, [seed.value for seed in seeds])
    if problem.is_lean:
        lean.spell_out(op)
    outputs = terminals.add_outputs(problem, "grad", sources, results)
    _schedule_early(graph, [node for node in placed if _is_last(node)])
    return outputs


def hvp(problem: Problem) -> None:
    """The gradient's own gradient, seeded with the tangents."""
    sources = [Terminal.of(problem.op, source) for source in problem.sources]
    tangents = terminals.tangents(problem)
    _seeded_with(tangents, _then(problem, gradient(problem), problem.sources), "hvp", sources)


def jvp(problem: Problem) -> None:
    """A gradient is linear in its seed, so differentiating it by the seed transposes it."""
    op = problem.op
    targets = [Terminal.of(op, target) for target in problem.targets]
    tangents = terminals.tangents(problem)
    stand_ins = [op.Identity(containers.ones(op, op(target))) for target in problem.targets]
    found = zip(problem.pull_back(stand_ins), tangents, strict=True)
    reached = [(g, tangent) for g, tangent in found if g is not None]
    op.append(problem.model.graph, *stand_ins, *(g for g, _ in reached))
    second = _then(problem, [g.value for g, _ in reached], [u.value for u in stand_ins])
    _seeded_with([tangent for _, tangent in reached], second, "jvp", targets)


def jacobian(problem: Problem) -> None:
    if len(problem.targets) > 1:
        raise Error("a Jacobian is that of one value. Give --grad once.")
    _row_by_row(problem, "jacobian", slice(None))


def hessian(problem: Problem) -> None:
    """For each source, the Jacobian of its own gradient."""
    outputs, first = problem.model.graph.outputs, len(problem.model.graph.outputs)
    for index in range(len(gradient(problem))):
        problem = _then(problem, [outputs[first + index]], problem.sources)
        _row_by_row(problem, "hessian", slice(index, index + 1))


def _then(first: Problem, targets: Sequence[ir.Value], sources: Sequence[ir.Value]) -> Problem:
    return Problem(first.model, first.context, targets, sources, first.stops)


def _dense(problem: Problem, seeds: Sequence[Expr], named: Sequence[Terminal]) -> list[Expr]:
    results = []
    for g, source, terminal in zip(problem.pull_back(seeds), problem.sources, named, strict=True):
        if g is None:
            problem.context.warn(f"The derivative for {terminal.name!r} is zero everywhere.")
        results.append(containers.zeros(problem.op, problem.op(source)) if g is None else g)
    return results


def _seeded_with(
    tangents: Sequence[ir.Value], problem: Problem, kind: str, named: Sequence[Terminal]
) -> None:
    results = _dense(problem, list(map(problem.op, tangents)), named)
    problem.op.append(problem.model.graph, *results)
    terminals.add_outputs(problem, kind, named, results)


def _row_by_row(problem: Problem, kind: str, chosen: slice) -> None:
    """A Loop that pulls back each element of the one target in turn."""
    op = problem.op
    terminals.require_tensors(problem)
    (y,), sources = map(op, problem.targets), list(map(op, problem.sources))
    op.scope = f"{walk.name(y.value)}/{kind}"
    count, shape = op.Size(y), idioms.shape_of(op, y)
    numbers = idioms.reshape(op, op.Range(0, count, 1), shape)
    named = [Terminal.of(op, x.value) for x in sources]

    def row(index: Expr) -> list[Expr]:
        return _dense(problem, [idioms.cast(op, op.Equal(numbers, index), y)], named)[chosen]

    results = [
        idioms.reshape(op, rows, op.Concat(shape, idioms.shape_of(op, x), axis=0))
        for rows, x in zip(regions.repeat(op, count, row), sources[chosen], strict=True)
    ]
    op.append(problem.model.graph, *results)
    blocks = [x.for_each_element_of(Terminal.of(op, y.value)) for x in named[chosen]]
    terminals.add_outputs(problem, kind, blocks, results)


def _is_last(node: ir.Node) -> bool:
    return not node.domain and not any(value.uses() for value in node.outputs)


def _schedule_early(graph: ir.Graph, last_nodes: Sequence[ir.Node]) -> None:
    """Have each weight's gradient computed while its operands are fresh, and then free them.

    onnxruntime schedules depth first, starting from the last node that nothing uses. In the order
    of building, it would run the whole backward chain first and keep every operand until the end.
    """
    graph.extend(reversed(last_nodes))


DERIVATIVES: dict[str, Callable[[Problem], object]] = {
    kind.__name__: kind for kind in (gradient, jvp, hvp, jacobian, hessian)
}
