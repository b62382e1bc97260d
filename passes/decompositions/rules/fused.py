"""The products and norms that onnxruntime's optimizers fuse."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from acdc.ir import schemas
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.ir.shapes.fused import operand_axes
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.elementwise import fast_gelu, gelu


@decomposition("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
def fused_matmul(
    op: Builder,
    a: Expr,
    b: Expr,
    *,
    alpha: float,
    transA: int,
    transB: int,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Results:
    left = idioms.transpose(op, a, operand_axes(a.rank, transA, transBatchA))
    right = idioms.transpose(op, b, operand_axes(b.rank, transB, transBatchB))
    return idioms.scaled(left @ right, alpha)


@decomposition("com.microsoft::FusedGemm")
def fused_gemm(op: Builder, *operands: Expr, activation: str | None, **settings: Any) -> Results:
    given = {name: settings.pop(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    return _activated(op, op.Gemm(*operands, **settings), activation, given)


@decomposition("com.microsoft::FusedConv")
def fused_conv(
    op: Builder,
    x: Expr,
    w: Expr,
    bias: Expr | None = None,
    residual: Expr | None = None,
    *,
    activation: str | None,
    activation_params: Sequence[float] | None,
    **settings: Any,
) -> Results:
    y = op.Conv(x, w, bias, **settings)
    y, numbers = y if residual is None else y + residual, activation_params or ()
    if activation == "Clip":
        return op.Clip(y, *numbers)
    return _activated(op, y, activation, dict(zip(("alpha", "beta"), numbers, strict=False)))


def _activated(op: Builder, y: Expr, activation: str | None, numbers: Mapping[str, Any]) -> Expr:
    if not activation:
        return y
    if not schemas.history(("", activation)):
        raise Error(f"its activation {activation} is not a standard op")
    given = {name: number for name, number in numbers.items() if number is not None}
    return op[activation](y, outputs=1, **given)[0]


@decomposition("SimplifiedLayerNormalization")
def simplified_layer_norm(
    op: Builder, x: Expr, scale: Expr, *, axis: int, epsilon: float
) -> tuple[Expr, Expr]:
    """Decomposes this older name of RMSNormalization directly, since that op needs opset 23."""
    wide = idioms.widened(op, x)
    inverse = 1.0 / op.Sqrt(op.ReduceMean(wide * wide, idioms.trailing_axes(x, axis)) + epsilon)
    y = idioms.cast(op, wide * inverse, scale) * scale
    return y, idioms.cast(op, inverse, ir.DataType.FLOAT)


@decomposition("com.microsoft::SkipLayerNormalization")
def skip_layer_norm(
    op: Builder,
    x: Expr,
    skip: Expr,
    scale: Expr,
    shift: Expr | None = None,
    bias: Expr | None = None,
    *,
    epsilon: float,
) -> Results:
    total = x + skip if bias is None else x + skip + bias
    return *op.LayerNormalization(total, scale, shift, epsilon=epsilon, outputs=3), total


@decomposition("com.microsoft::SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    op: Builder, x: Expr, skip: Expr, scale: Expr, bias: Expr | None = None, *, epsilon: float
) -> Results:
    total = x + skip if bias is None else x + skip + bias
    y, inverse = simplified_layer_norm(op, total, scale, axis=-1, epsilon=epsilon)
    return y, idioms.zeros_like(op, inverse), inverse, total


@decomposition("com.microsoft::EmbedLayerNormalization")
def embed_layer_norm(
    op: Builder,
    ids: Expr,
    segment_ids: Expr | None,
    words: Expr,
    places: Expr,
    segments: Expr | None,
    scale: Expr,
    shift: Expr,
    mask: Expr | None = None,
    positions: Expr | None = None,
    *,
    epsilon: float,
) -> Results:
    if positions is None:
        positions = idioms.positions(op, idioms.extent(op, ids, 1))
    total = op.Gather(words, ids) + op.Gather(places, positions)
    if segments is not None and segment_ids is not None:
        total += op.Gather(segments, segment_ids)
    is_word = (
        idioms.zeros_like(op, ids) if mask is None else idioms.cast(op, op.Equal(mask, 1), ids)
    )
    lengths = op.ReduceSum(is_word, [1], keepdims=0)
    return op.LayerNormalization(total, scale, shift, epsilon=epsilon), lengths, total


@decomposition("com.microsoft::GemmFastGelu")
def gemm_fast_gelu(op: Builder, x: Expr, w: Expr, bias: Expr | None = None) -> Results:
    return fast_gelu(op, x @ w, bias)


@decomposition("com.microsoft::BiasAdd")
def bias_add(op: Builder, x: Expr, bias: Expr, skip: Expr) -> Results:
    return x + bias + skip


@decomposition("com.microsoft::BiasSplitGelu")
def bias_split_gelu(op: Builder, x: Expr, bias: Expr) -> Results:
    half = idioms.divided(idioms.extent(op, bias, 0), 2)
    left, right = op.Split(x + bias, [half, half], axis=-1, outputs=2)
    return left * gelu(op, right)


@decomposition("com.microsoft::ScaledSiLU")
def scaled_silu(op: Builder, x: Expr, scale: Expr | None = None, *, alpha: float) -> Results:
    z = idioms.scaled(x, alpha) if scale is None else x * idioms.cast(op, op.Reshape(scale, []), x)
    return z * op.Sigmoid(z)


@decomposition("com.microsoft::GatedAdd")
def gated_add(op: Builder, x: Expr, y: Expr, gate: Expr, weight: Expr | None = None) -> Results:
    return x + y * (gate if weight is None else op.Sigmoid(gate @ weight))


def _rms_in_groups(op: Builder, x: Expr, width: idioms.Extent, epsilon: float) -> Expr:
    """Divides each run of `width` elements by its root mean square, in float32 at least."""
    rows = op.Reshape(idioms.widened(op, x), [-1, width])
    return rows / op.Sqrt(op.ReduceMean(rows * rows, [1]) + epsilon)


@decomposition("com.microsoft::GatedRMSNorm")
def gated_rms_norm(
    op: Builder, x: Expr, scale: Expr, gate: Expr, *, activation: str, epsilon: float
) -> Results:
    rows = _rms_in_groups(op, x, idioms.extent(op, scale, 0), epsilon)
    y, z = idioms.reshape_like(op, rows * idioms.cast(op, scale, rows), x), idioms.widened(op, gate)
    return idioms.cast(op, y * (op.Sigmoid(z) if activation == "sigmoid" else z * op.Sigmoid(z)), x)


@decomposition("com.microsoft::BranchwiseRMSNorm")
def branchwise_rms_norm(
    op: Builder, x: Expr, scale: Expr | None = None, *, num_branches: int, epsilon: float
) -> Results:
    width = idioms.divided(idioms.extent(op, x, -1), num_branches or 1)
    y = _rms_in_groups(op, x, width, epsilon)
    if scale is not None:
        weights = op.Reshape(idioms.cast(op, scale, y), [-1])
        y = op.Reshape(y, [-1, idioms.extent(op, weights, 0)]) * weights
    return idioms.cast(op, idioms.reshape_like(op, y, x), x)


@decomposition("com.microsoft::LinearAttentionGate")
def linear_attention_gate(
    op: Builder, a: Expr, bias: Expr, decay_scale: Expr, b: Expr | None = None
) -> Results:
    decay = decay_scale * op.Softplus(idioms.cast(op, a, bias) + bias)
    return idioms.cast(op, decay, a), None if b is None else op.Sigmoid(b)
