"""What Where does not take gets a zero gradient, also where its slope is infinite or NaN.

In `Where(x > 0, Log(x), 0)` at 0, the rule for Log divides a zero by zero. So the rules of the
nodes that only feed such a branch get their gradient as a `Masked`, whose zeros absorb any factor.
No other node pays for it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build.expr import Expr
from acdc.ir.ops import key_of

# A zero in the gradient of these leaves zeros in their inputs'. Others, like MatMul, mix it away.
_KEEP_ZEROS = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Neg", "Sum", "Mean", "Max", "Min", "Clip", "Abs"),
    *("Reciprocal", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf", "Where", "Cast", "CastLike"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh"),
    *("Atanh", "Sigmoid", "Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Softplus"),
    *("Softsign", "HardSigmoid", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Transpose", "Expand", "Tile", "Concat", "Split", "Slice", "Pad", "Gather", "GatherElements"),
    *("GatherND", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1"),
    *("ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp", "Softmax", "LogSoftmax"),
}


class Masked(Expr):
    """A gradient whose zeros stay zeros in every product and quotient."""

    __slots__ = ()

    def __mul__(self, factor: Any) -> Expr:
        return self._absorbing(super().__mul__(factor), factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Expr:
        return self._absorbing(super().__truediv__(divisor), divisor)

    def __neg__(self) -> Expr:
        return Masked(self._op, super().__neg__().value)

    def _absorbing(self, result: Expr, operand: Any) -> Expr:
        op, known = self._op, operand.constant if isinstance(operand, Expr) else operand
        if known is None or not np.all(np.isfinite(known) & (known != 0)):
            # Not at every zero: the result's derivative by this gradient is not zero there.
            result = op.Where(op.And(op.IsNaN(result), op.Equal(self, 0)), 0, result)
        return Masked(op, result.value)


def only_in_branches(path: Sequence[ir.Node], targets: Iterable[ir.Value]) -> set[ir.Value]:
    """The results of the nodes that reach the targets only through branches of a Where."""
    always_taken = set(targets)
    found: set[ir.Value] = set()
    for node in reversed(path):
        keeps_zeros = not node.domain and node.op_type in _KEEP_ZEROS
        if keeps_zeros and always_taken.isdisjoint(node.outputs):
            found.update(node.outputs)
        elif key_of(node) != ("", "Where"):
            always_taken.update(walk.operands(node))
    return found
