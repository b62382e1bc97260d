"""Which element types hold which values."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir.errors import Error

_T = ir.DataType
_DIGITS = {_T.BFLOAT16: 8, _T.FLOAT16: 11, _T.FLOAT: 24, _T.DOUBLE: 53}
"""The bits of each float's significand."""


def holds_all(wide: ir.DataType, narrow: ir.DataType) -> bool:
    """Whether a cast from `narrow` to `wide` is lossless."""
    if narrow == _T.BOOL:
        return wide == narrow or wide in _DIGITS or (wide.is_integer() and wide.bitwidth >= 8)
    if narrow.is_integer() and wide.is_integer():
        return int(wide.min) <= int(narrow.min) and int(narrow.max) <= int(wide.max)
    if narrow.is_integer() and wide in _DIGITS:
        return narrow.bitwidth <= _DIGITS[wide]
    return wide == narrow or (
        wide in _DIGITS and narrow in _DIGITS and wide.bitwidth > narrow.bitwidth
    )


def rounding(dtype: ir.DataType) -> float:
    """The unit roundoff of a float type: the largest relative error of a cast to it."""
    return 2.0 ** -_DIGITS[dtype]


def least_positive(dtype: ir.DataType) -> float:
    return float(dtype.tiny) * 2 * rounding(dtype)


def idle_signs(op: tuple[str, str], index: int) -> tuple[int, ...]:
    """The signs of overflow at which an input may saturate, since it is only a bound."""
    match op:
        case "", "Slice" if index:
            return -1, 1
        case "", "Clip" if index:
            return (-1,) if index == 1 else (1,)
        case "", "Max" | "Min":
            return (-1,) if op[1] == "Max" else (1,)
    return ()


def narrowed(array: NDArray[Any], dtype: ir.DataType, idle: tuple[int, ...] = ()) -> NDArray[Any]:
    """Casts a constant. An element that does not fit saturates if its sign is `idle`, or raises."""
    if holds_all(dtype, ir.DataType.from_numpy(array.dtype)) or not array.size:
        return array.astype(dtype.numpy())
    if dtype.is_integer():
        limits = np.iinfo(array.dtype)
        fitted = array.clip(max(int(dtype.min), limits.min), min(int(dtype.max), limits.max))
    else:
        array = array.astype(np.promote_types(array.dtype, np.float32))
        fitted = np.where(np.isinf(array), array, array.clip(dtype.min, dtype.max))
    for sign, beyond in ((-1, array[array < fitted]), (1, array[array > fitted])):
        if beyond.size and sign not in idle:
            raise Error(f"its constant {beyond[0]} does not fit {dtype.name.lower()}")
    return np.asarray(fitted).astype(dtype.numpy())
