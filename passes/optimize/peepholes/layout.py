"""Chains of ops that only move elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import edges, ops, walk
from acdc.ir.build import calls, idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.families import VIEWS
from acdc.ir.shapes import Size
from acdc.passes.optimize.constants import readable
from acdc.passes.optimize.peepholes.table import Find, on_x, peephole

_Range = tuple[int, int, int]


@peephole(*on_x(VIEWS, after=VIEWS))
def two_views(op: Builder, x: Expr, result: Expr) -> Expr | None:
    view = _viewed(op, x, result)
    return _with_same_target(op, x, result) if view is None else view


@peephole(lambda op, x, shape: op.Reshape(x, shape, ...))
def constant_target(op: Builder, x: Expr, shape: Expr, result: Expr) -> Expr | None:
    return _reshaped(op, x, result) if shape.constant is None else None


@peephole(*on_x(["Expand"]))
def expand_that_repeats_nothing(op: Builder, x: Expr, result: Expr) -> Expr | None:
    return _viewed(op, x, result) if _keeps_order(x, result) else None


@peephole(lambda op, x, indices, *, axis: op.Gather(x, indices, axis=axis))
def gather_of_all(op: Builder, x: Expr, indices: Expr, *, axis: int, result: Expr) -> Expr | None:
    if x.fact.shape is None or not _counts_through(indices, [x.shape[axis]]):
        return None
    return _viewed(op, x, result)


@peephole(lambda op, x, indices: op.Gather(x, indices, axis=0))
def default_axis(op: Builder, x: Expr, indices: Expr, result: Expr) -> Expr | None:
    """Drops `axis=0`, since converters know an embedding by a Gather without it."""
    node = result.value.producer()
    return op.Gather(x, indices) if node and "axis" in node.attributes else None


@peephole(lambda op, x, indices: op.GatherND(x, indices, batch_dims=0))
def gather_nd_of_all(op: Builder, x: Expr, indices: Expr, result: Expr) -> Expr | None:
    if x.fact.shape is None or not (shape := indices.fact.static_shape):
        return None
    return _viewed(op, x, result) if _counts_through(indices, x.shape[: shape[-1]]) else None


def _counts_through(indices: Expr, sizes: Sequence[Size]) -> bool:
    """Whether indices name each place once, in order, as exporters write a view of a mask."""
    tensor, known = readable(indices.value), [n for n in sizes if isinstance(n, int)]
    if tensor is None or len(known) < len(sizes) or tensor.size != math.prod(known) * len(known):
        return False
    places = np.moveaxis(np.indices(known), 0, -1)
    return bool(tensor.size) and np.array_equal(tensor.numpy().ravel(), places.ravel())


def _viewed(op: Builder, x: Expr, like: Expr) -> Expr | None:
    """Gives `x` the shape of `like` by one op on constants, if that is possible."""
    if idioms.same_shape(x, like):
        return x
    old, new = x.fact.shape, like.fact.shape
    if old is not None and new is not None:
        if axes := _extra_ones(old, new):
            return op.Squeeze(x, axes)
        if axes := _extra_ones(new, old):
            return op.Unsqueeze(x, axes)
    return _reshaped(op, x, like)


def _extra_ones(longer: Sequence[Size], shorter: Sequence[Size]) -> list[int]:
    """The axes of size 1 without which the shapes are equal, if there are such."""
    rest, extra = list(shorter), []
    for axis, size in enumerate(longer):
        if rest and rest[0] == size:
            rest.pop(0)
        elif size == 1:
            extra.append(axis)
        else:
            return []
    return [] if rest else extra


def _reshaped(op: Builder, x: Expr, like: Expr) -> Expr | None:
    """Reshapes `x` like `like` by a constant target, if that is possible.

    In a target, 0 copies the input's size and -1 takes what is left. Together they fail on an empty
    tensor, so they are joined only as the model had joined them.
    """
    old, new = x.fact.shape or (), like.fact.shape
    if new is None or 0 in new:
        return None
    target = [size if isinstance(size, int) else -1 for size in new]
    if target.count(-1) > 1:
        given = _target(op, like)
        target = [
            0 if n < 0 and old[i : i + 1] == new[i : i + 1] else n for i, n in enumerate(target)
        ]
        if -1 in target and (-1 not in given or given.index(-1) != target.index(-1)):
            return None
    return op.Reshape(x, op(target, idioms.INT64)) if target.count(-1) <= 1 else None


def _target(op: Builder, y: Expr) -> list[Size | None]:
    """What is known of the sizes that a Reshape asked for."""
    node = y.value.producer()
    shape = walk.input_at(node, 1) if node and node.op_type == "Reshape" else None
    contents = None if shape is None else op.shapes[shape].contents
    return [None] if contents is None else [*contents.ravel()]


def _with_same_target(op: Builder, x: Expr, result: Expr) -> Expr | None:
    """Applies the later Reshape directly to `x`, unless its target copies a size."""
    node = result.value.producer()
    if node is None or node.op_type != "Reshape" or len(node.inputs) < 2:
        return None
    shape, takes_zero = op(node.inputs[1]), walk.attribute(node, "allowzero", 0)
    entries = _target(op, result)
    is_literal = result.fact.shape is not None and all(
        entry == -1 or (entry != 0 and entry == size)
        for entry, size in zip(entries, result.fact.shape, strict=False)
    )
    if not takes_zero and not is_literal:
        return None
    return op.Reshape(x, shape, allowzero=takes_zero or (op.opset >= 14 and -1 not in entries))


def _keeps_order(x: Expr, y: Expr) -> bool:
    if x.fact.shape is None or y.fact.shape is None:
        return False
    return [n for n in x.shape if n != 1] == [n for n in y.shape if n != 1]


@peephole(lambda op, x, *, p, q: op.Transpose(op.Transpose(x, perm=p), perm=q))
def two_transposes(op: Builder, x: Expr, *, p: Any, q: Any) -> Expr | None:
    if p is None and q is None:
        return x
    reverse = list(reversed(range(len(p or q))))
    return idioms.transpose(op, x, [(p or reverse)[axis] for axis in q or reverse])


@peephole(lambda op, x, *, perm: op.Transpose(x, perm=perm))
def transpose_of_ones(op: Builder, x: Expr, *, perm: Any, result: Expr) -> Expr | None:
    """Turns a Transpose that moves only axes of size 1 into a view, which may merge with one."""
    if perm is None or x.fact.shape is None:
        return x if perm is not None and list(perm) == sorted(perm) else None
    moved = [axis for axis in perm if x.shape[axis] != 1]
    neighbours = [x.value.producer(), *result.value.consumers()]
    merges = idioms.same_shape(x, result) or any(n and n.op_type in VIEWS for n in neighbours)
    return _viewed(op, x, result) if moved == sorted(moved) and merges else None


@peephole(*on_x(["Slice"], after=["Slice"]))
def two_slices(op: Builder, x: Expr, result: Expr) -> Expr | None:
    outer = result.value.producer()
    inner = outer and walk.inputs(outer)[0].producer()
    if not (first := _ranges(op, inner)) or not (second := _ranges(op, outer)):
        return None
    for axis in first.keys() & second.keys():
        size = x.shape[axis] if x.fact.shape else None
        if not isinstance(size, int) or min(first[axis][2], second[axis][2]) < 1:
            return None
        picked = range(size)[slice(*first[axis])][slice(*second[axis])]
        second[axis] = picked.start, min(picked.stop, size), min(picked.step, max(size, 1))
    axes, ranges = zip(*sorted((first | second).items()), strict=True)
    starts, ends, steps = zip(*ranges, strict=True)
    return op.Slice(x, starts, ends, axes, steps if set(steps) != {1} else None)


def _ranges(op: Builder, node: ir.Node | None) -> dict[int, _Range] | None:
    """A Slice's start, end and step by axis, if they are all constant."""
    assert node is not None
    x, *bounds = calls.arguments(op, node)[0]
    known = [None if bound is None else bound.fact.integers for bound in bounds]
    if x is None or any(k is None and b is not None for k, b in zip(known, bounds, strict=True)):
        return None
    starts, ends, axes, steps = [*known, None, None][:4]
    if not starts or not ends or (x.fact.shape is None and min(axes or [0]) < 0):
        return None
    along = [axis + x.rank if axis < 0 else axis for axis in axes or range(len(starts))]
    return dict(
        zip(along, zip(starts, ends, steps or [1] * len(starts), strict=False), strict=False)
    )


