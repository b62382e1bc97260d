"""Norms that an exporter spelled out, as the root of a sum of powers.

At the zero vector the root's slope is infinite and the sum's is zero, which would multiply to NaN.
PyTorch's norms, distances and standard deviations give zero there.
"""

import numpy as np

from acdc.ir import walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr

_DEPTH = 8


def is_flat_at_zero(op: Builder, x: Expr, depth: int = _DEPTH) -> bool:
    """Whether zero is the least value of `x`, and `x` has no slope where it takes that."""
    node = x.value.producer()
    if node is None or node.domain or not depth:
        return False
    operands = [op(value) for value in walk.inputs(node)]

    def is_flat(t: Expr) -> bool:
        return is_flat_at_zero(op, t, depth - 1)

    match node.op_type, operands:
        case "ReduceSumSquare", _:
            return True
        case "Mul", [a, b] if a.value is b.value:
            return True
        case "Pow", [base, exponent] if (n := exponent.constant) is not None:
            return bool(np.all((n > 1) & ((n % 2 == 0) | _is_made_by(base, "Abs"))))
        case "Max", [_, floor] if floor.constant is not None:  # a square, guarded against rounding
            return not floor.constant.any()
        case "Mul" | "Div", [a, b] if _is_factor(op, b):
            return is_flat(a)
        case "Mul", [a, b] if _is_factor(op, a):
            return is_flat(b)
        case "Mul" | "Add" | "Sum", _:
            return all(map(is_flat, operands))
        case "ReduceSum" | "ReduceMean" | "Cast" | "Reshape" | "Squeeze" | "Unsqueeze", [a, *_]:
            return is_flat(a)
    return False


def _is_factor(op: Builder, x: Expr) -> bool:
    """A constant that is not negative, or a count, such as the n - 1 of a variance."""
    if x.constant is not None:
        return bool(np.all(x.constant >= 0))
    node = x.value.producer()
    if node is None or not _is_made_by(x, "Cast", "Sub"):
        return False
    first, *rest = map(op, walk.inputs(node))
    if node.op_type == "Cast":
        return first.dtype is not None and first.dtype.is_integer()
    return _is_made_by(first, "Cast") and _is_factor(op, first) and rest[0].constant is not None


def _is_made_by(x: Expr, *op_types: str) -> bool:
    node = x.value.producer()
    return node is not None and not node.domain and node.op_type in op_types
