"""Activations."""

import math

import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import fallback
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.elements import (
    is_float,
    require_float,
)
from acdc.passes.decompositions.rules.transcendental import small_log1p

GELU_TANH_SCALE, GELU_TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
_NO_RANDOM_KERNELS = 22


@decomposition("Relu")
def relu(op: Builder, x: Expr) -> Results:
    return op.Max(x, 0)


@fallback("Relu")
def relu_by_clip(op: Builder, x: Expr) -> Results:
    return op.Clip(x, 0, math.inf if is_float(x) else None)  # left out, it is the largest float


@decomposition("LeakyRelu")
def leaky_relu(op: Builder, x: Expr, *, alpha: float) -> Results:
    return op.Where(x > 0, x, x * alpha)


@fallback("LeakyRelu")
def leaky_relu_by_relu(op: Builder, x: Expr, *, alpha: float) -> Results:
    return op.Relu(x) + op.Relu(-x) * -alpha


@decomposition("PRelu")
def prelu(op: Builder, x: Expr, slope: Expr) -> Results:
    return op.Where(x > 0, x, x * slope)


@fallback("PRelu")
def prelu_by_relu(op: Builder, x: Expr, slope: Expr) -> Results:
    require_float(x)
    return op.Relu(x) - op.Relu(-x) * slope


@decomposition("ThresholdedRelu")
def thresholded_relu(op: Builder, x: Expr, *, alpha: float) -> Results:
    return op.Where(x > alpha, x, 0)


@decomposition("Elu")
def elu(op: Builder, x: Expr, *, alpha: float) -> Results:
    return op.Where(x > 0, x, idioms.scaled(op.Exp(x) - 1, alpha))


@fallback("Elu")
def elu_by_relu(op: Builder, x: Expr, *, alpha: float) -> Results:
    return op.Relu(x) + idioms.scaled(op.Exp(-op.Relu(-x)) - 1, alpha)


@decomposition("Selu")
def selu(op: Builder, x: Expr, *, alpha: float, gamma: float) -> Results:
    return op.Elu(x, alpha=alpha) * gamma


@decomposition("Celu")
def celu(op: Builder, x: Expr, *, alpha: float) -> Results:
    return op.Where(x > 0, x, (op.Exp(x / alpha) - 1) * alpha)


@fallback("Celu")
def celu_by_relu(op: Builder, x: Expr, *, alpha: float) -> Results:
    return op.Relu(x) + (op.Exp(op.Relu(-x) / -alpha) - 1) * alpha


@decomposition("Clip")
def clip(op: Builder, x: Expr, low: Expr | None = None, high: Expr | None = None) -> Results:
    # onnxruntime takes a bound of shape [1] too, which must not give a scalar x an axis.
    low, high = (b if b is None or b.fact.shape == () else op.Reshape(b, []) for b in (low, high))
    raised = x if low is None or low.constant == -math.inf else op.Max(x, low)
    return raised if high is None or high.constant == math.inf else op.Min(raised, high)


@decomposition("HardSigmoid")
def hard_sigmoid(op: Builder, x: Expr, *, alpha: float, beta: float) -> Results:
    return op.Clip(x * alpha + beta, 0.0, 1.0)


@decomposition("HardSwish")
def hard_swish(op: Builder, x: Expr) -> Results:
    return x * op.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@decomposition("Swish", "com.microsoft::QuickGelu")
def swish(op: Builder, x: Expr, *, alpha: float) -> Expr:
    return x * op.Sigmoid(idioms.scaled(x, alpha))


@decomposition("Softplus")
def softplus(op: Builder, x: Expr) -> Results:
    return op.Max(x, 0) + small_log1p(op, op.Exp(-op.Abs(x)))


@decomposition("Softsign")
def softsign(op: Builder, x: Expr) -> Results:
    return x / (op.Abs(x) + 1)


@decomposition("Mish")
def mish(op: Builder, x: Expr) -> Results:
    return x * op.Tanh(op.Softplus(x))


@decomposition("Gelu", "com.microsoft::Gelu")
def gelu(op: Builder, x: Expr, *, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        bend = op.Tanh((x + x * x * x * GELU_TANH_CUBIC) * GELU_TANH_SCALE)
    else:
        bend = op.Erf(x * math.sqrt(0.5))
    return x * 0.5 * (bend + 1)


@decomposition("Gelu", "com.microsoft::Gelu", approximate=True, max_error=4.8e-4)
def gelu_by_tanh(op: Builder, x: Expr) -> Results:
    return gelu(op, x, approximate="tanh")


@decomposition("com.microsoft::FastGelu")
def fast_gelu(op: Builder, x: Expr, bias: Expr | None = None) -> Results:
    return gelu(op, x if bias is None else x + bias, approximate="tanh")


@decomposition("com.microsoft::BiasGelu")
def bias_gelu(op: Builder, x: Expr, bias: Expr) -> Results:
    return gelu(op, x + bias)


@decomposition("SwiGLU")
def swiglu(op: Builder, gate: Expr, x: Expr, *, alpha: float) -> Results:
    return swish(op, gate, alpha=alpha) * x


@decomposition("GeGLU")
def geglu(op: Builder, gate: Expr, x: Expr, *, approximate: str) -> Results:
    return gelu(op, gate, approximate=approximate) * x


@decomposition("Shrink")
def shrink(op: Builder, x: Expr, *, bias: float, lambd: float) -> Results:
    wide = idioms.widened(op, x) if is_float(x) else idioms.cast(op, x, ir.DataType.FLOAT)
    inner = op.Where(wide > lambd, wide - bias, 0)
    return idioms.cast(op, op.Where(wide < -lambd, wide + bias, inner), x)


@decomposition("Affine")
def affine(op: Builder, x: Expr, *, alpha: float, beta: float) -> Results:
    return x * alpha + beta


@decomposition("ScaledTanh")
def scaled_tanh(op: Builder, x: Expr, *, alpha: float, beta: float) -> Results:
    return op.Tanh(x * beta) * alpha


@decomposition("ParametricSoftplus")
def parametric_softplus(op: Builder, x: Expr, *, alpha: float, beta: float) -> Results:
    return op.Softplus(x * beta) * alpha


@decomposition("Dropout")
def dropout(
    op: Builder,
    x: Expr,
    ratio: Expr | None = None,
    training: Expr | None = None,
    *,
    seed: int | None,
) -> Results:
    if training is None or training.fact.integers == [0]:
        return x, idioms.filled(op, idioms.shape_of(op, x), True, op(True))
    if op.opset >= _NO_RANDOM_KERNELS:
        raise Error("onnxruntime has no other random op in this opset. Add --opset 21")
    real = ir.DataType.FLOAT
    share = (op(0.5) if ratio is None else idioms.cast(op, ratio, real)) * op.Cast(
        training, to=real
    )
    is_kept = op.GreaterOrEqual(op.RandomUniformLike(x, dtype=real, seed=seed), share)
    return x * idioms.cast(op, op.Cast(is_kept, to=real) / (1 - share), x), is_kept
