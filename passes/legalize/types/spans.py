"""The least and the greatest value of tensors that are proven to hold whole numbers."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import exporters, families, walk
from acdc.ir.shapes import Shapes
from acdc.passes.optimize.constants import readable

_PICKING = families.MOVING | {"Cast", "Max", "Min", "ReduceMax", "ReduceMin", "Where"}
_ADD_ZEROS = ("CenterCropPad", "Pad", "Trilu")
_DEPTH = 24


class Span(NamedTuple):
    low: float
    high: float

    @staticmethod
    def around(*numbers: float) -> "Span":
        return Span(min(numbers), max(numbers))

    def fits(self, dtype: ir.DataType) -> bool:
        return int(dtype.min) <= self.low and self.high <= int(dtype.max)


class Spans:
    def __init__(self, shapes: Shapes, trusts_names: bool = False) -> None:
        """If it `trusts_names`, an input of integers that is called a mask holds 0 and 1."""
        self._shapes, self._trusts_names = shapes, trusts_names
        self._known: dict[ir.Value, Span | None] = {}

    def of(self, value: ir.Value, depth: int = _DEPTH) -> Span | None:
        if value not in self._known:
            dtype, found = self._shapes[value].dtype, self.unwrapped(value, depth)
            if dtype == ir.DataType.BOOL:
                found = Span(0, 1)
            elif dtype and dtype.is_integer() and not (found and found.fits(dtype)):
                found = Span(int(dtype.min), int(dtype.max))
            self._known[value] = found
        return self._known[value]

    def unwrapped(self, value: ir.Value, depth: int = _DEPTH) -> Span | None:
        """The span that a value's node would give in a type without limits."""
        dtype, node = self._shapes[value].dtype, value.producer()
        if (tensor := readable(value)) is not None:
            return _of_tensor(tensor)
        if node is None:
            is_mask = self._trusts_names and exporters.names_mask(walk.name(value))
            return Span(0, 1) if is_mask and dtype and dtype.is_integer() else None
        if node.domain or not depth:
            return None
        if node.op_type == "ConstantOfShape":
            return _of_tensor(fill) if (fill := walk.attribute(node, "value")) else Span(0, 0)
        if node.op_type not in (*_PICKING, "Add", "Mul", "Neg", "Sub"):
            return None
        alike = [v for v in walk.inputs(node) if self._shapes[v].dtype == dtype]
        given = [self.of(v, depth - 1) for v in alike or walk.inputs(node)]
        spans = [span for span in given if span is not None]
        return _of_op(node.op_type, spans) if len(spans) == len(given) else None


def _of_tensor(tensor: ir.TensorProtocol) -> Span | None:
    array = tensor.numpy().astype(np.float64)
    if not array.size or not np.isfinite(array).all() or (array != np.floor(array)).any():
        return None
    return Span(math.floor(array.min()), math.ceil(array.max()))


def _of_op(op_type: str, spans: list[Span]) -> Span:
    match op_type, spans:
        case "Add", [a, b]:
            return Span(a.low + b.low, a.high + b.high)
        case "Sub", [a, b]:
            return Span(a.low - b.high, a.high - b.low)
        case "Mul", [a, b]:
            return Span.around(*(m * n for m in a for n in b))
        case "Neg", [a]:
            return Span(-a.high, -a.low)
    return Span.around(*(end for span in spans for end in span), *[0] * (op_type in _ADD_ZEROS))
