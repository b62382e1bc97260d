"""Gradients of quantized ops: rounding counts as the identity, and saturation as a constant.

The forward ops stay as they are. `codes` says what the gradient of an integer means.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.ops import key_of
from acdc.ir.quantized import is_code_type, is_quantized_op
from acdc.passes.decompositions.rules.quantization import BlockedWeights
from acdc.passes.gradients.codes import GRADIENT_TYPE
from acdc.passes.gradients.registry import Gradients, Outputs
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.gradients.rules.convolution import conv
from acdc.passes.gradients.rules.linear import matmul

_DYNAMIC_STEPS = 255


@vjp("QuantizeLinear", "com.microsoft::QuantizeLinear")
def quantize(
    op: Builder,
    g: Expr,
    y: Expr,
    x: Expr,
    scale: Expr,
    zero: Expr | None = None,
    *,
    axis: int,
    block_size: int = 0,
) -> Gradients:
    if y.dtype is None:
        raise Error("the type of its result is not known.")
    grid = _Grid(op, x, scale, axis, block_size)
    step = grid.spread(scale)
    steps = _real(op, x) / step
    code = op.Round(steps) if y.dtype.is_integer() else steps
    code = code if zero is None else code + grid.spread(zero)
    saturated = op.Or(code < float(y.dtype.min), code > float(y.dtype.max))
    to_x = op.Where(saturated, 0, g / step)
    return idioms.cast(op, to_x, x), -grid.collect(to_x * op.Where(saturated, 0, steps)), None


@vjp("DequantizeLinear", "com.microsoft::DequantizeLinear")
def dequantize(
    op: Builder,
    g: Expr,
    y: Expr,
    x: Expr,
    scale: Expr,
    zero: Expr | None = None,
    *,
    axis: int,
    block_size: int = 0,
) -> Gradients:
    grid, g = _Grid(op, x, scale, axis, block_size), _real(op, g)
    steps = op.DequantizeLinear(x, _ones(op, scale), zero, axis=axis, block_size=block_size)
    return g * grid.spread(scale), grid.collect(g * steps), None


@vjp("DynamicQuantizeLinear")
def dynamic_quantize(op: Builder, g: Sequence[Expr | None], y: Outputs, x: Expr) -> Gradients:
    (to_codes, to_scale, _), (codes, scale, zero) = g, y
    to_x = idioms.zeros_like(op, x) if to_codes is None else to_codes / scale
    # Dividing by the scale and multiplying by it again cancel, and so do their gradients for it.
    if to_scale is None or (to_codes is not None and _only_dequantizes(op, scale.value)):
        return to_x
    to_scale -= op.ReduceSum(to_x * _centered(op, codes, zero), keepdims=0)
    return to_x + (_share_of_peak(op, x) - _share_of_peak(op, -x)) * (to_scale / _DYNAMIC_STEPS)


def _only_dequantizes(op: Builder, scale: ir.Value) -> bool:
    """Whether a scale is only ever multiplied into codes, perhaps along with other scales."""

    def holds_codes(value: ir.Value) -> bool:
        cast = value.producer()
        if cast is None or key_of(cast) != ("", "Cast"):
            return False
        return is_code_type(op(cast.inputs[0]).dtype)

    def dequantizes(node: ir.Node) -> bool:
        if key_of(node) != ("", "Mul"):
            return is_quantized_op(node) and node.op_type != "QuantizeLinear"
        return any(map(holds_codes, walk.inputs(node))) or _only_dequantizes(op, node.outputs[0])

    forward = [node for node in scale.consumers() if node.graph is not None]
    return not scale.is_graph_output() and all(map(dequantizes, forward))


def _share_of_peak(op: Builder, x: Expr) -> Expr:
    """The gradient of the largest element, or of zero if that is larger."""
    peaks = idioms.cast(op, op.Equal(x, op.Relu(op.ReduceMax(x))), x)
    return peaks / op.Max(op.ReduceSum(peaks), 1)


@vjp("MatMulInteger")
def matmul_integer(
    op: Builder,
    g: Expr,
    y: Expr,
    a: Expr,
    b: Expr,
    a_zero: Expr | None = None,
    b_zero: Expr | None = None,
) -> Gradients:
    left, right = _centered(op, a, a_zero, axis=-2), _centered(op, b, b_zero, axis=-1)
    return matmul(op, g, _real(op, y), left, right)


@vjp("ConvInteger")
def conv_integer(
    op: Builder,
    g: Expr,
    y: Expr,
    x: Expr,
    w: Expr,
    x_zero: Expr | None = None,
    w_zero: Expr | None = None,
    **settings: Any,
) -> Gradients:
    images, filters = _centered(op, x, x_zero), _centered(op, w, w_zero)
    return conv(op, g, _real(op, y), images, filters, **settings)


@vjp("com.microsoft::MatMulNBits")
def matmul_n_bits(
    op: Builder,
    g: Expr,
    y: Expr,
    a: Expr,
    packed: Expr,
    scales: Expr,
    zeros: Expr | None = None,
    groups: Expr | None = None,
    bias: Expr | None = None,
    **settings: Any,
) -> Gradients:
    weights = BlockedWeights.of(op, packed, zeros, groups, settings)
    rows = op.Flatten(g, axis=-1)
    to_weights = op.Gemm(rows, op.Flatten(a, axis=-1), transA=1)
    steps = weights.dequantized(idioms.filled(op, idioms.shape_of(op, scales), 1, scales))

    def by_block(x: Expr) -> Expr:
        sums = _block_sums(op, x, 1, weights.blocks, weights.block_size)
        return idioms.reshape_like(op, sums, scales)

    to_zeros = None
    if zeros is not None and not is_code_type(zeros.dtype):
        to_zeros = idioms.reshape_like(op, -by_block(to_weights) * scales, zeros)
    to_bias = op.ReduceSum(rows, [0], keepdims=0)
    to_a = g @ weights.dequantized(scales)
    return to_a, None, by_block(to_weights * steps), to_zeros, None, to_bias


class _Grid:
    """Which elements of a tensor share a scale: all, a slice along an axis, or a block on one."""

    def __init__(self, op: Builder, x: Expr, scale: Expr, axis: int, block_size: int) -> None:
        self._op, self._x, self._scale, self._block_size = op, x, scale, block_size
        self._is_single = scale.shape in ((), (1,))
        has_axis = not self._is_single and -x.rank <= axis < x.rank
        self._axis = axis % x.rank if has_axis else None

    def spread(self, parameter: Expr) -> Expr:
        """A scale or a zero point, in floats that broadcast against the tensor."""
        op, axis, real = self._op, self._axis, _real(self._op, parameter)
        if axis is None:
            return real if real.shape == () else op.Reshape(real, op([], idioms.INT64))
        if not self._block_size:
            return op.Reshape(real, [-1] + [1] * (self._x.rank - axis - 1))
        elements = idioms.positions(op, idioms.extent(op, self._x, axis))
        return op.Gather(real, elements / self._block_size, axis=axis)

    def collect(self, terms: Expr) -> Expr:
        """For each scale, the sum over the elements that share it."""
        op, axis, scale = self._op, self._axis, self._scale
        if axis is None:
            sums = op.ReduceSum(terms)
        elif self._block_size:
            sums = _block_sums(op, terms, axis, idioms.extent(op, scale, axis), self._block_size)
        else:
            sums = idioms.sum_to(op, terms, self.spread(scale))
        return idioms.cast(op, idioms.reshape_like(op, sums, scale), scale)


def _block_sums(op: Builder, x: Expr, axis: int, blocks: idioms.Extent, block_size: int) -> Expr:
    sizes = idioms.extents(op, x)
    missing = [blocks * block_size - n if index == axis else 0 for index, n in enumerate(sizes)]
    padded = op.Pad(x, [*[0] * x.rank, *missing])
    split = idioms.reshape(op, padded, [*sizes[:axis], blocks, block_size, *sizes[axis + 1 :]])
    return op.ReduceSum(split, [axis + 1], keepdims=0)


def _centered(op: Builder, codes: Expr, zero: Expr | None, axis: int = 0) -> Expr:
    """Computes `codes - zero` in floats, without a Cast that onnxruntime would fold and keep."""
    if zero is None or zero.rank > 1:
        steps = op.DequantizeLinear(codes, op(1.0))
        return steps if zero is None else steps - _real(op, zero)
    return op.DequantizeLinear(codes, _ones(op, zero), zero, axis=axis % codes.rank)


def _ones(op: Builder, like: Expr) -> Expr:
    return idioms.filled(op, idioms.shape_of(op, like), 1, op(1.0))


def _real(op: Builder, x: Expr) -> Expr:
    return idioms.cast(op, x, GRADIENT_TYPE)
