"""How gathers and scatters changed."""

import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.doubling import doubling, shifted
from acdc.ir.build.expr import Expr, Results
from acdc.ir.build.idioms import INT64, Extent
from acdc.ir.errors import Error
from acdc.ir.opsets.draft import NodeDraft
from acdc.ir.opsets.registry import around, down, up

_COMBINERS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


@around("GatherND")
def wide_indices(op: Builder, x: Expr, indices: Expr, *, batch_dims: int) -> Results:
    return op.GatherND(x, idioms.cast(op, indices, INT64), batch_dims=batch_dims)


@up("Scatter", at=11)
def _raise_scatter(op: Builder, node: ir.Node) -> None:
    node.op_type = "ScatterElements"


@down("ScatterElements", "ScatterND", at=18)
def _lower_scattered_extremes(draft: NodeDraft) -> None:
    draft.refuse_values("reduction", ("max", "min"))


@down("ScatterElements", "ScatterND", at=29)
def _lower_scattered_mean(draft: NodeDraft) -> None:
    draft.refuse_values("reduction", ("mean",))


@around("ScatterND")
def scatter_slices_once(
    op: Builder, x: Expr, indices: Expr, updates: Expr, *, reduction: str
) -> Results:
    if indices.dtype != INT64 and reduction == "none":
        return op.ScatterND(x, idioms.cast(op, indices, INT64), updates)
    numbers = idioms.element_numbers(op, op.Shape(x))
    places = op.GatherND(numbers, idioms.cast(op, indices, INT64))
    return _scatter_once(op, x, places, updates, reduction)


@around("ScatterElements")
def scatter_elements_once(
    op: Builder, x: Expr, indices: Expr, updates: Expr, *, axis: int, reduction: str
) -> Results:
    places = op.GatherElements(idioms.element_numbers(op, op.Shape(x)), indices, axis=axis)
    return _scatter_once(op, x, places, updates, reduction)


def _scatter_once(op: Builder, x: Expr, places: Expr, updates: Expr, reduction: str) -> Expr:
    """Sort the updates by their places in the flat `x`, and combine each run in its first entry."""
    if reduction not in _COMBINERS:
        raise Error(f"it has no way for reduction={reduction!r}")
    combine = op[_COMBINERS[reduction]]
    flat, unsorted = op.Reshape(x, [-1]), op.Reshape(places, [-1])
    count = idioms.extent(op, unsorted, 0)
    keys, order = op.TopK(unsorted, op([count]), largest=0, outputs=2)

    def step(distance: Extent, totals: Expr) -> list[Expr]:
        in_run = op.Equal(keys, shifted(op, keys, 0, distance, 1, -1))
        return [op.Where(in_run, combine(totals, shifted(op, totals, 0, distance, 1, 0)), totals)]

    (totals,) = doubling(op, count, step, [op.Gather(op.Reshape(updates, [-1]), order)])
    is_first = keys > shifted(op, keys, 0, 1, 0, -1)
    targets, sums = (op.Compress(entries, is_first, axis=0) for entries in (keys, totals))
    updated = op.ScatterElements(flat, targets, combine(op.Gather(flat, targets), sums))
    return idioms.reshape_like(op, updated, x)
