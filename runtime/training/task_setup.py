"""From a model and the flags to an objective's spec, and from the objective back to the graph."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import exporters, functions, names, opsets, walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.effects.table import is_training_batch_norm
from acdc.ir.errors import Error, in_file, some
from acdc.ir.interface import Interface
from acdc.ir.shapes import Fact, remembering
from acdc.ir.shapes.implied import for_feeds
from acdc.passes.config.options import Options
from acdc.passes.context import Context
from acdc.passes.gradients.selection import Values, first_float_output
from acdc.passes.optimize.simplify import tidy
from acdc.passes.pipeline import Pass, Pipeline
from acdc.passes.prepare.resize import resize
from acdc.passes.prepare.specialize import batch_places, specialize
from acdc.passes.training.caches import accept_empty_caches, share_token_sizes, skip_empty_caches
from acdc.passes.weights import stores
from acdc.runtime.folders.description import Description
from acdc.runtime.folders.export import Export
from acdc.runtime.folders.sentences import Sentences
from acdc.runtime.objectives.objective import Objective
from acdc.runtime.objectives.task_spec import TaskSpec
from acdc.runtime.training.settings import Goal

_OPSET = 13
_PER_TOKEN = (exporters.MASK, exporters.POSITIONS, exporters.TOKEN_TYPES)


def task_spec(
    export: Export, goal: Goal, teacher: Description | None = None, has_own_targets: bool = False
) -> TaskSpec:
    """Describes the model and the task. With arrays and no flag for one, the loss is its own."""
    has_own_loss = has_own_targets and not (goal.loss.loss or goal.head or teacher)
    with in_file(export.path):
        output = goal.output or first_float_output(export.model, scalar=has_own_loss)
    folder = export.folder
    sentences = Sentences.of(folder.root) if folder and goal.heeds_sentences else None
    model = Description(export.model, output, folder, sentences)
    return TaskSpec(model, goal.reading, goal.loss, goal.head, goal.pooling, teacher)


def options_for(objective: Objective, options: Options) -> Options:
    """Returns the options with the objective's loss and head."""
    flags = {"grad": (objective.spec.model.output,), "loss": objective.loss}
    if objective.head is None:
        return options.with_flags(**flags)
    size, classes, pooling = objective.head
    return options.with_flags(**flags, head=size, classes=classes, pooling=pooling)


def judged_output(prepared: ir.Model, objective: Objective, goal: Goal) -> str:
    if objective.head is None:
        return objective.spec.model.output
    if goal.output not in (None, scores := walk.name(prepared.graph.outputs[0])):
        raise Error("with --head, the loss judges the head. Leave --grad out.")
    return scores


def judged(
    prepared: ir.Model, output: str, prediction: Callable[[Builder, Expr], Expr]
) -> tuple[ir.Model, str]:
    """Returns a copy with the ops that make the prediction of `output`, and that value's name."""
    functions.inline(model := prepared.clone())
    accept_empty_caches(model)
    opsets.require(model, _OPSET)
    names.settle(model)
    op = Builder(model)
    op.scope = "prediction"
    y = prediction(op, start := op(Values(model).target(output)))
    if y.value is start.value:
        return model, output
    op.append(model.graph, y)
    if not y.value.is_graph_output():
        shape = op.shapes.declaration(y.value)
        y = op(Interface(model).add_output(y.value, f"{output}/judged", y.fact.type, shape))
    opsets.harmonize(model)
    names.settle(model)
    return model, walk.name(y.value)


def condense(
    model: ir.Model,
    y: str,
    caches: Mapping[str, tuple[int, ...]],
    options: Options,
    feeds: Mapping[str, NDArray[Any]],
) -> Fact:
    """Prunes the model to what `y` needs with these caches empty, and merges duplicate nodes.

    Returns what is proven of `y` for inputs that have the shapes of `feeds`.
    """
    stores.gather(model, options.gradient.wrt)  # or equal weights in Constant nodes would merge
    value = Values(model).target(y)
    if not value.is_graph_output():
        return Fact()
    model.graph.outputs[:] = [value]
    skip_empty_caches(model, caches)
    if (tokens := feeds.get(exporters.TOKENS)) is not None:
        alike = {n for n in _PER_TOKEN if n in feeds and feeds[n].shape == tokens.shape}
        share_token_sizes(model, alike)
    stored = dict(model.graph.initializers)
    with remembering(model):
        tidy(model, Context(options))
    model.graph.initializers.update(stored)  # flags may name the weights that `y` does not need
    opsets.harmonize(model)
    names.settle(model)
    return for_feeds(model, feeds)[value]


def open_batch(model: ir.Model, size: int | None, replicas: int) -> list[str]:
    """Makes a fixed batch dynamic, unless it has that size. Returns warnings."""
    sizes = {(value.shape or ())[axis] for value, axis in batch_places(model.graph.inputs)}
    if not sizes or not all(isinstance(n, int) and n > 0 and n * replicas != size for n in sizes):
        return []
    if any(map(is_training_batch_norm, walk.nodes(model.graph))):
        raise Error(
            "its BatchNormalization learns from whole batches, whose size is fixed. Leave "
            "--batch-size out, or export the model with a dynamic first axis."
        )
    context = Context(Options(shape=("batch=batch",)))
    Pipeline([Pass(specialize), Pass(resize)]).run(model, context)
    looped = context.report.batching.looped if context.report.batching else ()
    return [f"The batch is fixed, so {some(looped)} run once for each row."] * bool(looped)
