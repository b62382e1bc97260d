"""What depends on the element type, for decompositions that must work in all of them."""

import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error

_WHERE_LACKS = {
    ir.DataType.INT16: ir.DataType.INT32,
    ir.DataType.UINT16: ir.DataType.INT32,
    ir.DataType.UINT64: ir.DataType.INT64,
    ir.DataType.BOOL: ir.DataType.UINT8,
    ir.DataType.BFLOAT16: ir.DataType.FLOAT,
}
"""Types for which onnxruntime has no Where, and one that holds all their bits."""


def element_type(x: Expr) -> ir.DataType:
    if x.dtype is None:
        raise Error(f"the element type of {x.value.name!r} is not known")
    return x.dtype


def is_float(x: Expr) -> bool:
    return element_type(x).is_floating_point()


def require_float(x: Expr) -> None:
    if not is_float(x):
        raise Error(f"that is for floats, not {element_type(x).name}")


def is_nan(op: Builder, x: Expr) -> Expr:
    return op.Not(op.Equal(x, x))


def select(op: Builder, condition: Expr, a: Expr, b: Expr) -> Expr:
    """A Where that works in any element type."""
    stand_in = _WHERE_LACKS.get(element_type(a))
    if stand_in is None:
        return op.Where(condition, a, b)
    chosen = op.Where(condition, idioms.cast(op, a, stand_in), idioms.cast(op, b, stand_in))
    return idioms.cast(op, chosen, a)


def mirrored(op: Builder, x: Expr) -> Expr:
    """Reverses the order of values, and undoes itself, even for the lowest integer."""
    dtype = element_type(x)
    if dtype == ir.DataType.BOOL:
        return op.Not(x)
    if dtype.is_floating_point():
        return -x
    return (-1 if dtype.is_signed() else dtype.max) - x
