"""Which element types hold which values."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir.errors import Error

_T = ir.DataType
_DIGITS = {_T.BFLOAT16: 8, _T.FLOAT16: 11, _T.FLOAT: 24, _T.DOUBLE: 53}
"""The bits of each float's significand."""
_AS_GOOD_AS_INFINITE = 1e8
"""Exporters write -1e9, or the lowest float, for the places that a mask hides."""


def holds_all(wide: ir.DataType, narrow: ir.DataType) -> bool:
    """Whether a cast from `narrow` to `wide` loses nothing."""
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
    """The largest share of itself by which a normal number changes when it is cast to a float."""
    return 2.0 ** -_DIGITS[dtype]


def narrowed(array: NDArray[Any], dtype: ir.DataType, saturates: bool = False) -> NDArray[Any]:
    """A constant in another type. One that `saturates` only needs to stay beyond all others."""
    if holds_all(dtype, ir.DataType.from_numpy(array.dtype)) or not array.size:
        return array.astype(dtype.numpy())
    if dtype.is_integer():
        fitted = array.clip(max(dtype.min, np.iinfo(array.dtype).min), dtype.max)
        if not saturates and (fitted != array).any():
            raise Error(
                f"its constant {array[fitted != array].flat[0]} does not fit {dtype.name.lower()}"
            )
        return fitted.astype(dtype.numpy())
    wide = array.astype(np.promote_types(array.dtype, np.float32))
    size = np.where(np.isfinite(wide), np.abs(wide), 0)
    if (is_lost := (size > dtype.max) & (size < _AS_GOOD_AS_INFINITE)).any():
        raise Error(f"its constant {wide[is_lost].flat[0]:g} does not fit {dtype.name.lower()}")
    # Half of the range is left for what is added to a mask, so that no row becomes all infinite.
    wide = np.where(size > dtype.max, np.sign(wide) * (float(dtype.max) / 2), wide)
    least = np.finfo(dtype.numpy()).smallest_subnormal if dtype != _T.BFLOAT16 else 0
    if array.size == 1 and 0 < size.item() < float(
        least
    ):  # an epsilon, which keeps a divisor from zero
        wide = np.sign(wide) * float(least)
    return np.asarray(wide).astype(dtype.numpy())
