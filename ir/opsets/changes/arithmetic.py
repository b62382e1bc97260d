"""How arithmetic, casts and quantizers, most of which gained types, changed."""

from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.build.idioms import INT64
from acdc.ir.errors import Error
from acdc.ir.opsets.draft import NodeDraft
from acdc.ir.opsets.registry import Rule, around, around_each, down

_DOUBLE = ir.DataType.DOUBLE


@around_each("Add", "Sub", "Mul", "Div")
def _arithmetic(op_type: str) -> Rule:
    def in_wide_integers(op: Builder, a: Expr, b: Expr) -> Results:
        if not _is_integer(a):
            raise Error("its inputs are no integers")
        return idioms.cast(op, op[op_type](op.Cast(a, to=INT64), op.Cast(b, to=INT64)), a)

    return in_wide_integers


@around_each("Max", "Min")
def _extremum(op_type: str) -> Rule:
    def by_comparison(op: Builder, *inputs: Expr) -> Results:
        def pick(a: Expr, b: Expr) -> Expr:
            return op.Where(a > b if op_type == "Max" else a < b, a, b)

        if not _is_integer(inputs[0]) or inputs[0].dtype == ir.DataType.UINT64:
            raise Error("its inputs do not fit int64")
        wide = [idioms.cast(op, x, INT64) for x in inputs]
        return idioms.cast(op, reduce(pick, wide), inputs[0])

    return by_comparison


@around_each("IsInf", "IsNaN")
def _float_test(op_type: str) -> Rule:
    def of_float32(op: Builder, x: Expr, **settings: Any) -> Results:
        return op(op[op_type](idioms.widened(op, x), **settings))

    return of_float32


@around("Pow")
def in_one_type(op: Builder, x: Expr, exponent: Expr) -> Results:
    if x.dtype is None or x.dtype == INT64:
        raise Error("its base may not fit a double")
    known = exponent.constant
    if not _is_integer(x) and known is not None and (known.astype(x.dtype.numpy()) == known).all():
        return op.Pow(x, op(known, x))
    power = op.Pow(idioms.cast(op, x, _DOUBLE), idioms.cast(op, exponent, _DOUBLE))
    return idioms.cast(op, power, x)


@down("Mod", at=28)
def _lower_mod(draft: NodeDraft) -> None:
    dtype = draft.inputs[0].dtype
    if not draft.get("fmod") and (dtype is None or not dtype.is_integer()):
        raise Error("the old op takes only integers with fmod=0")


@around("Mod")
def floored(op: Builder, a: Expr, b: Expr, *, fmod: int) -> Results:
    if fmod or a.dtype is None or _is_integer(a):
        raise Error("that is for floats with fmod=0")
    rest = op.Mod(a, b, fmod=1)
    size = op.Abs(op.Where(op.Sign(rest) * op.Sign(b) < 0, rest + b, rest))
    return size * op.Sign(b)  # a zero has the divisor's sign too


@down("BitShift", at=28)
def _lower_bit_shift(draft: NodeDraft) -> None:
    amounts = draft.inputs[1].constant
    if amounts is None or (amounts >= 8 * amounts.itemsize).any():
        raise Error("it may shift by its type's width or more, which the old op leaves undefined")


@around("BitShift")
def within_the_width(op: Builder, x: Expr, amounts: Expr, *, direction: str) -> Results:
    if x.dtype is None or x.dtype.is_signed():
        raise Error("its input may be signed")
    fits = op.Cast(amounts < x.dtype.bitwidth, to=x.dtype)
    moved = op.BitShift(x, amounts * fits, direction=direction)
    node = moved.value.producer()
    assert node is not None
    node.version = 11  # with these amounts, it is the op's first version
    return moved * fits


@down("Range", at=27)
def _lower_range(draft: NodeDraft) -> None:
    draft.drop("stash_type")  # it is for 16-bit floats, which the check of types refuses


@down("Cast", "CastLike", "QuantizeLinear", at=19)
def _lower_saturate(draft: NodeDraft) -> None:
    draft.drop("saturate")  # it is for float8, which the check of types refuses


@down("Cast", "CastLike", at=24)
def _lower_float8_casts(draft: NodeDraft) -> None:
    unsigned_zero = (ir.DataType.FLOAT8E4M3FNUZ, ir.DataType.FLOAT8E5M2FNUZ)
    if draft.get("saturate") and draft.output().dtype in unsigned_zero:
        raise Error("it saturates infinity, which the old op makes NaN")
    draft.drop("round_mode")  # it is for float8e8m0, which the check of types refuses


@down("QuantizeLinear", "DequantizeLinear", at=13)
def _lower_per_axis_scale(draft: NodeDraft) -> None:
    if draft.sizes(1) not in ((), (1,)):
        raise Error("it has a scale for each channel")
    draft.drop("axis")


@down("QuantizeLinear", at=21)
def _lower_quantized_type(draft: NodeDraft) -> None:
    """Replaces `output_dtype` by a zero point, from which the old op takes its type."""
    shape = draft.inputs[1].static_shape
    if draft.get("output_dtype") and 2 not in draft.inputs:
        if shape is None:
            return
        draft.constants[2] = np.zeros(shape, ir.DataType(draft.get("output_dtype")).numpy())
    draft.drop("output_dtype")


@down("QuantizeLinear", "DequantizeLinear", at=23)
def _lower_scale_type(draft: NodeDraft) -> None:
    """Drops a type attribute that repeats the scale's type, in which the old ops compute."""
    name = "precision" if draft.node.op_type == "QuantizeLinear" else "output_dtype"
    if draft.get(name) == draft.inputs[1].dtype:
        draft.drop(name)


def _is_integer(x: Expr) -> bool:
    return x.dtype is not None and x.dtype.is_integer()