@peephole(lambda op, *, axis: op.Concat(..., axis=axis))
def nested_concats(op: Builder, *, axis: int, result: Expr) -> Expr | None:
    """Drops a Concat's empty parts, and absorbs each inner Concat that nothing else uses."""
    node, shape = result.value.producer(), result.fact.shape
    assert node is not None

    def is_absorbed(value: ir.Value) -> bool:
        inner, uses = value.producer(), value.uses()
        if inner is None or len(uses) != 1 or value.is_graph_output():
            return False
        pair = (inner, next(iter(uses)).node)
        if any(ops.key_of(one) != ("", "Concat") or edges.has_edges(one) for one in pair):
            return False
        own, outer = (walk.attribute(one, "axis") for one in pair)
        return own == outer or bool(shape and (own - outer) % len(shape) == 0)

    if is_absorbed(result.value):  # the last of a chain takes all of it at once
        return None
    parts, pending = [], walk.inputs(node)[::-1]
    while pending:
        value = pending.pop()
        sizes, inner = op.shapes[value].shape, value.producer()
        if inner is not None and is_absorbed(value):
            pending += walk.inputs(inner)[::-1]
        elif not (shape and sizes and len(sizes) == len(shape) and sizes[axis] == 0):
            parts.append(value)
    if len(parts) == 1:
        return (
            op(parts[0])
            if len(node.inputs) == 1 or idioms.same_shape(op(parts[0]), result)
            else None
        )
    return op.Concat(*parts, axis=axis) if parts and parts != walk.inputs(node) else None


def _restored(kind: str) -> Find:
    return lambda op, x, axes, again: op.Unsqueeze(op[kind](x, axes, keepdims=0), again)


for _kind in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceL2"):

    @peephole(_restored(_kind), shared=False)
    def kept_axes(op: Builder, x: Expr, axes: Expr, again: Expr, kind: str = _kind) -> Expr | None:
        reduced = axes.fact.integers
        return op[kind](x, axes) if reduced and reduced == again.fact.integers else None
