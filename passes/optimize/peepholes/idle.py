"""Ops that do nothing, or that undo the one before."""

import numpy as np
import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.element_types import holds_all
from acdc.ir.families import VIEWS
from acdc.passes.optimize.constants import readable
from acdc.passes.optimize.peepholes.table import FOR_FINITE_VALUES, on_x, peephole


@peephole(*on_x(["Identity", "Dropout"]))  # one that trains is an effect, which nothing matches
@peephole(lambda op, x: op.Not(op.Not(x)), lambda op, x: op.Neg(op.Neg(x)))
@peephole(lambda op, x: op.Pow(x, 1))
def copy(op: Builder, x: Expr) -> Expr | None:
    return x


@peephole(*on_x([*VIEWS, "Expand", "Split", "Tile"]))
def same_shape(op: Builder, x: Expr, result: Expr) -> Expr | None:
    return x if idioms.same_shape(x, result) else None


@peephole(lambda op, x, starts, ends, axes=None, steps=None: op.Slice(x, starts, ends, axes, steps))
def whole_slice(op: Builder, x: Expr, *bounds: Expr | None, result: Expr) -> Expr | None:
    steps = bounds[-1]
    return same_shape(op, x, result) if steps is None or _is_all(steps, 1) else None


@peephole(lambda op, x, pads: op.Pad(x, pads, ...))
def no_padding(op: Builder, x: Expr, pads: Expr) -> Expr | None:
    return x if _is_all(pads, 0) else None


@peephole(lambda op, x, c: x + c, lambda op, x, c: x - c, lambda op, x, c: op.Or(x, c))
def with_zero(op: Builder, x: Expr, c: Expr, result: Expr) -> Expr | None:
    return _alone(x, c, result) if _is_all(c, 0) else None


@peephole(lambda op, x, c: x * c, lambda op, x, c: x / c, lambda op, x, c: op.And(x, c))
def with_one(op: Builder, x: Expr, c: Expr, result: Expr) -> Expr | None:
    return _alone(x, c, result) if _is_all(c, 1) else None


@peephole(lambda op, condition, a, b: op.Where(condition, a, b))
def certain_choice(op: Builder, condition: Expr, a: Expr, b: Expr, result: Expr) -> Expr | None:
    chosen = a if _is_all(condition, True) else b if _is_all(condition, False) else None
    return chosen if chosen is not None and idioms.same_shape(chosen, result) else None


@peephole(*on_x(["Cast", "CastLike"]))
def same_type(op: Builder, x: Expr, result: Expr) -> Expr | None:
    return x if x.dtype is not None and x.dtype == result.dtype else None


@peephole(lambda op, x, like: op.CastLike(x, like))
def known_type(op: Builder, x: Expr, like: Expr) -> Expr | None:
    return None if like.dtype is None else op.Cast(x, to=like.dtype)


@peephole(lambda op, x, *, between, to: op.Cast(op.Cast(x, to=between), to=to))
def two_casts(op: Builder, x: Expr, *, between: int, to: int) -> Expr | None:
    is_exact = x.dtype is not None and holds_all(ir.DataType(between), x.dtype)
    return idioms.cast(op, x, ir.DataType(to)) if is_exact and to != ir.DataType.STRING else None


@peephole(lambda op, x, fill: op.Where(op.IsNaN(x), fill, x), table=FOR_FINITE_VALUES)
def nan_guard(op: Builder, x: Expr, fill: Expr, result: Expr) -> Expr | None:
    return _alone(x, fill, result)


def _is_all(x: Expr, number: float) -> bool:
    tensor = readable(x.value)
    return tensor is not None and bool(np.all(tensor.numpy() == number))


def _alone(x: Expr, other: Expr, result: Expr) -> Expr | None:
    """Returns `x` as the result, unless the other operand broadcasts it."""
    return x if other.fact.shape == () or idioms.same_shape(x, result) else None
