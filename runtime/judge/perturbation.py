"""Rounding errors put in on purpose, to see what a model makes of them: Monte Carlo arithmetic."""

from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import families
from acdc.ir.constants import CONTENTS_LIMIT
from acdc.runtime.judge.precision import FLOAT16

_EXACT = families.MOVING | families.CHOOSING | families.COMPARING | families.MEASURING
_ABSOLUTE = {
    *("BiasGelu", "Celu", "Cos", "Elu", "Erf", "FastGelu", "Gelu", "GRU", "Log", "LogSoftmax"),
    *("LSTM", "Mish", "QuickGelu", "RNN", "Selu", "Sigmoid", "Sin", "Sinh", "Softplus", "Swish"),
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Tan", "Tanh"),
}
"""The ops that kernels compute to an absolute error, so that small results have few digits."""
_TIPPED = 0.05
_PERIOD = 262_147  # a prime, so that no two rows get the same errors


class Perturbation:
    def __init__(self, varying: set[ir.Value], roundoff: float, seed: int) -> None:
        self._varying, self._roundoff = varying, roundoff
        self._random = np.random.default_rng(seed)

    def operand(self, node: ir.Node, value: ir.Value, x: Any) -> Any:
        """Perturbs an operand, unless it is a mask, an index or a setting of the op."""
        if not _is_float(x) or node.op_type in _EXACT or node.op_type == "Cast":
            return x
        is_setting = value not in self._varying and x.size <= CONTENTS_LIMIT
        if is_setting or self._varying.isdisjoint(node.outputs):
            return x
        return np.where(x == np.rint(x), x, x + x * self._errors(x)).astype(x.dtype, copy=False)

    def result(self, value: ir.Value, y: Any) -> Any:
        node = value.producer()
        if node and node.op_type == "QuantizeLinear" and value in self._varying:
            return self._tipped(y) if self._roundoff >= FLOAT16.roundoff else y
        if node is None or not _is_float(y) or value not in self._varying:
            return y
        if node.op_type in _ABSOLUTE:
            return np.asarray(y + self._errors(y), y.dtype)
        return np.asarray(y + y * self._errors(y), y.dtype) if node.op_type == "Exp" else y

    def _tipped(self, codes: NDArray[Any]) -> NDArray[Any]:
        """Moves some codes to their neighbours, as an NPU does, which rescales with few bits."""
        if codes.dtype.kind not in "iu":
            return codes
        draws, ends = self._random.uniform(-1, 1, codes.shape), np.iinfo(codes.dtype)
        is_tipped = (np.abs(draws) < _TIPPED) & (codes > ends.min) & (codes < ends.max)
        return np.asarray(codes + np.sign(draws) * is_tipped, codes.dtype)

    def _errors(self, like: NDArray[Any]) -> NDArray[np.float32]:
        start = self._random.integers(_PERIOD)
        draws = _draws()[start : start + min(like.size, _PERIOD)]
        size = max(self._roundoff, float(np.finfo(like.dtype).eps))
        return np.resize(draws * np.float32(size), like.shape)


@cache
def _draws() -> NDArray[np.float32]:
    return np.tile(np.random.default_rng(0).uniform(-1, 1, _PERIOD).astype(np.float32), 2)


def _is_float(content: Any) -> bool:
    return isinstance(content, np.ndarray) and content.dtype.kind == "f"
