"""Ops that work along some axes. They take one at a time, between two groups of the others."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import Extent
from acdc.ir.errors import Error
from acdc.passes.decompositions.rules.elements import is_float
from acdc.passes.decompositions.rules.layout import entries, size_is
from acdc.passes.legalize.ranks.flat import Flat, Merger, rule


@rule("Softmax", "LogSoftmax", "Hardmax", "LpNormalization")
def normalize(m: Merger, node: ir.Node, x: Flat, *, axis: int, **settings: Any) -> Flat:
    return m.along(x, axis, lambda data, a: m.op[node.op_type](data, axis=a, **settings))


@rule("CumSum")
def cumsum(m: Merger, node: ir.Node, x: Flat, axis: Flat, **settings: Any) -> Flat:
    (along,) = idioms.integers(axis.data, "axis")
    return m.along(x, along, lambda data, a: m.op.CumSum(data, a, **settings))


@rule("Concat")
def concat(m: Merger, node: ir.Node, *parts: Flat, axis: int) -> Flat:
    merged = [m.around(part, axis % part.rank) for part in parts]
    return m.resized(parts[0], axis, m.op.Concat(*(data for data, _ in merged), axis=merged[0][1]))


@rule("Split")
def split(m: Merger, node: ir.Node, x: Flat, sizes: Flat | None = None, *, axis: int) -> list[Flat]:
    (data, inner), count = m.around(x, axis % x.rank), len(node.outputs)
    is_counted = sizes is None and m.op.opset >= 18
    lengths = {"num_outputs": count} if is_counted else {"split": sizes and sizes.data}
    return [
        m.resized(x, axis, part) for part in m.op.Split(data, axis=inner, outputs=count, **lengths)
    ]


@rule("TopK")
def top_k(m: Merger, node: ir.Node, x: Flat, k: Flat, *, axis: int, **settings: Any) -> list[Flat]:
    data, inner = m.around(x, axis % x.rank)
    return [
        m.resized(x, axis, y) for y in m.op.TopK(data, k.data, axis=inner, outputs=2, **settings)
    ]


@rule("Gather")
def gather(m: Merger, node: ir.Node, x: Flat, indices: Flat, *, axis: int) -> Flat:
    data, inner = m.around(x, axis := axis % x.rank)
    picked = m.op.Gather(data, m.merged(indices, [range(indices.rank)]), axis=inner)
    return Flat(picked, [*x.sizes[:axis], *indices.sizes, *x.sizes[axis + 1 :]])


@rule("Slice")
def slice_(
    m: Merger,
    node: ir.Node,
    x: Flat,
    starts: Flat,
    ends: Flat,
    axes: Flat | None = None,
    steps: Flat | None = None,
) -> Flat:
    op, count = m.op, starts.proven[0]
    if not isinstance(count, int):
        raise Error("the number of its axes is not known")
    along = idioms.integers(axes.data, "axes") if axes else range(count)
    bounds = [entries(op, idioms.cast(op, t.data, idioms.INT64), count) for t in (starts, ends)]
    strides = (
        entries(op, idioms.cast(op, steps.data, idioms.INT64), count) if steps else [1] * count
    )
    for axis, start, end, step in zip(along, *bounds, strides, strict=True):
        x = m.along(x, axis, partial(_sliced, op, start, end, step))
    return x


def _sliced(op: Builder, start: Extent, end: Extent, step: Extent, x: Expr, axis: int) -> Expr:
    return op.Slice(x, [start], [end], [axis], [step])


@rule("Pad")
def pad(
    m: Merger,
    node: ir.Node,
    x: Flat,
    pads: Flat,
    fill: Flat | None = None,
    axes: Flat | None = None,
    *,
    mode: str,
) -> Flat:
    op, along = m.op, idioms.integers(axes.data, "axes") if axes else range(x.rank)
    amounts = entries(op, pads.data, 2 * len(along))

    def padded(before: Extent, after: Extent, data: Expr, axis: int) -> Expr:
        sides = [idioms.at_axis(op, data, axis, amount, 0) for amount in (before, after)]
        return op.Pad(data, sides, fill and m.shaped(fill.data, []), mode=mode)

    for axis, before, after in zip(along, amounts, amounts[len(along) :], strict=False):
        if not (size_is(before, 0) and size_is(after, 0)):
            x = m.along(x, axis, partial(padded, before, after))
    return x


@rule("Tile")
def tile(m: Merger, node: ir.Node, x: Flat, repeats: Flat) -> Flat:
    def tiled(count: Extent, data: Expr, axis: int) -> Expr:
        return m.op.Tile(data, idioms.at_axis(m.op, data, axis, count, 1))

    for axis, count in enumerate(entries(m.op, repeats.data, x.rank)):
        x = x if size_is(count, 1) else m.along(x, axis, partial(tiled, count))
    return x


@rule("ArgMax", "ArgMin")
def extreme(
    m: Merger, node: ir.Node, x: Flat, *, axis: int, keepdims: int, **settings: Any
) -> Flat:
    return _reduced(m, x, [axis], keepdims, lambda t, a: m.op[node.op_type](t, axis=a, **settings))


@rule(*(f"Reduce{kind}" for kind in ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum")))
def reduce(
    m: Merger,
    node: ir.Node,
    x: Flat,
    axes: Flat | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int,
) -> Flat:
    """Reduces one run of axes at a time, which gives the same unless it rounds to integers."""
    named = idioms.integers(axes.data, "axes") if axes else []
    rounds = node.op_type in ("ReduceL2", "ReduceLogSumExp", "ReduceMean") and not is_float(x.data)
    if (not named and noop_with_empty_axes) or (rounds and len(named) > 1):
        raise Error("acdc knows no way to merge its axes")
    along = named or list(range(x.rank))
    return _reduced(m, x, along, keepdims, lambda data, axis: m.op[node.op_type](data, [axis]))


def _reduced(
    m: Merger, x: Flat, axes: list[int], keepdims: int, apply: Callable[[Expr, int], Expr]
) -> Flat:
    gone = {axis % x.rank for axis in axes}
    for run in (list(run) for is_gone, run in groupby(range(x.rank), gone.__contains__) if is_gone):
        sizes = [1 if axis in run else size for axis, size in enumerate(x.sizes)]
        x = Flat(apply(*m.around(x, run[0], run[-1] + 1)), sizes)
    return Flat(x.data, [n for axis, n in enumerate(x.sizes) if keepdims or axis not in gone])


@rule("BatchNormalization", "InstanceNormalization")
def by_channel(m: Merger, node: ir.Node, x: Flat, *parameters: Flat, **settings: Any) -> Flat:
    if len(node.outputs) > 1:
        raise Error("it keeps statistics")
    data = m.merged(x, [[0], [1], range(2, x.rank)])
    return Flat(m.op[node.op_type](data, *(p.data for p in parameters), **settings), x.sizes)


@rule("LayerNormalization", "RMSNormalization")
def layer_norm(
    m: Merger, node: ir.Node, x: Flat, *parameters: Flat, axis: int, **settings: Any
) -> Flat:
    axis %= x.rank
    if len(node.outputs) > 1 or any([*p.proven] != [*x.proven[axis:]] for p in parameters):
        raise Error("it gives statistics, or its scale broadcasts")
    vectors = (m.merged(p, [range(p.rank)]) for p in parameters)
    rows = m.merged(x, [range(axis), range(axis, x.rank)])
    return Flat(m.op[node.op_type](rows, *vectors, **settings), x.sizes)
