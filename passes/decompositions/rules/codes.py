"""QuantizeLinear and DequantizeLinear in plain arithmetic."""

import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.elements import element_type
from acdc.passes.decompositions.rules.indexing import along

_CODE_TYPES = {ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16}


def _spread(op: Builder, parameter: Expr, x: Expr, axis: int, block_size: int) -> Expr:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if block_size:
        blocks = idioms.positions(op, idioms.extent(op, x, axis)) / block_size
        return op.Gather(parameter, blocks, axis=axis)
    if parameter.shape == (1,):
        return op.Squeeze(parameter, [0])
    return along(op, parameter, axis, x.rank) if parameter.rank else parameter


@decomposition("QuantizeLinear", "com.microsoft::QuantizeLinear")
def quantize(
    op: Builder,
    x: Expr,
    scale: Expr,
    zero: Expr | None = None,
    *,
    axis: int | None,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Results:
    codes = ir.DataType(output_dtype or ir.DataType.UINT8) if zero is None else element_type(zero)
    if codes not in _CODE_TYPES:
        raise Error(f"it makes {codes.name}, not integers of 8 or 16 bits")

    def spread(parameter: Expr) -> Expr:
        wide = idioms.cast(op, parameter, ir.DataType.FLOAT)
        return _spread(op, wide, x, 1 if axis is None else axis, block_size)

    steps = op.Round(idioms.cast(op, x, ir.DataType.FLOAT) / spread(scale))
    shifted = steps if zero is None else steps + spread(zero)
    return op.Cast(op.Clip(shifted, codes.min, codes.max), to=codes)


@decomposition("DequantizeLinear", "com.microsoft::DequantizeLinear")
def dequantize(
    op: Builder,
    x: Expr,
    scale: Expr,
    zero: Expr | None = None,
    *,
    axis: int | None,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Results:
    def spread(parameter: Expr) -> Expr:
        wide = idioms.cast(op, parameter, ir.DataType.FLOAT)
        return _spread(op, wide, x, 1 if axis is None else axis, block_size)

    codes = idioms.cast(op, x, ir.DataType.FLOAT)
    y = (codes if zero is None else codes - spread(zero)) * spread(scale)
    return idioms.cast(op, y, ir.DataType(output_dtype) if output_dtype else scale)
