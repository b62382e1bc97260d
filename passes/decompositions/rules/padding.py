"""Pad, one axis at a time."""

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.elements import element_type
from acdc.passes.decompositions.rules.layout import entries, size_is


@decomposition("Pad")
def pad(
    op: Builder,
    x: Expr,
    pads: Expr,
    fill: Expr | None = None,
    axes: Expr | None = None,
    *,
    mode: str,
) -> Results:
    for axis, (before, after) in enumerate(_amounts(op, pads, axes, x.rank)):
        (cut_before, before), (cut_after, after) = _cut_or_add(op, before), _cut_or_add(op, after)
        if mode == "constant":  # cutting comes second, since it may reach into the other margin
            filler = _default_fill(op, x) if fill is None else op.Reshape(fill, [1])
            start, end = (_margin(op, x, axis, width, filler) for width in (before, after))
            x = op.Concat(*start, x, *end, axis=axis) if start or end else x
        if not (size_is(cut_before, 0) and size_is(cut_after, 0)):
            x = op.Slice(x, [cut_before], [idioms.extent(op, x, axis) - cut_after], [axis])
        if mode != "constant" and not (size_is(before, 0) and size_is(after, 0)):
            sources = _sources(op, idioms.extent(op, x, axis), before, after, mode)
            x = op.Gather(x, sources, axis=axis)
    return x


def _default_fill(op: Builder, x: Expr) -> Expr:
    if element_type(x).is_string():
        raise Error("it pads strings without a value")
    return op([0], x)


def _margin(op: Builder, x: Expr, axis: int, width: idioms.Extent, filler: Expr) -> list[Expr]:
    sizes = [width if a == axis else n for a, n in enumerate(idioms.extents(op, x))]
    return [] if size_is(width, 0) else [op.Expand(filler, sizes)]


def _amounts(
    op: Builder, pads: Expr, axes: Expr | None, rank: int
) -> list[tuple[idioms.Extent, idioms.Extent]]:
    """The amounts of padding before and after each axis."""
    named = list(range(rank)) if axes is None else axes.fact.integers
    if named is not None:
        flat, count = entries(op, pads, 2 * len(named)), len(named)
        given = {axis % rank: (flat[i], flat[i + count]) for i, axis in enumerate(named)}
        return [given.get(axis, (0, 0)) for axis in range(rank)]
    assert axes is not None
    wrapped = op.Mod(idioms.cast(op, axes, pads), rank)
    hits = (idioms.cast(op, op.Equal(wrapped, axis), pads) for axis in range(rank))
    pairs = [op.ReduceSum(op.Reshape(pads, [2, -1]) * hit, [1], keepdims=0) for hit in hits]
    return [(op.Gather(pair, [0]), op.Gather(pair, [1])) for pair in pairs]


def _cut_or_add(op: Builder, amount: idioms.Extent) -> tuple[idioms.Extent, idioms.Extent]:
    added = max(amount, 0) if isinstance(amount, int) else op.Max(amount, 0)
    return added - amount, added


def _sources(
    op: Builder, size: idioms.Extent, before: idioms.Extent, after: idioms.Extent, mode: str
) -> Expr:
    """For each position of the padded axis, the one that it copies."""
    places, last = idioms.positions(op, before + size + after) - before, op([size - 1])
    if mode == "edge":
        return op.Min(op.Max(places, 0), last)
    if mode == "wrap":
        return op.Mod(places, op.Max(last + 1, 1))
    if mode == "reflect":
        return last - op.Abs(op.Mod(places, op.Max(last * 2, 1)) - last)
    raise Error(f"its mode {mode!r} is not known")
