"""The elements of small tensors, followed through the arithmetic that exporters do on shapes."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir.constants import CONTENTS_LIMIT
from acdc.ir.shapes.facts import Fact
from acdc.ir.shapes.rules import reverses
from acdc.ir.shapes.sizes import Monomial, Symbols, product, quotient
from acdc.ir.walk import attribute

Contents = NDArray[np.object_]

_VIEWS = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}
_EXACT = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Equal": operator.eq}
_INT64 = range(-(2**63), 2**63)


def evaluate(
    symbols: Symbols, node: ir.Node, inputs: Sequence[Fact | None], result: Fact
) -> Contents | None:
    """The contents of a standard node's first output, whose type and shape are `result`."""
    shape = result.static_shape
    if shape is None or math.prod(shape) > CONTENTS_LIMIT or not inputs or inputs[0] is None:
        return None
    items = _items(symbols, node, inputs[0], inputs, result)
    return None if items is None else np.array(items, object).reshape(shape)


def _elements(fact: Fact | None) -> Contents | None:
    if fact is None or fact.contents is not None:
        return None if fact is None else fact.contents
    shape = fact.static_shape
    return None if shape is None or math.prod(shape) > CONTENTS_LIMIT else np.full(shape, None)


def _items(
    symbols: Symbols, node: ir.Node, x: Fact, inputs: Sequence[Fact | None], result: Fact
) -> Any:
    op_type = node.op_type
    if op_type == "Shape" and x.shape is not None:
        return x.shape[attribute(node, "start") : attribute(node, "end")]
    if op_type == "Size" and x.shape is not None:
        return product(x.shape)
    if op_type == "ConstantOfShape":
        fill = attribute(node, "value")
        return np.full(result.static_shape or (), 0.0 if fill is None else fill.numpy().item())
    if all(fact is None or fact.contents is None for fact in inputs):
        return None
    if op_type in _VIEWS or (op_type in ("Cast", "CastLike") and x.dtype == result.dtype):
        return x.contents
    if op_type in ("Cast", "CastLike") and x.constant is not None and result.dtype is not None:
        widens = (
            np.can_cast(x.constant.dtype, result.dtype.numpy()) and not result.dtype.is_string()
        )
        return x.constant.astype(result.dtype.numpy()) if widens else None
    arrays = [array for fact in inputs if (array := _elements(fact)) is not None]
    if len(arrays) != sum(fact is not None for fact in inputs):
        return None
    if op_type == "Concat":
        return np.concatenate(arrays, attribute(node, "axis"))
    if op_type == "Gather" and inputs[1] is not None and inputs[1].constant is not None:
        return np.take(arrays[0], inputs[1].constant, attribute(node, "axis", 0))
    if op_type == "Transpose":
        return arrays[0].transpose(attribute(node, "perm"))
    if op_type == "Slice" and len(arrays) == 5:
        start, end, axis, step = (array.item() for array in arrays[1:])
        if reverses(start, end, step) and isinstance(axis, int):  # how exporters reorder pads
            return np.flip(arrays[0], axis)
    if op_type == "Slice" and arrays[0].ndim == 1 and len(arrays) > 2:
        start, end = arrays[1].item(), arrays[2].item()
        step = arrays[-1].item() if len(inputs) == 5 and inputs[4] else 1
        plain = isinstance(start, int) and isinstance(end, int) and step == 1
        return arrays[0][start:end] if plain else None
    if op_type == "Where":
        return np.frompyfunc(lambda c, a, b: None if c is None else a if c else b, 3, 1)(*arrays)
    if op_type in (*_EXACT, "Div", "Mod") and x.dtype == ir.DataType.INT64:
        return np.frompyfunc(lambda a, b: _arithmetic(symbols, op_type, a, b), 2, 1)(*arrays)
    return None


def _arithmetic(symbols: Symbols, op_type: str, a: Any, b: Any) -> Any:
    if a is None or b is None:
        return None
    if op_type in _EXACT and not isinstance(a, Monomial) and not isinstance(b, Monomial):
        exact = _EXACT[op_type](a, b)
        return exact if exact in _INT64 else None
    if any(not isinstance(n, Monomial) and n < 0 for n in (a, b)):
        return False if op_type == "Equal" else None
    match op_type:
        case "Add":
            return symbols.sum([a, b])
        case "Mul":
            return product([a, b])
        case "Div":
            return quotient(a, b)
        case "Mod":
            return a % b if isinstance(a, int) and isinstance(b, int) else None
    return True if op_type == "Equal" and a == b else None
