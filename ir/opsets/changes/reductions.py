"""How Softmax and the other ops that work along an axis changed."""

from typing import Any

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.ir.opsets.draft import NodeDraft
from acdc.ir.opsets.registry import Rule, around, around_each, down, up

_REDUCTIONS = tuple(
    f"Reduce{kind}"
    for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
)
"""The reductions that take their axes as an input since opset 18. ReduceSum does since 13."""


_BOOL = ir.DataType.BOOL


@up("Softmax", "LogSoftmax", "Hardmax")
def _raise_softmax(op: Builder, node: ir.Node) -> None:
    x, axis = op(node.inputs[0]), walk.attribute(node, "axis", 1)
    if axis == -1 or (x.fact.shape is not None and axis == x.rank - 1):
        node.attributes["axis"] = ir.AttrInt64("axis", axis)
    else:  # the old op works on all axes from `axis` on
        flat = op[node.op_type](op.Flatten(x, axis=axis), axis=1)
        op.replace(node, op.Reshape(flat, op.Shape(x)))


@down("Softmax", "LogSoftmax", "Hardmax")
def _lower_softmax(draft: NodeDraft) -> None:
    """Accepts only the last axis, since the old op works on all axes from `axis` on."""
    axis = draft.get("axis")
    if axis != -1 and axis != len(draft.sizes()) - 1:
        raise Error("its axis is not the last")
    shape = draft.inputs[0].shape
    draft.set("axis", len(shape) - 1 if shape else -1)


@around_each("Softmax", "LogSoftmax", "Hardmax")
def _softmax(op_type: str) -> Rule:
    def on_the_last_axis(op: Builder, x: Expr, *, axis: int) -> Results:
        y = op[op_type](idioms.swap_axes(op, x, axis, -1), axis=-1)
        return idioms.swap_axes(op, y, axis, -1)

    return on_the_last_axis


@around_each("ArgMax", "ArgMin")
def _last_index(op_type: str) -> Rule:
    def from_the_end(
        op: Builder, x: Expr, *, axis: int, keepdims: int, select_last_index: int
    ) -> Results:
        if not select_last_index:
            raise Error("that only does away with `select_last_index`")
        first = op[op_type](idioms.flip(op, x, axis), axis=axis, keepdims=keepdims)
        return op.Gather(op.Shape(x), axis) - 1 - first

    return from_the_end


@down("ReduceSum", at=13)
@down(*_REDUCTIONS, at=18)
def _lower_reduction(draft: NodeDraft) -> None:
    if 1 in draft.inputs and draft.inputs[1].shape == (0,):
        del draft.inputs[1]
    if 1 in draft.inputs:
        draft.drop("noop_with_empty_axes")


@around_each("ReduceSum", *_REDUCTIONS)
def _reduction(op_type: str) -> Rule:
    def plain_reduction(
        op: Builder, x: Expr, axes: Expr | None = None, *, keepdims: int, noop_with_empty_axes: int
    ) -> Results:
        chosen = [] if axes is None or axes.fact.shape == (0,) else idioms.integers(axes, "axes")
        numbers = op.Cast(x, to=ir.DataType.INT32) if x.dtype == _BOOL else x
        if noop_with_empty_axes and not chosen:  # each element is reduced by itself
            y = op[op_type](op.Unsqueeze(numbers, [0]), [0], keepdims=0)
        else:
            y = op[op_type](numbers, chosen or None, keepdims=keepdims)
        return y > 0 if x.dtype == _BOOL else y

    return plain_reduction


@around("CumSum")
def in_float32(op: Builder, x: Expr, axis: Expr, **settings: Any) -> Results:
    return idioms.cast(op, op.CumSum(idioms.widened(op, x), axis, **settings), x)
