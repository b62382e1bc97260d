"""Remainders and bits."""

from functools import partial

import numpy as np
import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.build.idioms import INT64
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.elements import element_type, is_float, mirrored, select


@decomposition("Mod")
def mod(op: Builder, a: Expr, b: Expr, *, fmod: int) -> Results:
    wide = partial(idioms.widened, op) if is_float(a) else partial(_promoted, op)
    x, y = wide(a), wide(b)
    rest = _float_remainder(op, x, y) if is_float(a) else x - x / y * y
    if not fmod and element_type(x).is_signed():  # it takes the sign of the divisor
        rest = select(op, op.Sign(rest) * op.Sign(y) < 0, rest + y, rest)
    return idioms.cast(op, rest, a)


def _promoted(op: Builder, x: Expr) -> Expr:
    """Casts a narrow integer to int32, for which onnxruntime has all of its arithmetic."""
    return idioms.cast(op, x, ir.DataType.INT32) if element_type(x).bitwidth < 32 else x


def _float_remainder(op: Builder, a: Expr, b: Expr) -> Expr:
    """Computes fmod with an error-free product, exactly while the type holds the quotient."""
    x, y = op.Abs(a), op.Abs(b)
    splitter = 2.0 ** (27 if a.dtype == ir.DataType.DOUBLE else 12) + 1

    def halves(t: Expr) -> tuple[Expr, Expr]:
        high = t * splitter - (t * splitter - t)
        return high, t - high

    count = op.Floor(x / y)
    (q1, q2), (y1, y2) = halves(count), halves(y)
    rest = (x - count * y) - (q1 * y1 - count * y + q1 * y2 + q2 * y1 + q2 * y2)
    return op.Where(x < y, a, op.Where(rest < 0, rest + y, rest) * op.Sign(a))


@decomposition("BitwiseNot")
def bitwise_not(op: Builder, x: Expr) -> Results:
    return mirrored(op, x)


@decomposition("BitwiseAnd")
def bitwise_and(op: Builder, a: Expr, b: Expr) -> Results:
    return a + b - op.BitwiseOr(a, b)


@decomposition("BitwiseOr")
def bitwise_or(op: Builder, a: Expr, b: Expr) -> Results:
    return a + b - op.BitwiseAnd(a, b)


@decomposition("BitwiseXor")
def bitwise_xor(op: Builder, a: Expr, b: Expr) -> Results:
    return op.BitwiseOr(a, b) - op.BitwiseAnd(a, b)


@decomposition("BitShift")
def bit_shift(op: Builder, x: Expr, count: Expr, *, direction: str) -> Results:
    """Multiplies or divides twice, since no power of two in the type shifts all its bits out."""
    bits, wide = element_type(x).bitwidth, idioms.cast(op, count, INT64)
    total = op.Where(wide < 0, bits, op.Min(wide, bits))
    powers = op(2 ** np.arange(bits // 2 + 1), x)
    first, second = (op.Gather(powers, part) for part in (total / 2, total - total / 2))
    if direction == "LEFT":
        return x * first * second
    if not element_type(x).is_signed():
        return x / first / second
    return select(op, x < 0, -1 - (-1 - x) / first / second, x / first / second)
