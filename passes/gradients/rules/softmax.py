"""Gradients of Softmax and LogSoftmax.

A fully masked row comes out as NaN, and models drop it with a Where. Its gradient is then zero,
where the NaN would spread to every weight below.
"""

from acdc.ir import walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.ops import key_of
from acdc.passes.gradients.registry import Gradients
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.gradients.untaken import Masked


@vjp("Softmax")
def softmax(op: Builder, g: Expr, y: Expr, x: Expr, *, axis: int) -> Gradients:
    cleaned = _cleaned_by_the_model(op, y)
    if cleaned is None:
        y = _without_dropped_rows(op, y, g, axis)
    else:  # its zeros do what the Where's own gradient would, and faster
        y, g = cleaned, _before_where(op, g, cleaned)
    return y * (g - op.ReduceSum(op.Mul(g, y), [axis]))


@vjp("LogSoftmax")
def log_softmax(op: Builder, g: Expr, y: Expr, x: Expr, *, axis: int) -> Gradients:
    return g - op.Exp(_without_dropped_rows(op, y, g, axis)) * op.ReduceSum(g, [axis])


def _without_dropped_rows(op: Builder, y: Expr, g: Expr, axis: int) -> Expr:
    """`y` with zeros in the rows that are NaN and that no Where takes."""
    if not isinstance(g, Masked):
        return y
    is_nan, is_dropped = op.IsNaN(op.ReduceSum(y, [axis])), op.Equal(op.ReduceL1(g, [axis]), 0)
    return op.Where(op.And(is_nan, is_dropped), 0, y)


def _before_where(op: Builder, g: Expr, cleaned: Expr) -> Expr:
    back, forth = g.value.producer(), cleaned.value.producer()
    if back and forth and key_of(back) == ("", "Where") and back.inputs[0] is forth.inputs[0]:
        return op(back.inputs[2])
    return g


def _cleaned_by_the_model(op: Builder, y: Expr) -> Expr | None:
    """`Where(IsNaN(y), 0, y)`, if that is all that uses `y`, as in PyTorch's attention."""
    users = {key_of(node): node for node in y.value.consumers()}
    if len(y.value.consumers()) != 2 or users.keys() != {("", "IsNaN"), ("", "Where")}:
        return None
    select = users["", "Where"]
    condition, fill, kept = map(op, walk.inputs(select))
    cleaned = op(select.outputs[0])
    is_zero = fill.constant is not None and not fill.constant.any()
    tests_y = condition.value.producer() is users["", "IsNaN"] and kept.value is y.value
    return cleaned if is_zero and tests_y and idioms.same_shape(cleaned, y) else None
