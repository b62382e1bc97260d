"""Changes the sizes that a model fixes. It follows the cut, which may take an obstacle away."""

import onnx_ir as ir

from acdc.ir import edits, functions, names, walk
from acdc.ir.errors import Error, some
from acdc.ir.shapes import forget
from acdc.passes.context import Change, Context
from acdc.passes.prepare.many_rows import enlarge
from acdc.passes.prepare.one_row import keep_one_row
from acdc.passes.prepare.other_sizes import redeclare
from acdc.passes.report import Batching


def resize(model: ir.Model, context: Context) -> None:
    fed = {walk.name(value): value for value in model.graph.inputs}
    if not (changes := [change for change in context.changes if change.input in fed]):
        return None
    functions.inline(model)
    names.settle(model)
    edits.hoist_all(model.graph)

    def places(chosen: list[Change]) -> dict[tuple[ir.Value, int], int | str]:
        return {(fed[change.input], change.axis): change.size for change in chosen}

    if not any(change.is_batch for change in changes):
        try:  # where no constant depends on it, a first axis need not be a batch
            return redeclare(model, places(changes))
        except Error:
            if all(change.is_batch is False for change in changes):
                raise
    if plain := [change for change in changes if change.is_batch is False]:
        redeclare(model, places(plain))
    batch = places([change for change in changes if change.is_batch is not False])
    if len(set(batch.values())) > 1 or len({value for value, _ in batch}) < len(batch):
        raise Error("--shape can change one batch in each input, and all to one size.")
    axes, size = dict(batch.keys()), next(iter(batch.values()))
    before, outputs = keep_one_row(model, axes)
    forget(model)
    found = Batching(before, {walk.name(value): axis for value, axis in axes.items()}, outputs)
    context.report.batch = size
    others = (v for v in fed.values() if v not in axes and not v.is_initializer() and v.shape)
    if shared := [walk.name(v) for v in others if v.shape and v.shape[0] == 1 and len(v.shape) > 1]:
        context.warn(f"All rows share {some(shared)}. --shape batch={size} gives each its own.")
    context.report.batching = found if size == 1 else enlarge(model, axes, size, found)
    return None
