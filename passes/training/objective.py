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
from acdc.passes.config.options import Options
from acdc.passes.context import AddedLoss, Context
from acdc.passes.gradients.selection import Values
from acdc.passes.training import losses, predictions
from acdc.passes.weights import stores

SAMPLE_WEIGHT = "sample_weight"
_OPSET = 13


def loss(model: ir.Model, context: Context) -> None:
    options, report, op = context.options, context.report, _prepared(model)
    report.loss = {"kind": str(options.loss)}
    if (kind := losses.chosen(options)) is None:
        mean, terms = _traced(op, context), None
    else:
        mean, terms = _built_in(op, context, *_posed(op, kind, options))
    if not (options.evaluated or options.replicated):
        terms = None
    op.append(model.graph, mean, *([] if terms is None else [terms]))
    if context.wants_loss_alone or options.loss_alone:
        model.graph.outputs[:] = [following for _, following in interface.state_pairs(model)]
        context.original_outputs = list(map(walk.name, model.graph.outputs))
    boundary = Interface(model)
    output = boundary.add_output(mean.value, "loss", mean.fact.type, ir.Shape([]))
    report.loss["output"] = walk.name(output)
    if options.evaluated and terms is not None:
        exposed = boundary.add_output(terms.value, "loss_terms", terms.fact.type, ir.Shape([]))
        report.loss["terms"] = walk.name(exposed)
    context.loss = AddedLoss(walk.name(output), None if terms is None else terms.value)
    context.is_edited = True


def class_axis(model: ir.Model, options: Options, fitting: Collection[int]) -> int:
    """`fitting` are the axes that the targets' shape allows. The model is changed."""
    kind = losses.chosen(options)
    assert kind is not None
    _, kind = _posed(_prepared(model), kind, options, fitting)
    assert isinstance(kind, losses.OfClasses)
    return kind.class_axis


def _prepared(model: ir.Model) -> Builder:
    functions.inline(model)
    opsets.require(model, _OPSET)
    stores.gather(model)  # which shows the logits inside a linear model
    op = Builder(model)
    op.scope = "loss"
    return op


def _traced(op: Builder, context: Context) -> Expr:
    options = context.options
    assert options.traced_loss is not None
    if options.sample_weights:
        raise Error("a loss function weighs the rows itself. Leave --sample-weights out.")
    mean, context.report.batch_inputs = options.traced_loss(op.model, options.batch or {})
    return op(mean)


def _posed(
    op: Builder, kind: losses.Loss, options: Options, fitting: Collection[int] = ()
) -> tuple[Expr, losses.Loss]:
    """The prediction, and its loss with the axis of the classes settled."""
    y = op(Values(op.model).target(options.grad[0]))
    if y.dtype is None or not y.dtype.is_floating_point():
        raise Error(f"--loss needs {y.value.name!r} to be a float tensor.")
    if not isinstance(kind, losses.OfClasses):
        return y, kind
    if y.fact.shape is not None and y.rank < 1 + options.shift:
        wanted = "an axis of positions and one" if options.shift else "an axis"
        raise Error(f"this loss needs {y.value.name!r} to have {wanted} of classes.")
    usual = [-1] if options.shift else []  # a language model's positions come first
    axis = predictions.class_axis(op, y, options.class_axis, fitting or usual)
    return y, replace(kind, class_axis=axis)


def _built_in(op: Builder, context: Context, y: Expr, kind: losses.Loss) -> tuple[Expr, Expr]:
    """The mean, and its divisor."""
    report, declared = context.report, op.shapes.declaration(y.value)
    sizes = None if declared is None else kind.target_sizes(list(declared))
    fed = _add_input(op, "target", kind.target_type or y.dtype, sizes)
    report.loss["target"] = walk.name(fed.value)
    report.class_axis = kind.class_axis if isinstance(kind, losses.OfClasses) else None
    # onnxruntime does not compare open sizes, and a smaller target would silently broadcast.
    target = idioms.reshape(op, fed, kind.target_shape(op, y))
    if found := predictions.logits(op, y, kind.squashing):
        context.warn(f"{y.value.name!r} is a {found.maker}'s result, so the loss takes its input.")
    values, counts, fault = kind.terms(op, idioms.widened(op, found.value if found else y), target)
    if context.options.sample_weights:
        weights = _add_input(op, SAMPLE_WEIGHT, ir.DataType.FLOAT, sizes[:1] if sizes else [None])
        report.batch_inputs = {SAMPLE_WEIGHT: walk.name(weights.value)}
        column = [idioms.extent(op, values, 0), *[1] * (values.rank - 1)]
        weights = idioms.reshape(op, idioms.cast(op, weights, values), column)
        counts = idioms.expand_like(op, weights, values) if counts is None else counts * weights
        values *= weights
    if counts is None:
        return op.ReduceMean(values, keepdims=0), idioms.cast(op, op.Size(values), values)
    count = op.ReduceSum(counts, keepdims=0)
    mean = op.ReduceSum(values, keepdims=0) / op.Where(count > 0, count, 1)
    return mean if fault is None else mean + fault, count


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
