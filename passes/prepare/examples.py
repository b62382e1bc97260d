"""`--per-example`: the gradient is built for one row, and that is then made a batch."""

import onnx_ir as ir

from acdc.ir import edits, exporters, functions, names, walk
from acdc.ir.errors import Error
from acdc.ir.shapes import Shapes, forget
from acdc.passes.context import Context
from acdc.passes.prepare.many_rows import enlarge
from acdc.passes.prepare.one_row import keep_one_row
from acdc.passes.prepare.specialize import batch_places
from acdc.passes.report import Batching


def one_example(model: ir.Model, context: Context) -> None:
    functions.inline(model)
    names.settle(model)
    edits.hoist_all(model.graph)
    if not (axes := dict(batch_places(model.graph.inputs))):
        raise Error("--per-example finds no batch among the inputs. Name it with --shape x=N,...")
    sizes = {value: (value.shape or ())[axis] for value, axis in axes.items()}
    first = next(iter(sizes.values()))
    if fixed := {v: axes[v] for v, size in sizes.items() if isinstance(size, int) and size > 0}:
        keep_one_row(model, fixed)
    for value, axis in axes.items():
        value.shape = ir.Shape([1 if a == axis else n for a, n in enumerate(value.shape or ())])
    forget(model)
    shapes = Shapes(model)
    for value in (value for node in walk.nodes(model.graph) for value in node.outputs):
        if value.shape is not None:
            value.shape = shapes.description(value) or value.shape
    size = first if isinstance(first, int) and first > 0 else exporters.size_name(first) or "batch"
    context.examples = size, {walk.name(value): axis for value, axis in axes.items()}
    context.original_inputs = set(map(walk.name, model.graph.inputs))


def per_example(model: ir.Model, context: Context) -> None:
    """Batches the one-row gradient. Each added input takes the rows on its first axis of size 1."""
    assert context.examples is not None
    size, known = context.examples
    axes = {value: known[value.name] for value in model.graph.inputs if value.name in known}
    for value in model.graph.inputs:
        if value.name not in context.original_inputs and not value.is_initializer():
            if 1 not in (sizes := list(value.shape or ())):
                raise Error(f"--per-example finds no axis for the rows in {value.name!r}.")
            axes[value] = sizes.index(1)
    stacked = {out: None for source, out in context.gradients.items() if source not in known}
    inputs = {walk.name(value): axis for value, axis in axes.items()}
    forget(model)
    context.report.batching = enlarge(model, axes, size, Batching(1, inputs, stacked))
    context.awaits_optimizer = True
