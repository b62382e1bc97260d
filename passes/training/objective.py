"""Adds the input `target` and the output `loss`, which becomes what is differentiated."""

import onnx_ir as ir

from acdc.ir import functions, opsets, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.interface import Interface
from acdc.ir.ops import key_of
from acdc.passes.context import AddedLoss, Context
from acdc.passes.gradients.selection import Values
from acdc.passes.training import losses

_OPSET = 13


def loss(model: ir.Model, context: Context) -> None:
    options = context.options
    kind = losses.chosen(options)
    functions.inline(model)
    opsets.require(model, _OPSET)
    op, boundary = Builder(model), Interface(model)
    op.scope = "loss"
    y = op(Values(model.graph).named(options.grad[0], "--grad"))
    if y.dtype is None or not y.dtype.is_floating_point():
        raise Error(f"--loss needs {y.value.name!r} to be a float tensor.")
    kind.check_rank(y)
    sizes = kind.target_sizes(list(op.shapes.declaration(y.value) or ()))
    fed = ir.val("", kind.target_type or y.dtype, ir.Shape(sizes))
    target_name = boundary.add_input(fed, "target")
    # onnxruntime does not compare open sizes, and a smaller target would silently broadcast.
    target = kind.aligned(op, idioms.reshape(op, op(fed), kind.target_sizes(idioms.extents(op, y))))
    mean = kind.mean(op, _before(op, y, kind.squashing, context), target)
    op.append(model.graph, mean)
    output = boundary.add_output(mean.value, "loss", mean.fact.type, ir.Shape([]))
    context.loss = AddedLoss(target_name, walk.name(output))
    context.report.loss = {"kind": str(options.loss), **context.loss._asdict()}


def _before(op: Builder, y: Expr, squashing: str | None, context: Context) -> Expr:
    """The logits, also where the model has turned them into probabilities."""
    node = y.value.producer()
    if node is not None and key_of(node) == ("", squashing):  # noqa: SIM102
        if walk.attribute(node, "axis", -1) in (-1, y.rank - 1):
            context.warn(
                f"{y.value.name!r} is a {squashing}'s result, so the loss takes its input."
            )
            y = op(node.inputs[0])
    return idioms.widened(op, y)
