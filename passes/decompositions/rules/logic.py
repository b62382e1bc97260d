"""Comparisons, boolean ops and Where."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import fallback
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.elements import element_type, is_float, is_nan

BOOL = ir.DataType.BOOL


@decomposition("Greater")
def greater(op: Builder, a: Expr, b: Expr) -> Results:
    return b < a


@fallback("Greater")
def greater_by_bounds(op: Builder, a: Expr, b: Expr) -> Results:
    return op.And(op.GreaterOrEqual(a, b), op.Not(op.LessOrEqual(a, b)))


@decomposition("Less")
def less(op: Builder, a: Expr, b: Expr) -> Results:
    return b > a


@fallback("Less")
def less_by_bounds(op: Builder, a: Expr, b: Expr) -> Results:
    return greater_by_bounds(op, b, a)


@decomposition("GreaterOrEqual")
def at_least(op: Builder, a: Expr, b: Expr) -> Results:
    return op.Or(a > b, op.Equal(a, b)) if is_float(a) else op.Not(a < b)  # a NaN is neither


@fallback("GreaterOrEqual")
def at_least_by_swap(op: Builder, a: Expr, b: Expr) -> Results:
    return op.LessOrEqual(b, a)


@decomposition("LessOrEqual")
def at_most(op: Builder, a: Expr, b: Expr) -> Results:
    return at_least(op, b, a)


@fallback("LessOrEqual")
def at_most_by_swap(op: Builder, a: Expr, b: Expr) -> Results:
    return op.GreaterOrEqual(b, a)


@decomposition("Equal")
def equal(op: Builder, a: Expr, b: Expr) -> Results:
    if element_type(a) == BOOL:
        return op.Not(op.Xor(a, b))
    if element_type(a).is_string():
        raise Error("no other op compares strings")
    same = op.Not(op.Or(a < b, a > b))
    if not is_float(a):
        return same
    is_number = [op.Or(x < 1, x > 0) for x in (a, b)]
    return reduce(op.And, is_number, same)


def _comparable(op: Builder, x: Expr) -> Expr:
    return x if x.dtype == ir.DataType.DOUBLE else idioms.cast(op, x, ir.DataType.FLOAT)


@decomposition("IsNaN")
def isnan(op: Builder, x: Expr) -> Results:
    element_type(x)
    return is_nan(op, _comparable(op, x))


@decomposition("IsInf")
def isinf(op: Builder, x: Expr, *, detect_positive: int, detect_negative: int) -> Results:
    element_type(x)
    wide = _comparable(op, x)
    largest = element_type(wide).max
    found = [*[wide > largest] * bool(detect_positive), *[wide < -largest] * bool(detect_negative)]
    return reduce(op.Or, found) if found else wide > math.inf


def _number(op: Builder, truth: Expr) -> Expr:
    return op.Cast(truth, to=ir.DataType.FLOAT)


@decomposition("Not")
def logical_not(op: Builder, x: Expr) -> Results:
    return op.Xor(x, True)


@fallback("Not")
def not_by_cast(op: Builder, x: Expr) -> Results:
    return op.Cast(1 - _number(op, x), to=BOOL)


@decomposition("And")
def logical_and(op: Builder, a: Expr, b: Expr) -> Results:
    return op.Not(op.Or(op.Not(a), op.Not(b)))


@fallback("And")
def and_by_cast(op: Builder, a: Expr, b: Expr) -> Results:
    return op.Cast(_number(op, a) * _number(op, b), to=BOOL)


@decomposition("Or")
def logical_or(op: Builder, a: Expr, b: Expr) -> Results:
    return op.Not(op.And(op.Not(a), op.Not(b)))


@fallback("Or")
def or_by_cast(op: Builder, a: Expr, b: Expr) -> Results:
    return op.Cast(_number(op, a) + _number(op, b), to=BOOL)


@decomposition("Xor")
def logical_xor(op: Builder, a: Expr, b: Expr) -> Results:
    return op.And(op.Or(a, b), op.Not(op.And(a, b)))


@fallback("Xor")
def xor_by_cast(op: Builder, a: Expr, b: Expr) -> Results:
    return op.Cast(_number(op, a) - _number(op, b), to=BOOL)


@decomposition("Where")
def where_by_mask(op: Builder, condition: Expr, a: Expr, b: Expr) -> Results:
    if element_type(a) == BOOL:
        return op.Or(op.And(condition, a), op.And(op.Not(condition), b))
    is_finite = all(x.constant is not None and np.isfinite(x.constant).all() for x in (a, b))
    if not element_type(a).is_integer() and not is_finite:
        raise Error("a mask would let an infinity or a NaN through from the other side")
    mask = idioms.cast(op, condition, a)
    return a * mask + b * (1 - mask)


@fallback("Where")
def where_by_gather(op: Builder, condition: Expr, a: Expr, b: Expr) -> Results:
    """Chooses among the numbers of the elements, which arithmetic can do, and fetches those."""
    table = op.Concat(op.Reshape(a, [-1]), op.Reshape(b, [-1]), axis=0)
    in_a, in_b = (_element_numbers(op, x) for x in (a, b))
    in_b += op.Size(a)
    return op.Gather(table, in_b + (in_a - in_b) * idioms.cast(op, condition, idioms.INT64))


def _element_numbers(op: Builder, x: Expr) -> Expr:
    return idioms.reshape_like(op, op.Range(0, op.Size(x), 1), x)
