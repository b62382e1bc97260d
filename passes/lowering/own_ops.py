"""Lowers Assert and StopGradient to plain ONNX, and lifts them back."""

import json

import numpy as np
import onnx_ir as ir

from acdc.ir import edges, edits, marks, walk
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.idioms import INT64
from acdc.ir.errors import Error
from acdc.ir.marks import Role
from acdc.ir.ops import describe, key_of
from acdc.ir.schemas import ACDC, ALL_REDUCE
from acdc.passes.lowering.tokens import scaffold

ASSERTION = "acdc.assertion"
"""The metadata in which a lowered Assert keeps its own name and message."""


def lower_own_op(op: Builder, node: ir.Node) -> None:
    if node.op_type == "Assert":
        _lower_assert(op, node)
    elif node.op_type == "StopGradient":
        node.domain, node.op_type, node.version = "", "Identity", None
        marks.mark(node, Role.STOP_GRADIENT)
    elif key_of(node) == ALL_REDUCE:
        raise Error(f"{describe(node)} has no plain ONNX form: `acdc train` adds and runs its own.")
    else:
        raise Error(
            f"{describe(node)} is no plain ONNX. Run the pass resource_serialization on it."
        )


def _lower_assert(op: Builder, node: ir.Node) -> None:
    """Lowers an Assert to a Reshape, to one element, of a vector that is empty if it fails.

    Every provider checks that on the host, while a GPU's lookups check no bounds. The error quotes
    the node's name.
    """
    op.scope = scope_of(node)
    condition = op(node.inputs[0])
    if condition.fact.type is not None and condition.dtype != ir.DataType.BOOL:
        raise Error(f"{describe(node)} needs a condition of type bool. Compare or Cast first.")
    false = op.ReduceSum(op.Reshape(op.Cast(op.Not(condition), to=INT64), [-1]))
    rest = op.Slice(np.zeros(1, np.float32), false, [1])
    # With one axis, onnxslim would take it for idle.
    *helpers, check = op.insert_before(node, op.Reshape(rest, [1, 1]))
    scaffold(helpers)
    marks.mark(check, Role.ASSERT)
    message = walk.attribute(node, "message")
    check.name = f"Assert failed: {message or op.scope}"
    check.metadata_props[ASSERTION] = json.dumps([node.name or "", message], ensure_ascii=False)
    edges.inherit(node, check)
    edits.remove([node])


def lift_own_op(node: ir.Node) -> None:
    """Restores a lowered Assert or StopGradient. The gates before it must be gone already."""
    if marks.role(node) == Role.STOP_GRADIENT:
        node.domain, node.op_type, node.version = ACDC, "StopGradient", 1
        marks.unmark(node)
        return
    helper = node  # or the Gather that earlier versions wrote
    while helper.op_type != "Not":
        makers = (value.producer() for value in walk.inputs(helper))
        helper = next(maker for maker in makers if maker and maker.op_type != "Constant")
    (condition,) = walk.inputs(helper)
    name, message = json.loads(node.metadata_props[ASSERTION])
    attributes = {} if message is None else {"message": message}
    lifted = ir.node(
        "Assert", [condition], attributes, domain=ACDC, num_outputs=0, version=1, name=name
    )
    edits.swap(node, lifted, ())
