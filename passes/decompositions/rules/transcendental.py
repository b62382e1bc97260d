"""Exponentials and their kin. None subtracts nearly equal numbers, or overflows too early."""

import math
from collections.abc import Callable
from functools import reduce, wraps

import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.passes.decompositions.registry import register_decomposition as decomposition

_ERF_ODD_POWERS = (
    *(1.12837971, 0.102765481, -1.84383679e-4, -6.25719583e-4),
    *(8.97125904e-5, -5.98569108e-6, 1.58960244e-7),
)
"""A minimax fit of atanh(erf(x)). It grows without bound, so it needs no clipping."""

_SMALL_ANGLE, _STEEP = 1e-6, 1e17


def in_float32(rule: Callable[[Builder, Expr], Expr]) -> Callable[[Builder, Expr], Expr]:
    """Makes a rule widen narrower floats for its whole formula, and round once."""

    @wraps(rule)
    def widened(op: Builder, x: Expr) -> Expr:
        return idioms.cast(op, rule(op, idioms.widened(op, x)), x)

    return widened


def _with_sign_of(op: Builder, x: Expr, size: Expr) -> Expr:
    return op.Sign(x) * size


def small_log1p(op: Builder, x: Expr) -> Expr:
    """Computes log1p for a finite x above -1. The second term restores what the sum rounded."""
    total = x + 1
    return op.Log(total) - (total - 1 - x) / total


@decomposition("Log1p")
@in_float32
def log1p(op: Builder, x: Expr) -> Expr:
    return op.Where(op.Abs(x) < 1, small_log1p(op, x), op.Log(x + 1))


@decomposition("Expm1")
@in_float32
def expm1(op: Builder, x: Expr) -> Expr:
    """Computes exp(x) - 1. Near 0, a Newton step on log1p restores what Exp rounded away.

    Further out, the step stays what it was at the bound, which is less than a last bit.
    """
    near = op.Clip(x, -0.5, 0.5)
    grown = op.Exp(near)
    return op.Exp(x) - 1 + (near - op.Log(grown)) * grown


@decomposition("Sigmoid", approximate=True, max_error=3e-7)
@in_float32
def sigmoid_by_tanh(op: Builder, x: Expr) -> Expr:
    """Approximates Sigmoid by Tanh, in which all the digits of the lower tail cancel."""
    return op.Tanh(x * 0.5) * 0.5 + 0.5


@decomposition("Sigmoid")
@in_float32
def sigmoid(op: Builder, x: Expr) -> Expr:
    return 1.0 / (op.Exp(-x) + 1)


@decomposition("Tanh", approximate=True, max_error=6e-7)
@in_float32
def tanh_by_sigmoid(op: Builder, x: Expr) -> Expr:
    """Approximates Tanh by Sigmoid, in which the digits of a small result cancel."""
    return op.Sigmoid(x * 2) * 2 - 1


@decomposition("Tanh")
@in_float32
def tanh(op: Builder, x: Expr) -> Expr:
    drop = expm1(op, op.Abs(x) * -2)
    return _with_sign_of(op, x, drop / (-2 - drop))


@decomposition("Erf", approximate=True, max_error=6e-7)
@in_float32
def erf_by_tanh(op: Builder, x: Expr) -> Expr:
    square, (highest, *others) = x * x, reversed(_ERF_ODD_POWERS)
    return op.Tanh(x * reduce(lambda total, c: total * square + c, others, op(highest, x)))


@decomposition("Cosh")
@in_float32
def cosh(op: Builder, x: Expr) -> Expr:
    root = op.Exp(op.Abs(x) * 0.5)
    return root * 0.5 * root + 0.5 / root / root


@decomposition("Sinh")
@in_float32
def sinh(op: Builder, x: Expr) -> Expr:
    root = op.Exp(op.Abs(x) * 0.5)
    return _with_sign_of(op, x, expm1(op, op.Abs(x) * -2) * -0.5 * root * root)


@decomposition("Asinh")
@in_float32
def asinh(op: Builder, x: Expr) -> Expr:
    size = op.Abs(x)
    near = small_log1p(op, size + x * x / (op.Sqrt(x * x + 1) + 1))
    far = op.Log(size) + op.Log(op.Sqrt(1.0 / x / x + 1) + 1)
    return _with_sign_of(op, x, op.Where(size < 1, near, far))


@decomposition("Acosh")
@in_float32
def acosh(op: Builder, x: Expr) -> Expr:
    near = small_log1p(op, x - 1 + op.Sqrt(x - 1) * op.Sqrt(x + 1))
    return op.Where(x < 2, near, op.Log(x) + op.Log(op.Sqrt(1 - 1.0 / x / x) + 1))


@decomposition("Atanh")
@in_float32
def atanh(op: Builder, x: Expr) -> Expr:
    return (log1p(op, x) - log1p(op, -x)) * 0.5


@decomposition("Tan")
@in_float32
def tan(op: Builder, x: Expr) -> Expr:
    return op.Sin(x) / op.Cos(x)


@decomposition("Asin")
@in_float32
def asin(op: Builder, x: Expr) -> Expr:
    return op.Atan(x / op.Sqrt((1 - x) * (1 + x)))


@decomposition("Acos")
@in_float32
def acos(op: Builder, x: Expr) -> Expr:
    return op.Atan(op.Sqrt((1 - x) / (1 + x))) * 2


@decomposition("Cos")
def cos(op: Builder, x: Expr) -> Results:
    half = op.Sin(idioms.widened(op, x) * 0.5)
    return idioms.cast(op, 1 - half * half * 2, x)


@decomposition("Sin")
def sin(op: Builder, x: Expr) -> Results:
    """Computes Cos a quarter turn back, in double, which keeps the angle's digits."""
    wide = idioms.cast(op, x, ir.DataType.DOUBLE)
    is_small = op.Abs(wide) < _SMALL_ANGLE
    return idioms.cast(op, op.Where(is_small, wide, op.Cos(wide - math.pi / 2)), x)


@decomposition("Atan")
def atan(op: Builder, x: Expr) -> Results:
    """Computes Atan from the sine of half the angle, where Asin is not steep."""
    wide = op.Clip(idioms.widened(op, x), -_STEEP, _STEEP)
    length = op.Sqrt(wide * wide + 1)
    return idioms.cast(op, op.Asin(wide / op.Sqrt(length * (length + 1) * 2)) * 2, x)
