"""Ops that only say or ask what the sizes are, and Transpose."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import Extent
from acdc.ir.errors import Error
from acdc.passes.decompositions.rules.layout import entries, size_is
from acdc.passes.legalize.ranks.flat import Flat, Merger, rule


@rule("Shape")
def shape(m: Merger, node: ir.Node, x: Flat, *, start: int, end: int | None) -> Flat:
    return Flat.of(m.op, m.op(x.sizes[start:end], idioms.INT64))


@rule("Size")
def size(m: Merger, node: ir.Node, x: Flat) -> Flat:
    return Flat(m.op([idioms.volume(x.sizes)]), [])


@rule("ConstantOfShape")
def constant_of_shape(m: Merger, node: ir.Node, shape: Flat, *, value: Any) -> Flat:
    sizes = entries(m.op, shape.data, m.op(node.outputs[0]).rank)
    return Flat(m.op.ConstantOfShape([idioms.volume(sizes)], value=value), sizes)


@rule("Reshape")
def reshape(m: Merger, node: ir.Node, x: Flat, shape: Flat, *, allowzero: int) -> Flat:
    op, target, y = m.op, shape.data, m.op(node.outputs[0])
    if y.fact.static_shape is not None:
        return Flat(x.data, y.fact.static_shape)
    known: list[Any] = [None] if target.fact.contents is None else list(target.fact.contents.flat)
    if None in known:
        return Flat(x.data, entries(op, _resolved(m, x, target, y.rank, allowzero), y.rank))
    sizes: list[Extent] = [
        x.sizes[axis]
        if n == 0 and not allowzero
        else n
        if isinstance(n, int)
        else op.Gather(target, [axis])
        for axis, n in enumerate(known)
    ]
    if -1 in known:
        others = idioms.volume(n for n in sizes if not size_is(n, -1))
        divisor = others if isinstance(others, int) else op.Max(others, 1)
        sizes[known.index(-1)] = idioms.divided(idioms.volume(x.sizes), divisor)
    return Flat(x.data, sizes)


def _resolved(m: Merger, x: Flat, target: Expr, rank: int, allowzero: int) -> Expr:
    """Resolves the 0 and -1 in a target shape that is known only at run time."""
    op = m.op
    if not allowzero:
        target = op.Where(op.Equal(target, 0), op([*x.sizes, *[0] * rank][:rank]), target)
    rest = op([idioms.volume(x.sizes)]) / op.Max(op.Abs(op.ReduceProd(target)), 1)
    return op.Where(target < 0, rest, target)


@rule("Flatten")
def flatten(m: Merger, node: ir.Node, x: Flat, *, axis: int) -> Flat:
    return Flat(x.data, [idioms.volume(x.sizes[:axis]), idioms.volume(x.sizes[axis:])])


@rule("Squeeze")
def squeeze(m: Merger, node: ir.Node, x: Flat, axes: Flat | None = None) -> Flat:
    named = [axis % x.rank for axis in idioms.integers(axes.data, "axes")] if axes else []
    gone = named or [axis for axis, n in enumerate(x.sizes) if size_is(n, 1)]
    return Flat(x.data, [n for axis, n in enumerate(x.sizes) if axis not in gone])


@rule("Unsqueeze")
def unsqueeze(m: Merger, node: ir.Node, x: Flat, axes: Flat) -> Flat:
    named, sizes = idioms.integers(axes.data, "axes"), list(x.sizes)
    for axis in sorted(axis % (x.rank + len(named)) for axis in named):
        sizes.insert(axis, 1)
    return Flat(x.data, sizes)


@rule("Transpose")
def transpose(m: Merger, node: ir.Node, x: Flat, *, perm: Sequence[int] | None) -> Flat:
    """Transposes with neighbouring axes merged, in several steps if one is not enough."""
    full = list(perm or reversed(range(x.rank)))
    wanted = [axis for axis in full if not size_is(x.sizes[axis], 1)]
    order, data = sorted(wanted), x.data
    while order != wanted:
        goal = wanted if len(_runs(order, wanted)) <= m.limit else _step(order, wanted, m.limit)
        runs = _runs(order, goal)
        merged = m.merged(Flat(data, x.sizes), runs)
        places = sorted(range(len(runs)), key=lambda run: goal.index(runs[run][0]))
        order, data = goal, m.op.Transpose(merged, perm=places)
    return Flat(data, [x.sizes[axis] for axis in full])


def _runs(order: list[int], goal: list[int]) -> list[list[int]]:
    """Cuts `order` wherever two neighbouring axes are no neighbours in `goal`."""
    neighbours, runs = set(pairwise(goal)), [order[:1]]
    for pair in pairwise(order):
        if pair in neighbours:
            runs[-1].append(pair[1])
        else:
            runs.append([pair[1]])
    return runs


def _step(order: list[int], wanted: list[int], limit: int) -> list[int]:
    """An order that is nearer to the wanted one, and a Transpose within the limit away."""
    if limit < 3:
        raise Error("it needs 3 axes at least")
    runs = sorted(_runs(order, wanted), key=lambda run: wanted.index(run[0]))
    # The run that belongs behind the first one goes there, or else the first goes to the end.
    first, second = runs[:2]
    rest = [axis for axis in order if axis not in second]
    place = rest.index(first[-1]) + 1
    joined = [*rest[:place], *second, *rest[place:]]
    if len(_runs(order, joined)) <= limit:
        return joined
    return [*(axis for axis in order if axis not in first), *first]
