"""Which floats are proven to be finite: those made from integers and constants, as masks are."""

import math

import numpy as np
import onnx_ir as ir

from acdc.ir import families, walk
from acdc.ir.shapes import Shapes
from acdc.passes.optimize.constants import readable

_KEEP_BOUNDS = families.MOVING | {"Abs", "Max", "Min", "Neg", "ReduceMax", "ReduceMin", "Relu"}
_DEPTH = 24
"""The most ops that are followed from a mask back to its integers."""


class Bounds:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self.known: dict[ir.Value, float] = {}

    def of(self, value: ir.Value, depth: int = _DEPTH) -> float:
        """A bound on the magnitude of a value's elements. It is infinite if one may be NaN."""
        if value not in self.known:
            dtype, found = (
                self._shapes[value].dtype,
                self._derive(value, depth) if depth else math.inf,
            )
            largest = float(dtype.max) if dtype and dtype.is_floating_point() else math.inf
            self.known[value] = found if found <= largest else math.inf
        return self.known[value]

    def _derive(self, value: ir.Value, depth: int) -> float:
        dtype, node = self._shapes[value].dtype, value.producer()
        if (tensor := readable(value)) is not None:
            return float(np.abs(tensor.numpy().astype(np.float64)).max(initial=0))
        if dtype is not None and (dtype.is_integer() or dtype == ir.DataType.BOOL):
            return 2.0**dtype.bitwidth
        if node is None or node.domain:
            return math.inf
        alike = (
            v for v in walk.inputs(node) if node.op_type == "Cast" or self._shapes[v].dtype == dtype
        )
        bounds = (self.of(v, depth - 1) for v in alike)
        if node.op_type in (*_KEEP_BOUNDS, "Cast"):
            return max(bounds, default=math.inf)
        if node.op_type in ("Add", "Sub"):
            return sum(bounds)
        return math.prod(bounds) if node.op_type == "Mul" else math.inf
