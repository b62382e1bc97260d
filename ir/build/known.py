"""Computes the value of a tensor that depends on no input, even if it is too large for a Fact."""

import math

import numpy as np
import onnx_ir as ir

from acdc.ir import evaluation, families, schemas
from acdc.ir.build.expr import Expr
from acdc.ir.constants import Unread, stored_tensor
from acdc.ir.evaluation import Array
from acdc.ir.shapes import Shapes
from acdc.ir.variables import is_state_op

_OPS = families.MOVING | families.ELEMENTWISE | families.CHOOSING
_OPS |= {"ConstantOfShape", "Range", "ReduceSum", "ScatterElements"}
_DEPTH, _ELEMENTS = 100, 2**26


def known_array(x: Expr) -> Array | None:
    return _known(x._op.shapes, x.value, {}, _DEPTH)


def _known(
    shapes: Shapes, value: ir.Value, found: dict[ir.Value, Array | None], depth: int
) -> Array | None:
    fact, node = shapes[value], value.producer()
    if value in found or fact.constant is not None:
        return found.get(value, fact.constant)
    if (tensor := stored_tensor(value)) is not None:
        is_fixed = not isinstance(tensor, Unread) and not any(map(is_state_op, value.consumers()))
        return np.asarray(tensor.numpy()) if is_fixed else None
    if node is None or node.domain or node.op_type not in _OPS or not depth:
        return None
    schema, inputs = schemas.of(node, shapes.model.opset_imports), []
    if schema is None or fact.static_shape is None or math.prod(fact.static_shape) > _ELEMENTS:
        return None
    for operand in node.inputs:
        inputs.append(None if operand is None else _known(shapes, operand, found, depth - 1))
        if operand is not None and inputs[-1] is None:
            return None
    results = evaluation.evaluate(node, schema, inputs)
    return found.setdefault(value, results[value.index() or 0] if results else None)
