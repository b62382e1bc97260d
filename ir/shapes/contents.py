"""The elements of small tensors, followed through the arithmetic that exporters do on shapes."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import evaluation
from acdc.ir.constants import CONTENTS_LIMIT
from acdc.ir.schemas import Schema
from acdc.ir.shapes.facts import Fact
from acdc.ir.shapes.rules import reverses
from acdc.ir.shapes.sizes import Monomial, Symbols, product, quotient
from acdc.ir.walk import attribute

Contents = NDArray[np.object_]

_VIEWS = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}
_EXACT = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Equal": operator.eq}
_SIZE_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
"""The types of sizes. A model that keeps them in int32 works only where they fit."""
_COMPUTED = {
    *("Abs", "Add", "Ceil", "Clip", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Neg", "Pow"),
    *("Reciprocal", "Relu", "Round", "Sign", "Sqrt", "Sub", "Sum", "Cast", "CastLike"),
    *("And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or", "Xor"),
    *("CumSum", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"),
    *("Expand", "Pad", "Range", "ScatterElements", "ScatterND", "Slice", "Split", "Tile"),
}
"""The ops that exporters apply to sizes, which onnxruntime evaluates on constants."""


def evaluate(
    symbols: Symbols, node: ir.Node, inputs: Sequence[Fact | None], result: Fact
) -> Contents | None:
    """The contents of a standard node's first output, whose type and shape are `result`."""
    shape = result.static_shape
    if shape is None or math.prod(shape) > CONTENTS_LIMIT or not inputs or inputs[0] is None:
        return None
    items = _items(symbols, node, inputs[0], inputs, result)
    return None if items is None else np.array(items, object).reshape(shape)


def computed(
    node: ir.Node, schema: Schema | None, inputs: Sequence[Fact | None], results: list[Fact]
) -> list[Fact]:
    """Adds the contents to a node's results, if they are small and all inputs are constants."""
    if schema is None or node.op_type not in _COMPUTED:
        return results
    if any(fact is not None and fact.contents is None for fact in inputs):
        return results
    arrays = [None if fact is None else fact.constant for fact in inputs]
    shapes = [result.static_shape for result in results]
    if any(shape is None or math.prod(shape) > CONTENTS_LIMIT for shape in shapes):
        return results
    if any(x is None and fact is not None for x, fact in zip(arrays, inputs, strict=True)):
        return results
    found = evaluation.evaluate(node, schema, arrays) or [None] * len(results)
    return [
        fact if y is None else Fact(fact.type, y.shape, y.astype(object))
        for fact, y in zip(results, found, strict=True)
    ]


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
    if op_type == "Cast" and x.dtype in _SIZE_TYPES and result.dtype in _SIZE_TYPES:
        return np.frompyfunc(partial(_within, result), 1, 1)(x.contents)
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
    if op_type in (*_EXACT, "Div", "Mod") and x.dtype in _SIZE_TYPES:
        return np.frompyfunc(lambda *ab: _within(x, _arithmetic(symbols, op_type, *ab)), 2, 1)(
            *arrays
        )
    if op_type == "ReduceProd" and x.dtype in _SIZE_TYPES and result.static_shape in ((), (1,)):
        factors = arrays[0].ravel().tolist()
        is_size = [isinstance(n, Monomial) or (n is not None and n >= 0) for n in factors]
        return _within(x, product(factors)) if all(is_size) else None
    return None


def _within(like: Fact, item: Any) -> Any:
    assert like.dtype is not None
    return None if isinstance(item, int) and not like.dtype.min <= item <= like.dtype.max else item


def _arithmetic(symbols: Symbols, op_type: str, a: Any, b: Any) -> Any:
    if a is None or b is None:
        return None
    if op_type in _EXACT and not isinstance(a, Monomial) and not isinstance(b, Monomial):
        return _EXACT[op_type](a, b)
    if any(not isinstance(n, Monomial) and n < 0 for n in (a, b)):
        return False if op_type == "Equal" else None
    match op_type:
        case "Add":
            return symbols.sum([a, b])
        case "Sub":
            return symbols.difference(a, b)
        case "Mul":
            return product([a, b])
        case "Div":
            return quotient(a, b)
        case "Mod":
            return a % b if isinstance(a, int) and isinstance(b, int) else None
    return True if op_type == "Equal" and a == b else None
