"""Arithmetic, extremes and rounding."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import fallback
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.elements import (
    element_type,
    is_float,
    is_nan,
    mirrored,
    require_float,
    select,
)

_LARGEST_UNROLLED_POWER = 32
_LIFT = 2.0**64
"""A factor that lifts a subnormal number to where its reciprocal is finite, exactly."""


@decomposition("Identity")
def identity(op: Builder, x: Expr) -> Results:
    return x


@fallback("Identity")
def identity_by_cast(op: Builder, x: Expr) -> Results:
    if x.dtype is None:
        raise Error("only a tensor of known type can be cast")
    return op.Cast(x, to=x.dtype)


@fallback("Identity")
def identity_by_reshape(op: Builder, x: Expr) -> Results:
    return idioms.reshape(op, x, idioms.shape_of(op, x))


@decomposition("Neg")
def neg(op: Builder, x: Expr) -> Results:
    return x * -1


@fallback("Neg")
def neg_by_sub(op: Builder, x: Expr) -> Results:
    return -0.0 - x


@decomposition("Sub")
def sub(op: Builder, a: Expr, b: Expr) -> Results:
    is_unsigned = b.dtype is not None and not b.dtype.is_signed()
    # Unsigned integers wrap around, so the largest one acts as -1.
    return a + (b * element_type(b).max if is_unsigned else -b)


@decomposition("Add")
def add(op: Builder, a: Expr, b: Expr) -> Results:
    return a - (-b if is_float(b) else 0 - b)


@fallback("Add")
def add_by_sum(op: Builder, a: Expr, b: Expr) -> Results:
    return op.Sum(a, b)


@decomposition("Div")
def div(op: Builder, a: Expr, b: Expr) -> Results:
    require_float(a)
    top, bottom = idioms.widened(op, a), idioms.widened(op, b)
    tiny = np.finfo(element_type(top).numpy()).tiny
    if b.constant is not None and np.all(abs(b.constant) >= tiny):
        return idioms.cast(op, top * op(1 / b.constant.astype(np.float64), top), a)
    lift = op.Where(op.Abs(bottom) < tiny, op(_LIFT, top), 1)
    return idioms.cast(op, top * lift * op.Reciprocal(bottom * lift), a)


@fallback("Div")
def div_in_double(op: Builder, a: Expr, b: Expr) -> Results:
    """Divides integers in double. Half a unit keeps a whole quotient from rounding down."""
    if is_float(a) or element_type(a).bitwidth > 32:
        raise Error("that is for integers of up to 32 bits")
    top, bottom = (idioms.cast(op, x, ir.DataType.DOUBLE) for x in (a, b))
    quotient = (top + op.Sign(top) * 0.5) * op.Reciprocal(bottom)
    return idioms.cast(op, idioms.cast(op, quotient, idioms.INT64), a)


@decomposition("Reciprocal")
def reciprocal(op: Builder, x: Expr) -> Results:
    return 1.0 / x


@fallback("Reciprocal")
def reciprocal_by_pow(op: Builder, x: Expr) -> Results:
    return op.Pow(x, op(-1, x))


@decomposition("Sqrt")
def sqrt(op: Builder, x: Expr) -> Results:
    return op.Pow(x, op(0.5, x))


@decomposition("Pow")
def constant_power(op: Builder, x: Expr, exponent: Expr) -> Results:
    known = exponent.constant
    if known is None or known.size != 1 or (known.ndim and known.ndim > x.rank):
        raise Error("its exponent is not one constant")
    power = float(known.item())
    if not abs(power) <= _LARGEST_UNROLLED_POWER or power % 0.5:
        raise Error(f"its exponent {power:g} is not a small multiple of 0.5")
    if power < 0 or power % 1:
        require_float(x)
    if power == 0:
        return idioms.filled(op, idioms.shape_of(op, x), 1, x)
    base = idioms.widened(op, x)
    if power < 0:  # first, since the positive power may overflow
        base = 1.0 / base
    factors, whole = [op.Sqrt(base)] if power % 1 else [], int(abs(power))
    if power % 1 and power < 0:  # and the reciprocal may, where its root does not
        factors = [1.0 / op.Sqrt(idioms.widened(op, x))]
    for bit in range(whole.bit_length()):
        factors += [base] * (whole >> bit & 1)
        base = base * base
    return idioms.cast(op, reduce(Expr.__mul__, factors), x)


@fallback("Pow")
def power_by_exp(op: Builder, x: Expr, exponent: Expr) -> Results:
    """Computes exp(y * log(x)) in double, since Exp magnifies its argument's rounding error."""
    if not is_float(x) or x.dtype == ir.DataType.DOUBLE:
        raise Error(f"that is for float32 and narrower floats, not {element_type(x).name}")
    base, power = (idioms.cast(op, v, ir.DataType.DOUBLE) for v in (x, exponent))
    is_one = op.Or(op.Equal(power, 0), op.Equal(op.Abs(base), 1))  # where 0 * inf would come up
    is_one = op.And(is_one, op.Or(op.Equal(power, power), op.Equal(base, 1)))
    size = op.Where(is_one, 1, op.Exp(power * op.Log(op.Abs(base))))
    is_odd = op.Equal(power - op.Floor(power * 0.5) * 2, 1)
    signed = size * op.Where(op.And(is_odd, base + 1.0 / base < 0), op(-1, size), 1)  # -0.0 too
    has_no_root = op.And(op.And(base < 0, base > -math.inf), op.Floor(power) < power)
    return idioms.cast(op, op.Where(has_no_root, math.nan, signed), x)


