"""Layers that take codes, as arithmetic on the numbers that those stand for."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import ops, schemas
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.build.idioms import INT64
from acdc.ir.build.known import known_array
from acdc.ir.errors import Error
from acdc.ir.schemas import OpKey
from acdc.passes.decompositions.registry import Function, fallback
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.convolution import conv_by_matmul
from acdc.passes.decompositions.rules.indexing import along

_FLOAT, _INT32 = ir.DataType.FLOAT, ir.DataType.INT32
_WHOLE_FLOATS = 2**24
"""Up to here, float32 holds every integer."""

AS_GROUPS: dict[OpKey, Callable[..., Results]] = {}
"""For each op on codes, the rule that expands it into a QDQ group."""


def _as_group(*op_names: str) -> Callable[[Function], Function]:
    def register(rule: Function) -> Function:
        AS_GROUPS.update(dict.fromkeys(map(ops.parse, op_names), rule))
        return rule

    return register


def _centered(op: Builder, codes: Expr, zero: Expr | None, axis: int, dtype: ir.DataType) -> Expr:
    wide = op.Cast(codes, to=dtype)
    return wide if zero is None else wide - _spread(op, op.Cast(zero, to=dtype), axis, codes.rank)


def _spread(op: Builder, parameter: Expr, axis: int, rank: int) -> Expr:
    if parameter.shape == (1,):
        return op.Squeeze(parameter, [0])
    return along(op, parameter, axis, rank) if parameter.rank == 1 else parameter


def _require_exact(
    op: Builder, w: Expr, zero: Expr | None, outputs: int, summed: Sequence[int]
) -> None:
    """Raises if a sum of products with 8-bit codes could outgrow the integers of float32."""
    count = idioms.volume(idioms.extent(op, w, axis) for axis in summed)
    largest = count * 255 if isinstance(count, int) else math.inf
    if (known := known_array(_centered(op, w, zero, outputs, _INT32))) is not None:
        largest = np.abs(known).sum(tuple(summed)).max(initial=0)
    if largest * 255 > _WHOLE_FLOATS:
        raise Error("its sums could be rounded in float32")


def _product(
    dtype: ir.DataType, op: Builder, a: Expr, b: Expr, a_zero: Expr | None, b_zero: Expr | None
) -> Expr:
    y = _centered(op, a, a_zero, -2, dtype) @ _centered(op, b, b_zero, -1, dtype)
    return idioms.cast(op, y, _INT32)


@decomposition("MatMulInteger")
def matmul_in_floats(
    op: Builder, a: Expr, b: Expr, a_zero: Expr | None = None, b_zero: Expr | None = None
) -> Results:
    _require_exact(op, b, b_zero, -1, [max(b.rank - 2, 0)])
    return _product(_FLOAT, op, a, b, a_zero, b_zero)


@fallback("MatMulInteger")
def matmul_in_integers(
    op: Builder, a: Expr, b: Expr, a_zero: Expr | None = None, b_zero: Expr | None = None
) -> Results:
    return _product(_INT32, op, a, b, a_zero, b_zero)


def _float_sums(
    op: Builder, x: Expr, w: Expr, x_zero: Expr | None, w_zero: Expr | None, **settings: Any
) -> Expr:
    operands = _centered(op, x, x_zero, 1, _FLOAT), _centered(op, w, w_zero, 0, _FLOAT)
    return op(op.Conv(*operands, **settings))


@decomposition("ConvInteger")
def conv_in_floats(
    op: Builder,
    x: Expr,
    w: Expr,
    x_zero: Expr | None = None,
    w_zero: Expr | None = None,
    **settings: Any,
) -> Results:
    _require_exact(op, w, w_zero, 0, range(1, w.rank))
    return op.Cast(_float_sums(op, x, w, x_zero, w_zero, **settings), to=_INT32)


@decomposition("ConvInteger", approximate=True)
def conv_in_rounded_floats(op: Builder, x: Expr, w: Expr, *zeros: Any, **settings: Any) -> Results:
    return op.Cast(_float_sums(op, x, w, *(*zeros, None, None)[:2], **settings), to=_INT32)


@decomposition("MatMulInteger", approximate=True)
def matmul_in_rounded_floats(op: Builder, a: Expr, b: Expr, *zeros: Any) -> Results:
    return _product(_FLOAT, op, a, b, *(*zeros, None, None)[:2])


@fallback("ConvInteger")
def conv_in_integers(
    op: Builder,
    x: Expr,
    w: Expr,
    x_zero: Expr | None = None,
    w_zero: Expr | None = None,
    **settings: Any,
) -> Results:
    operands = _centered(op, x, x_zero, 1, _INT32), _centered(op, w, w_zero, 0, _INT32)
    return conv_by_matmul(op, *operands, **settings)


def _requantized(op: Builder, sums: Expr, scale: Expr, y_scale: Expr, y_zero: Expr | None) -> Expr:
    """Quantizes sums. The scales are joined first, as in onnxruntime, so that ties fall alike."""
    steps = idioms.cast(op, sums, _FLOAT) * (
        scale / _spread(op, idioms.widened(op, y_scale), -2, sums.rank)
    )
    return op.QuantizeLinear(
        steps, op(1.0), None if y_zero is None else op.Reshape(y_zero, op([], INT64))
    )


@decomposition("QLinearMatMul")
def qlinear_matmul(op: Builder, *inputs: Expr) -> Results:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    scale = _spread(op, idioms.widened(op, a_scale), -2, a.rank) * _spread(
        op, idioms.widened(op, b_scale), -1, b.rank
    )
    return _requantized(op, op.MatMulInteger(a, b, a_zero, b_zero), scale, y_scale, y_zero)


@decomposition("QLinearConv", "com.microsoft::QLinearConv")
def qlinear_conv(op: Builder, *inputs: Expr, **settings: Any) -> Results:
    """Sums in floats where that is exact, since they are faster and gradients pass them."""
    w, w_zero = inputs[3], inputs[5]
    try:
        _require_exact(op, w, w_zero, 0, range(1, w.rank))
    except Error:
        return _qlinear_conv(conv_in_integers, op, *inputs, **settings)
    return _qlinear_conv(_float_sums, op, *inputs, **settings)


@decomposition("QLinearConv", "com.microsoft::QLinearConv", approximate=True)
def qlinear_conv_in_rounded_floats(op: Builder, *inputs: Expr, **settings: Any) -> Results:
    return _qlinear_conv(_float_sums, op, *inputs, **settings)


def _qlinear_conv(
    summed: Callable[..., Results],
    op: Builder,
    *inputs: Expr,
    channels_last: int = 0,
    **settings: Any,
) -> Results:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    first = idioms.move_axis(op, x, -1, 1) if channels_last else x
    sums = op(summed(op, first, w, x_zero, w_zero, **settings))
    shifts = (idioms.per_channel(op, idioms.cast(op, b, sums), sums) for b in bias)
    total = reduce(Expr.__add__, shifts, sums)
    scale = _spread(op, x_scale, 1, x.rank) * _spread(op, w_scale, 1, x.rank)
    y = _requantized(op, total, scale, y_scale, y_zero)
    return idioms.move_axis(op, y, 1, -1) if channels_last else y


@decomposition("com.microsoft::QGemm")
def qgemm(op: Builder, *inputs: Any, alpha: float, transA: int, transB: int) -> Results:
    a, a_scale, a_zero, b, b_scale, b_zero, c, y_scale, y_zero = (*inputs, None, None, None)[:9]
    a, b = (
        op.Transpose(t, perm=[1, 0]) if turned else t for t, turned in ((a, transA), (b, transB))
    )
    sums = op.MatMulInteger(a, b, a_zero, b_zero)
    total, scale = sums if c is None else sums + c, idioms.scaled(op(a_scale), alpha) * b_scale
    if y_scale is None:
        return op.Cast(total, to=_FLOAT) * scale
    return _requantized(op, total, scale, y_scale, y_zero)


def _real(op: Builder, inputs: Sequence[Any]) -> list[Expr]:
    """Dequantizes each triple of codes, scale and zero point."""
    return [op.DequantizeLinear(*inputs[i : i + 3]) for i in range(0, len(inputs), 3)]


def _coded(op: Builder, y: Expr, like: Expr, scale: Expr, zero: Expr | None = None) -> Expr:
    return op.QuantizeLinear(y, scale, op(0, like) if zero is None else zero)


def _layer(op: Builder, inputs: Sequence[Any], bias: Expr | None, axis: int) -> list[Expr]:
    """Dequantizes the operands of a product. `axis` is that of the weights' output channels."""
    x, x_scale, x_zero, w, w_scale, w_zero = inputs
    real = [op.DequantizeLinear(x, x_scale, x_zero)]
    real.append(op(op.DequantizeLinear(w, w_scale, w_zero, **_along(w_scale, axis))))
    if bias is not None:
        scale = op(x_scale * w_scale)
        scale = scale if (known := known_array(scale)) is None else op(known)
        real.append(op(op.DequantizeLinear(bias, scale, **_along(scale, bias.rank - 1))))
    return real


