"""The derivatives that a rewrite can add. Each is made of one or two reverse passes."""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from acdc.ir import edits, walk
from acdc.ir.build import idioms, regions
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import Extent
from acdc.ir.errors import Error
from acdc.passes.batching import Batch, Transform
from acdc.passes.gradients import containers, efficient, precision, terminals
from acdc.passes.gradients.problem import Problem
from acdc.passes.gradients.recomputation import recompute
from acdc.passes.gradients.terminals import Terminal

_ELEMENTS_AT_ONCE = 1 << 22
"""In the largest value of a backward pass that serves many seeds."""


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
    # On a GPU, each of its control edges makes the host wait.
    is_free = problem.is_efficient and idioms.tuned_for(op) == "cpu"
    if problem.context.options.gradient.recompute or is_free:
        recompute(problem, placed, [seed.value for seed in seeds])
    if problem.is_efficient:
        efficient.expand_fused_ops(op)
    outputs = terminals.add_outputs(problem, "grad", sources, results)
    _schedule_early(graph, [node for node in placed if _is_last(node)])
    if problem.is_efficient:
        efficient.finish(op, problem.context)
    return outputs


def hvp(problem: Problem) -> None:
    """Adds Hessian-vector products: the gradient's own gradient, seeded with the tangents."""
    sources = [Terminal.of(problem.op, source) for source in problem.sources]
    tangents = terminals.tangents(problem)
    _seeded_with(tangents, _then(problem, gradient(problem), problem.sources), "hvp", sources)


def jvp(problem: Problem) -> None:
    """Adds Jacobian-vector products, by differentiating a gradient by its seed."""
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
    _for_each_element(problem, "jacobian", slice(None))


def hessian(problem: Problem) -> None:
    """Adds, for each source, the Jacobian of its own gradient."""
    outputs, first = problem.model.graph.outputs, len(problem.model.graph.outputs)
    for index in range(len(gradient(problem))):
        problem = _then(problem, [outputs[first + index]], problem.sources)
        _for_each_element(problem, "hessian", slice(index, index + 1))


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


def _for_each_element(problem: Problem, kind: str, chosen: slice) -> None:
    """One backward pass for a batch of seeds, each of which picks one element of the target."""
    op = problem.op
    terminals.require_tensors(problem)
    (y,), sources = map(op, problem.targets), list(map(op, problem.sources))
    named = [Terminal.of(op, x.value) for x in sources]
    seed = ir.Value(type=y.fact.type)
    op.shapes.assume(seed, y.fact)
    gradients = _dense(problem, [op(seed)], named)[chosen]
    backward, scope = op.take(gradients), f"{walk.name(y.value)}/{kind}"
    op.scope, shape = scope, idioms.shape_of(op, y)
    count = idioms.as_extent(op, op.Size(y))
    size = _chunk_size(op, count, backward, sources[chosen])

    def chunk(start: Extent) -> list[Expr]:
        b, numbers = Batch(op, size), idioms.positions(op, count)
        seeds = op.Equal(op.Unsqueeze(idioms.positions(op, size) + start, [1]), numbers)
        seeds = idioms.reshape(op, idioms.cast(op, seeds, y), op.Concat(op([size]), shape, axis=0))
        transform = Transform(b, {seed: b.settled(b.rows(seeds, None, y.fact))})
        transform.run(backward)
        op.scope = scope
        return [b.stacked(transform.even(g.value)) for g in gradients]

    def shaped(rows: Expr, x: Expr) -> Expr:
        own = idioms.shape_of(op, x)
        if size is not count:  # the last chunk may reach past the end
            joined = idioms.reshape(op, rows, op.Concat(op([chunks * size]), own, axis=0))
            rows = op.Slice(joined, [0], [count], [0])
        return idioms.reshape(op, rows, op.Concat(shape, own, axis=0))

    chunks = idioms.divided(count + size + -1, size) if size is not count else 1
    limit = chunks if isinstance(chunks, int) else op.Squeeze(chunks, [0])
    stacks = chunk(0) if size is count else regions.repeat(op, limit, lambda n: chunk(n * size))
    results = list(map(shaped, stacks, sources[chosen]))
    op.append(problem.model.graph, *results)
    for node in backward:
        edits.detach(node)
    blocks = [x.for_each_element_of(Terminal.of(op, y.value)) for x in named[chosen]]
    terminals.add_outputs(problem, kind, blocks, results)


def _chunk_size(op: Builder, count: Extent, backward: list[ir.Node], sources: list[Expr]) -> Extent:
    """Returns how many seeds share a backward pass: `count` itself, if all fit at once."""
    own = {value for node in backward for value in node.outputs}
    read = (
        op(v) for node in backward for v in walk.operands(node) if v not in own and v.producer()
    )
    floats = {x.fact.shape: x for x in read if x.dtype and x.dtype.is_floating_point()}
    made = (op(value).fact.static_shape for value in own)
    known = max((math.prod(shape) for shape in made if shape is not None), default=1)
    sizes = [idioms.as_extent(op, op.Size(x)) for x in (*floats.values(), *sources)]
    known = max([known, 1, *(n for n in sizes if isinstance(n, int))])
    if computed := [n for n in sizes if not isinstance(n, int)]:
        return op.Max(op.Min(_ELEMENTS_AT_ONCE / op.Max(*computed, known), count), 1)
    size = max(_ELEMENTS_AT_ONCE // known, 1)
    if not isinstance(count, int):
        return op.Max(op.Min(count, size), 1)
    return count if count <= size else -(-count // -(-count // size))  # chunks of even size


def _is_last(node: ir.Node) -> bool:
    return not node.domain and not any(value.uses() for value in node.outputs)


def _schedule_early(graph: ir.Graph, last_nodes: Sequence[ir.Node]) -> None:
    """Has each weight's gradient computed early, so that its operands are freed.

    onnxruntime schedules depth first, starting from the last node that nothing uses. In the order
    of building, it would run the whole backward chain first and keep every operand until the end.
    """
    graph.extend(reversed(last_nodes))


DERIVATIVES: dict[str, Callable[[Problem], object]] = {
    kind.__name__: kind for kind in (gradient, jvp, hvp, jacobian, hessian)
}
