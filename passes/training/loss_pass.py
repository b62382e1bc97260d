"""Adds the input `target` and the output `loss`, which becomes what is differentiated."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from acdc.ir import functions, interface, opsets, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.interface import Interface
from acdc.passes.context import AddedLoss, Context
from acdc.passes.gradients.selection import Values
from acdc.passes.training import predictions
from acdc.passes.training.losses import CrossEntropy, Hits, Loss, Traced
from acdc.passes.training.pooling import pooled, unit
from acdc.passes.weights import stores

TARGET, SAMPLE_WEIGHT, LOSS = "target", "sample_weight", "loss"
_OPSET = 13


def loss(model: ir.Model, context: Context) -> None:
    """Adds the loss. For validation, also its divisor, the accuracy's counts and the spread."""
    options, report, op = context.options, context.report, builder_for(model)
    kind = options.loss
    assert isinstance(kind, Loss | Traced)
    report.loss, compared = {"kind": kind.name}, tuple[ir.Value, ...]()
    if isinstance(kind, Traced):
        mean, report.batch_inputs = kind.trace(model, kind.batch)
        results = {"output": op(mean)}
    else:
        y, kind = _with_axis(op, kind, options.gradient.grad[0])
        fed = _add_target(op, y, kind)
        report.loss["target"], compared = walk.name(fed.value), (y.value, fed.value)
        results = _built_in(op, context, y, fed, kind)
    if not (options.evaluated or options.update.replicated):
        results.pop("terms", None)
    op.append(model.graph, *results.values())
    if context.wants_loss_alone or options.loss_alone:
        model.graph.outputs[:] = [following for _, following in interface.state_pairs(model)]
        context.original_outputs = list(map(walk.name, model.graph.outputs))
    boundary, outputs = Interface(model), {}
    for key, x in results.items():
        name = LOSS if key == "output" else f"acdc.{key}"
        outputs[key] = walk.name(boundary.add_output(x.value, name, x.fact.type, ir.Shape([])))
    report.loss |= outputs if options.evaluated else {"output": outputs["output"]}
    context.loss = AddedLoss(outputs["output"], outputs.get("terms"), *compared)
    context.is_edited = True


def builder_for(model: ir.Model) -> Builder:
    """Prepares the model for a loss, in place, and returns a builder for it."""
    functions.inline(model)
    opsets.require(model, _OPSET)
    stores.gather(model)  # which shows the logits inside a linear model
    op = Builder(model)
    op.scope = "loss"
    return op


def with_class_axis(model: ir.Model, kind: Loss, y: str, fitting: Collection[int]) -> Loss:
    """Returns the loss with its class axis. `fitting` are the axes that the targets allow."""
    return _with_axis(builder_for(model.clone()), kind, y, fitting)[1]


def _with_axis(
    op: Builder, kind: Loss, name: str, fitting: Collection[int] = ()
) -> tuple[Expr, Loss]:
    """The prediction, and its loss with the axis of the classes settled."""
    y = op(Values(op.model).target(name))
    if y.dtype is None or not y.dtype.is_floating_point():
        raise Error(f"--loss needs {y.value.name!r} to be a float tensor.")
    if not isinstance(kind, CrossEntropy):
        return y, kind
    if y.fact.shape is not None and y.rank < 1 + kind.shift:
        wanted = "an axis of positions and one" if kind.shift else "an axis"
        raise Error(f"this loss needs {y.value.name!r} to have {wanted} of classes.")
    usual = [-1] if kind.shift else []  # a language model's positions come first
    axis = predictions.class_axis(op, y, kind.class_axis, fitting or usual)
    return y, replace(kind, class_axis=axis)


def _add_target(op: Builder, y: Expr, kind: Loss) -> Expr:
    declared = op.shapes.declaration(y.value)
    sizes = None if declared is None else kind.target_sizes(list(declared))
    return _add_input(op, TARGET, kind.target_type or y.dtype, sizes)


def _built_in(op: Builder, context: Context, y: Expr, fed: Expr, kind: Loss) -> dict[str, Expr]:
    report, sizes = context.report, list(fed.value.shape or ())
    report.class_axis = kind.class_axis if isinstance(kind, CrossEntropy) else None
    # onnxruntime does not compare open sizes, and a smaller target would silently broadcast.
    target = idioms.reshape(op, fed, kind.target_shape(op, y))
    if found := predictions.logits(op, y, kind.squashing):
        context.warn(f"{y.value.name!r} is a {found.maker}'s result, so the loss takes its input.")
    logits = idioms.widened(op, found.value if found else y)
    values, counts, fault = kind.terms(op, logits, target)
    if kind.sample_weights:
        weights = _add_input(op, SAMPLE_WEIGHT, ir.DataType.FLOAT, sizes[:1] if sizes else [None])
        report.batch_inputs = {SAMPLE_WEIGHT: walk.name(weights.value)}
        column = [idioms.extent(op, values, 0), *[1] * (values.rank - 1)]
        weights = idioms.reshape(op, idioms.cast(op, weights, values), column)
        counts = idioms.expand_like(op, weights, values) if counts is None else counts * weights
        values *= weights
    if counts is None:
        mean, count = op.ReduceMean(values, keepdims=0), idioms.cast(op, op.Size(values), values)
    else:
        count = op.ReduceSum(counts, keepdims=0)
        mean = op.ReduceSum(values, keepdims=0) / op.Where(count > 0, count, 1)
    results = {"output": mean if fault is None else mean + fault, "terms": count}
    if not context.options.evaluated:
        return results
    if (hits := kind.hits(op, logits, target)) is not None:
        results |= _counted(op, hits)
    if len(logits.fact.shape or ()) in (1, 2, 3) and not kind.predicts_next_token:
        results |= _spread(op, unit(op, pooled(op, logits)) if kind.compares_rows else logits)
    return results


def _spread(op: Builder, y: Expr) -> dict[str, Expr]:
    """How much the predictions vary over the rows or the tokens, and how large they are."""
    axes = list(range(max(y.rank - 1, 1)))
    deviations = y - op.ReduceMean(y, axes)
    return {
        "variance": op.ReduceMean(deviations * deviations, keepdims=0),
        "power": op.ReduceMean(y * y, keepdims=0),
    }


def _counted(op: Builder, hits: Hits) -> dict[str, Expr]:
    right, counted = hits

    def total(flags: Expr) -> Expr:
        return op.ReduceSum(idioms.cast(op, flags, ir.DataType.FLOAT), keepdims=0)

    if counted is None:
        return {"right": total(right), "counted": op.Size(right)}
    return {"right": total(op.And(right, counted)), "counted": total(counted)}


def _add_input(
    op: Builder,
    name: str,
    dtype: ir.DataType | None,
    sizes: Sequence[int | ir.SymbolicDim | None] | None,
) -> Expr:
    assert dtype is not None
    fed = ir.Value(type=ir.TensorType(dtype), shape=None if sizes is None else ir.Shape(sizes))
    Interface(op.model).add_input(fed, name)
    return op(fed)
