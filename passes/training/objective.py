"""Adds the input `target` and the output `loss`, which becomes what is differentiated."""

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from acdc.ir import functions, opsets, walk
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

_OPSET = 13


def loss(model: ir.Model, context: Context) -> None:
    options = context.options
    op, y, kind = posed(model, options)
    boundary, declared = Interface(model), op.shapes.declaration(y.value)
    sizes = None if declared is None else ir.Shape(kind.target_sizes(list(declared)))
    fed = ir.Value(type=ir.TensorType(kind.target_type or y.dtype), shape=sizes)  # type: ignore[arg-type]
    target_name = boundary.add_input(fed, "target")
    # onnxruntime does not compare open sizes, and a smaller target would silently broadcast.
    target = kind.aligned(op, idioms.reshape(op, op(fed), kind.target_shape(op, y)))
    if found := predictions.logits(op, y, kind.squashing):
        context.warn(f"{y.value.name!r} is a {found.maker}'s result, so the loss takes its input.")
    mean = kind.mean(op, idioms.widened(op, found.value if found else y), target)
    op.append(model.graph, mean)
    output = boundary.add_output(mean.value, "loss", mean.fact.type, ir.Shape([]))
    context.loss, context.is_edited = AddedLoss(target_name, walk.name(output)), True
    context.report.loss = {"kind": str(options.loss), **context.loss._asdict()}
    context.report.class_axis = kind.axis if kind.has_classes else None


def posed(
    model: ir.Model, options: Options, fitting: Collection[int] = ()
) -> tuple[Builder, Expr, losses.Loss]:
    """The prediction and its loss. `fitting` are the class axes that the targets' shape allows."""
    kind = losses.chosen(options)
    functions.inline(model)
    opsets.require(model, _OPSET)
    stores.gather(model)  # which shows the logits inside a linear model
    op = Builder(model)
    op.scope = "loss"
    y = op(Values(model).target(options.grad[0]))
    if y.dtype is None or not y.dtype.is_floating_point():
        raise Error(f"--loss needs {y.value.name!r} to be a float tensor.")
    kind.check_rank(y)
    if kind.has_classes:
        usual = [-1] if options.shift else []  # a language model's positions come first
        axis = predictions.class_axis(op, y, options.class_axis, fitting or usual)
        kind = replace(kind, axis=axis)
    return op, y, kind
