"""onnxruntime's quantized matrix products, in the standard's quantized ops."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from acdc.ir import names
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error
from acdc.ir.files import data_files
from acdc.passes.decompositions.registry import fallback
from acdc.passes.decompositions.registry import register_decomposition as decomposition

_CODE_TYPES = {2: ir.DataType.UINT2, 4: ir.DataType.UINT4, 8: ir.DataType.UINT8}


@decomposition("com.microsoft::MatMulIntegerToFloat")
def matmul_integer_to_float(
    op: Builder,
    a: Expr,
    b: Expr,
    a_scale: Expr,
    b_scale: Expr,
    a_zero: Expr | None = None,
    b_zero: Expr | None = None,
    bias: Expr | None = None,
) -> Expr:
    y = idioms.cast(op, op.MatMulInteger(a, b, a_zero, b_zero), b_scale) * (a_scale * b_scale)
    return y if bias is None else y + bias


@decomposition("DynamicQuantizeLinear")
def dynamic_quantize_linear(op: Builder, x: Expr) -> Results:
    codes, scale, zero = dynamic_codes(op, x)
    return op.Cast(codes, to=ir.DataType.UINT8), scale, op.Cast(zero, to=ir.DataType.UINT8)


def dynamic_codes(op: Builder, x: Expr, keepdims: int = 0) -> tuple[Expr, Expr, Expr]:
    """The codes, scale and zero point of DynamicQuantizeLinear, all as floats.

    The standard's own body would divide by zero where all elements are zero.
    """
    axes = [list(range(x.rank))] if keepdims else []  # to move a Transpose past, RKNN needs them
    low = op.Min(op.ReduceMin(x, *axes, keepdims=keepdims), 0)
    high = op.Max(op.ReduceMax(x, *axes, keepdims=keepdims), 0)
    scale = op.Where(high > low, (high - low) / 255, 1)
    zero = op.Round(op.Clip(-low / scale, 0, 255))
    return op.Clip(op.Round(x / scale) + zero, 0, 255), scale, zero


@decomposition("com.microsoft::DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    op: Builder, a: Expr, b: Expr, b_scale: Expr, *zero_and_bias: Expr | None
) -> Results:
    codes, scale, zero = op.DynamicQuantizeLinear(a, outputs=3)
    return matmul_integer_to_float(op, codes, b, scale, b_scale, zero, *zero_and_bias)


@decomposition("com.microsoft::MatMulNBits")
def matmul_n_bits(
    op: Builder,
    a: Expr,
    packed: Expr,
    scales: Expr,
    zeros: Expr | None = None,
    groups: Expr | None = None,
    bias: Expr | None = None,
    **settings: Any,
) -> Results:
    weights = BlockedWeights.of(op, packed, zeros, groups, settings).dequantized(scales)
    y = a @ op.Transpose(weights, perm=[1, 0])
    return y if bias is None else y + bias


@dataclass(frozen=True)
class BlockedWeights:
    """The weights of a MatMulNBits: a row for each output, cut into blocks that share a scale.

    They are read by DequantizeLinear, which onnxruntime does not fold into a float constant.
    """

    op: Builder
    codes: Expr
    """The quantized weights, with each row padded to whole blocks."""
    zeros: Expr | None
    bits: int
    rows: int
    width: int
    block_size: int

    @classmethod
    def of(
        cls,
        op: Builder,
        packed: Expr,
        zeros: Expr | None,
        groups: Expr | None,
        settings: dict[str, Any],
    ) -> Self:
        bits, rows, width, block_size = _layout(groups, settings)
        shape = (rows, math.ceil(width / block_size) * block_size)
        return cls(op, _retyped(op, packed, bits, shape), zeros, bits, rows, width, block_size)

    @property
    def blocks(self) -> int:
        return math.ceil(self.width / self.block_size)

    def dequantized(self, scales: Expr) -> Expr:
        op, zeros = self.op, self.zeros
        scales = op.Reshape(scales, [self.rows, self.blocks])
        if zeros is None or zeros.dtype == ir.DataType.UINT8:
            levels = op.Cast(self._unpacked_zeros(), to=ir.DataType.FLOAT)
            zero_codes = op.QuantizeLinear(levels, op(1.0), op(0, _CODE_TYPES[self.bits]))
            padded = op.DequantizeLinear(self.codes, scales, zero_codes, block_size=self.block_size)
        else:  # zero points between the codes
            shifted = op.DequantizeLinear(self.codes, scales, block_size=self.block_size)
            offsets = op.Reshape(zeros, [-1, 1]) * op.Reshape(scales, [-1, 1])
            padded = op.Reshape(shifted, [-1, self.block_size]) - offsets
            padded = op.Reshape(padded, [self.rows, -1])
        return op.Slice(padded, [0], [self.width], [1]) if self.width % self.block_size else padded

    def _unpacked_zeros(self) -> Expr:
        op, levels = self.op, 2**self.bits
        if self.zeros is None:
            return op.Expand(levels // 2, [self.rows, self.blocks])
        packed = op.Reshape(op.Cast(self.zeros, to=idioms.INT64), [self.rows, -1, 1])
        fields = op.Mod(packed / (levels ** np.arange(8 // self.bits)), levels)
        return op.Slice(op.Reshape(fields, [self.rows, -1]), [0], [self.blocks], [1])


def _retyped(op: Builder, packed: Expr, bits: int, shape: tuple[int, int]) -> Expr:
    """Stores the same bytes as a tensor of narrow integers, since no op can reinterpret them."""
    if bits == 8:
        return op.Reshape(packed, shape)
    stored = stored_tensor(packed.value)
    if stored is None or stored.size * 8 != math.prod(shape) * bits:
        raise Error(f"its weights {packed.value.name!r} are fed, computed or empty.")
    graph, dtype = op.model.graph, _CODE_TYPES[bits]
    name = names.Namer(graph.initializers).fresh(f"{packed.value.name}/codes")
    tensor = data_files.reinterpreted(stored, dtype, shape)
    graph.register_initializer(value := ir.val(name, dtype, shape, const_value=tensor))
    return op(value)


@fallback("com.microsoft::MatMulNBits")
def unpacked_by_arithmetic(
    op: Builder,
    a: Expr,
    packed: Expr,
    scales: Expr,
    zeros: Expr | None = None,
    groups: Expr | None = None,
    bias: Expr | None = None,
    **settings: Any,
) -> Results:
    """Unpacks the bytes by arithmetic that a runtime folds, for opsets without narrow integers."""
    bits, rows, width, block_size = _layout(groups, settings)
    blocks = math.ceil(width / block_size)

    def fields(stored: Expr) -> Expr:
        column = op.Reshape(idioms.cast(op, stored, ir.DataType.FLOAT), [-1, 1])
        shifted = op.Floor(column * (0.5 ** np.arange(0, 8, bits)))
        return op.Reshape(shifted - op.Floor(shifted * 0.5**bits) * 2**bits, [rows, -1])

    codes = op.Reshape(fields(packed), [rows * blocks, block_size])
    if zeros is not None and zeros.dtype == ir.DataType.UINT8:
        zeros = op.Slice(fields(zeros), [0], [blocks], [1])
    middles = (
        2 ** (bits - 1) if zeros is None else op.Reshape(idioms.cast(op, zeros, codes), [-1, 1])
    )
    padded = op.Reshape(
        idioms.cast(op, codes - middles, a) * op.Reshape(scales, [-1, 1]), [rows, -1]
    )
    y = a @ op.Transpose(op.Slice(padded, [0], [width], [1]), perm=[1, 0])
    return y if bias is None else y + bias


def _layout(groups: Expr | None, settings: dict[str, Any]) -> tuple[int, int, int, int]:
    if groups is not None or settings["weight_prepacked"] or settings["bits"] not in _CODE_TYPES:
        raise Error("it has g_idx or weight_prepacked, or other than 2, 4 or 8 bits.")
    return settings["bits"], settings["N"], settings["K"], settings["block_size"]