def _along(scale: Expr, axis: int) -> dict[str, Any]:
    return {} if scale.shape in ((), (1,)) else {"axis": axis}


@_as_group("QLinearConv")
def conv_as_group(op: Builder, *inputs: Any, **settings: Any) -> Results:
    y = op.Conv(*_layer(op, inputs[:6], (*inputs, None)[8], 0), **settings)
    return op.QuantizeLinear(y, *inputs[6:8])


@_as_group("QLinearMatMul")
def matmul_as_group(op: Builder, *inputs: Any) -> Results:
    y = op.MatMul(*_layer(op, inputs[:6], None, inputs[3].rank - 1))
    return op.QuantizeLinear(y, *inputs[6:])


@_as_group("com.microsoft::QGemm")
def gemm_as_group(op: Builder, *inputs: Any, alpha: float, transA: int, transB: int) -> Results:
    c, y_scale, y_zero = (*inputs, None, None, None)[6:9]
    real = _layer(op, inputs[:6], c, 0 if transB else 1)
    y = op.Gemm(*real, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if y_scale is None else op.QuantizeLinear(y, y_scale, y_zero)


def _between_quantizers(op_type: str, operands: int) -> None:
    def rule(op: Builder, *inputs: Any, channels_last: int = 0, **settings: Any) -> Results:
        real = _real(op, inputs[: 3 * operands])
        y = op[op_type](
            *(idioms.move_axis(op, x, -1, 1) if channels_last else x for x in real), **settings
        )
        return _coded(
            op,
            idioms.move_axis(op, y, 1, -1) if channels_last else y,
            inputs[0],
            *inputs[3 * operands :],
        )

    rule.__name__ = "in_floats"
    name = f"com.microsoft::QLinear{op_type}"
    decomposition(name)(_as_group(name)(rule))


for _op_type in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Add", "Mul"):
    _between_quantizers(_op_type, 2 if _op_type in ("Add", "Mul") else 1)


@_as_group("com.microsoft::QLinearSoftmax")
@decomposition("com.microsoft::QLinearSoftmax")
def qlinear_softmax(op: Builder, *inputs: Any, axis: int, opset: int) -> Results:
    (x,) = _real(op, inputs[:3])
    if opset >= schemas.MEANING_CHANGED["Softmax"]:
        return _coded(op, op.Softmax(x, axis=axis), inputs[0], *inputs[3:])
    y = idioms.reshape_like(op, op.Softmax(op.Flatten(x, axis=axis)), x)
    return _coded(op, y, inputs[0], *inputs[3:])


@_as_group("com.microsoft::QLinearConcat")
@decomposition("com.microsoft::QLinearConcat")
def qlinear_concat(op: Builder, scale: Expr, zero: Expr, *parts: Expr, axis: int) -> Results:
    return _coded(op, op.Concat(*_real(op, parts), axis=axis), zero, scale, zero)


@_as_group("com.microsoft::QLinearWhere")
@decomposition("com.microsoft::QLinearWhere")
def qlinear_where(op: Builder, condition: Expr, *inputs: Expr) -> Results:
    return _coded(op, op.Where(condition, *_real(op, inputs[:6])), inputs[0], *inputs[6:])


def float_lstm_inputs(op: Builder, *inputs: Any) -> list[Any]:
    """The inputs of an LSTM from those of DynamicQuantizeLSTM, whose matrices are transposed."""
    x, w, r, *rest, w_scale, w_zero, r_scale, r_zero = inputs

    def real(codes: Expr, scale: Expr, zero: Expr) -> Expr:
        def by_column(t: Expr) -> Expr:
            return op.Reshape(idioms.cast(op, t, x), [idioms.extent(op, codes, 0), 1, -1])

        steps = op.DequantizeLinear(codes, op(1.0)) - by_column(zero)
        return op.Transpose(steps * by_column(scale), perm=[0, 2, 1])

    return [x, real(w, w_scale, w_zero), real(r, r_scale, r_zero), *rest]


@decomposition("com.microsoft::DynamicQuantizeLSTM", approximate=True)
def float_lstm(op: Builder, *inputs: Any, outputs: int, **settings: Any) -> Results:
    """Approximates the op by an LSTM, which does not round its input and its state to 8 bits."""
    return op.LSTM(*float_lstm_inputs(op, *inputs), outputs=outputs, **settings)
