"""Gradients of scatters. Of updates that replace one element, only the last has an effect."""

from collections.abc import Callable

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.passes.gradients.registry import Gradients
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.gradients.rules.elementwise import only_where
from acdc.passes.gradients.rules.indexing import as_rows, as_table, each_column


@vjp("ScatterElements")
def scatter_elements(
    op: Builder,
    g: Expr,
    y: Expr,
    x: Expr,
    indices: Expr,
    updates: Expr,
    *,
    axis: int,
    reduction: str,
) -> Gradients:
    picked = op.GatherElements(g, indices, axis=axis)
    if reduction == "add":
        return g, None, picked
    if reduction == "none":
        kept = op.ScatterElements(g, indices, idioms.zeros_like(op, updates), axis=axis)
        survives = _is_last(op, idioms.shape_of(op, x), indices, axis)
        return kept, None, only_where(op, survives, picked)
    to_x, to_updates = _REDUCTIONS[reduction](op, g, y, x, indices, updates, axis)
    return to_x, None, to_updates


@vjp("ScatterND")
def scatter_nd(
    op: Builder, g: Expr, y: Expr, x: Expr, indices: Expr, updates: Expr, *, reduction: str
) -> Gradients:
    picked = op.GatherND(g, indices)
    if reduction == "add":
        return g, None, picked
    table, rows = as_table(op, x, indices)
    if reduction == "none":
        to_x = op.ScatterND(g, indices, idioms.zeros_like(op, updates))
        survives = _is_last(op, op([idioms.extent(op, table, 0)]), rows, 0)
        to_updates = only_where(
            op, op.Unsqueeze(survives, [1]), as_rows(op, picked, table, indices)
        )
    else:
        g, y = idioms.reshape_like(op, g, table), idioms.reshape_like(op, y, table)
        matrix = as_rows(op, updates, table, indices)
        targets = each_column(op, rows, matrix)
        to_x, to_updates = _REDUCTIONS[reduction](op, g, y, table, targets, matrix, 0)
    return idioms.reshape_like(op, to_x, x), None, idioms.reshape_like(op, to_updates, updates)


def _is_last(op: Builder, shape: Expr, indices: Expr, axis: int) -> Expr:
    """Whether each index is the last to name its element, in a tensor of that shape."""
    turns = idioms.element_numbers(op, idioms.shape_of(op, indices))
    last = op.ScatterElements(idioms.filled(op, shape, 0, turns), indices, turns, axis=axis)
    return op.Equal(op.GatherElements(last, indices, axis=axis), turns)


def _extreme(
    op: Builder, g: Expr, y: Expr, x: Expr, indices: Expr, updates: Expr, axis: int
) -> tuple[Expr, Expr]:
    """The gradients of a scatter by max or min, in which ties share the gradient."""
    stayed, won = op.Equal(x, y), op.Equal(updates, op.GatherElements(y, indices, axis=axis))
    ties = idioms.add_at(op, idioms.cast(op, stayed, g), indices, idioms.cast(op, won, g), axis)
    share = g / ties
    picked = op.GatherElements(share, indices, axis=axis)
    return only_where(op, stayed, share), only_where(op, won, picked)


def _product(
    op: Builder, g: Expr, y: Expr, x: Expr, indices: Expr, updates: Expr, axis: int
) -> tuple[Expr, Expr]:
    """The gradients of a scatter by product. Zeros are counted, as they cannot be divided out."""
    base, factors = idioms.widened(op, x), idioms.widened(op, updates)

    def combined(terms: Expr, reduction: str) -> Expr:
        neutral = idioms.filled(op, idioms.shape_of(op, x), reduction == "mul", terms)
        return op.ScatterElements(neutral, indices, terms, axis=axis, reduction=reduction)

    def at_updates(t: Expr) -> Expr:
        return op.GatherElements(t, indices, axis=axis)

    def sum_of_others(terms: Expr) -> Expr:
        return at_updates(combined(terms, "add")) - terms

    is_zero = op.Equal(factors, 0)
    nonzero = op.Where(is_zero, 1, factors)
    zeros = sum_of_others(idioms.cast(op, is_zero, factors))
    # A single other zero stays a factor, since the second derivative by it is not zero.
    single = only_where(op, zeros < 2, sum_of_others(only_where(op, is_zero, factors)))
    others = at_updates(combined(nonzero, "mul")) / nonzero * op.Where(zeros > 0, single, 1)
    to_updates = at_updates(idioms.widened(op, g) * base) * others
    return g * idioms.cast(op, combined(factors, "mul"), g), idioms.cast(op, to_updates, g)


_REDUCTIONS: dict[str, Callable[..., tuple[Expr, Expr]]] = {
    "max": _extreme,
    "min": _extreme,
    "mul": _product,
}
