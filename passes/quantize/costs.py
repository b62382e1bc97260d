"""About how long a node takes in each scheme, counted in multiplications of floats.

The figures are fixed, so that the same model and examples give the same choice on every machine.
They lie between those of CPUs with VNNI and without it.
"""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from acdc.ir import families, walk
from acdc.ir.arithmetic import counts_products, operations
from acdc.ir.shapes import Shapes
from acdc.passes.quantize.eligibility import CLAMPS
from acdc.passes.quantize.layers import Kind, Layer
from acdc.passes.quantize.schemes import Arithmetic, Kernels

_PASS = 10
"""The cost of reading and writing one element."""
_READING = 4
"""The cost of reading one weight, which bounds a product with few rows."""
_INTEGER, _HALF = 0.4, 0.5
_SHORT_SUM = 32
"""The terms that a CPU's integer kernel needs to gain anything."""
_HEAVY = ("Conv", "MatMul", "Gemm", "LSTM", "GRU", "RNN")


class Costs:
    def __init__(
        self, model: ir.Model, seen: Mapping[str, Sequence[int]], kernels: Kernels
    ) -> None:
        """Takes `seen`, which has the shape of each value in a run."""
        self._shapes, self._seen, self._kernels = Shapes(model), seen, kernels

    def border(self, value: ir.Value) -> float:
        """The cost of narrowing or widening a value. With codes, a CPU also changes the layout."""
        return self._size(value) * _PASS * (1 if self._kernels.type == "float16" else 2)

    def of(self, node: ir.Node, arithmetic: Arithmetic, layer: Layer | None = None) -> float:
        if walk.bodies(node) or not any(value.name in self._seen for value in node.outputs):
            return 0
        work = operations(node, self._shapes, self._seen)
        if layer is None or layer.kind in (Kind.TABLE, Kind.OTHER):
            is_heavy = counts_products(node) or any(name in node.op_type for name in _HEAVY)
            is_free = node.op_type in (*CLAMPS, *families.VIEWS)
            time = work * (1 if is_heavy else 0 if is_free else _PASS)
            return time * {Arithmetic.FLOAT16: _HALF, Arithmetic.STATIC: 0.8}.get(arithmetic, 1)
        x, y = self._size(walk.inputs(node)[0]), self._size(node.outputs[0])
        time = work + _READING * self._size(layer.stored) + _PASS * y
        if arithmetic in (Arithmetic.FLOAT32, Arithmetic.FLOAT16):
            return time * (_HALF if arithmetic == Arithmetic.FLOAT16 else 1)
        is_short = work <= _SHORT_SUM * y and self._kernels.is_cpu
        passes = {Arithmetic.DYNAMIC: 1.5 * x, Arithmetic.BY_ROWS: 5 * x + y}.get(arithmetic, 0)
        return time * (1.1 if is_short else _INTEGER) + _PASS * (passes + y / 2)

    def _size(self, value: ir.Value) -> int:
        return math.prod(self._seen.get(walk.name(value), self._shapes[value].static_shape or ()))