@fallback("Pow")
def integer_power(op: Builder, x: Expr, exponent: Expr) -> Results:
    """Squares and multiplies six times: a larger power overflows, unless its base is -1, 0 or 1."""
    if is_float(x) or is_float(exponent):
        raise Error("that is for an integer base and exponent")
    power = idioms.cast(op, exponent, idioms.INT64)
    base = op.Where(op.And(power < 0, op.Abs(x) > 1), 0, x)  # a fraction is cut off
    rest = op.Abs(power)
    rest, result = op.Min(rest, rest - rest / 2 * 2 + 62), op(1, x)
    for _ in range(6):
        half = rest / 2
        result, base, rest = result * op.Where(rest > half * 2, base, 1), base * base, half
    return result


@decomposition("Sum")
def sum_of(op: Builder, *terms: Expr) -> Results:
    return reduce(Expr.__add__, terms)


@decomposition("Mean")
def mean_of(op: Builder, *terms: Expr) -> Results:
    total = reduce(Expr.__add__, (idioms.widened(op, term) for term in terms))
    return idioms.cast(op, total / len(terms), terms[0])


def _extreme(op: Builder, operands: Sequence[Expr], beats: Callable[[Expr, Expr], Expr]) -> Expr:
    def winner(a: Expr, b: Expr) -> Expr:
        return select(op, op.Or(beats(a, b), is_nan(op, a)) if is_float(a) else beats(a, b), a, b)

    return reduce(winner, operands)


@decomposition("Max")
def max_by_min(op: Builder, *operands: Expr) -> Results:
    return mirrored(op, op.Min(*(mirrored(op, x) for x in operands)))


@decomposition("Min")
def min_by_max(op: Builder, *operands: Expr) -> Results:
    return mirrored(op, op.Max(*(mirrored(op, x) for x in operands)))


@fallback("Max")
def max_by_where(op: Builder, *operands: Expr) -> Results:
    return _extreme(op, operands, Expr.__gt__)


@fallback("Min")
def min_by_where(op: Builder, *operands: Expr) -> Results:
    return _extreme(op, operands, Expr.__lt__)


@fallback("Max")
def max_by_relu(op: Builder, x: Expr, *limits: Expr) -> Results:
    require_float(x)
    known = limits[0].constant if len(limits) == 1 else None
    if known is None or known.ndim or known != 0:
        raise Error("its second operand is not the scalar 0")
    return op.Relu(x)


@decomposition("Abs")
def absolute(op: Builder, x: Expr) -> Results:
    if not element_type(x).is_signed():
        return x
    return x * op.Sign(x) if x.dtype == ir.DataType.INT16 else op.Max(x, -x)


@fallback("Abs")
def abs_by_relu(op: Builder, x: Expr) -> Results:
    require_float(x)
    return op.Relu(x) + op.Relu(-x)


@fallback("Abs")
def abs_by_sign(op: Builder, x: Expr) -> Results:
    return x * op.Sign(x)


@decomposition("Sign")
def sign(op: Builder, x: Expr) -> Results:
    wide = idioms.widened(op, x)
    if not is_float(x):
        return idioms.cast(op, x > 0, x) - idioms.cast(op, x < 0, x)
    return idioms.cast(op, op.Where(wide > 0, 1, op.Where(wide < 0, -1, wide)), x)


@fallback("Sign")
def sign_by_clipping(op: Builder, x: Expr) -> Results:
    if is_float(x):
        return op.Clip(op.Ceil(x), 0, 1) + op.Clip(op.Floor(x), -1, 0)
    if x.dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        raise Error("that is for floats, int32 and int64")
    return op.Min(op.Max(x, -1), 1)


@decomposition("Ceil")
def ceil(op: Builder, x: Expr) -> Results:
    return -op.Floor(-x)


@decomposition("Floor")
def floor(op: Builder, x: Expr) -> Results:
    return -op.Ceil(-x)


@fallback("Floor")
def floor_by_cast(op: Builder, x: Expr) -> Results:
    """Rounds down by way of int64. Every float that it cannot hold is whole already."""
    wide = idioms.widened(op, x)
    cut = idioms.cast(op, idioms.cast(op, wide, idioms.INT64), wide)
    lowered = cut - idioms.cast(op, cut > wide, wide)
    return idioms.cast(op, op.Where(op.Abs(wide) < 2.0**62, lowered, wide), x)


@decomposition("Round")
def round_half_to_even(op: Builder, x: Expr) -> Results:
    below = op.Floor(x)
    rest, is_odd = x - below, op.Floor(below * 0.5) * 2 < below
    return below + idioms.cast(op, op.Or(rest > 0.5, op.And(op.Equal(rest, 0.5), is_odd)), x)
