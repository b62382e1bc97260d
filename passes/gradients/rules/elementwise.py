"""Gradients of elementwise ops. At kinks and ties they follow PyTorch."""

import math
from functools import reduce

import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.passes.decompositions.rules.elementwise import GELU_TANH_CUBIC, GELU_TANH_SCALE
from acdc.passes.gradients.registry import Gradients, Outputs
from acdc.passes.gradients.registry import register_gradient as vjp

_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_BEFORE_LAYERS = {"Add", "Concat", "Dropout", "Flatten", "Reshape", "Transpose", "ReduceMean"}
_BEFORE_LAYERS |= {"AveragePool", "GlobalAveragePool", "MaxPool"}


def only_where(op: Builder, condition: Expr, g: Expr) -> Expr:
    """Selects `g` or zero. A product with a mask would turn an infinite `g` into NaN."""
    return op.Where(condition, g, 0)


@vjp("Identity", "acdc::Read")
def identity(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g


@vjp("Cast", "CastLike")
def cast(op: Builder, g: Expr, y: Expr, x: Expr, like: Expr | None = None) -> Gradients:
    return idioms.cast(op, g, x), None


@vjp("BitCast")
def bit_cast(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    if x.dtype is None or x.dtype != y.dtype:
        raise Error("reading one float type's bits as another's has no derivative.")
    return g


@vjp("Add", "Sum", broadcasts=True)
def add(op: Builder, g: Expr, y: Expr, *terms: Expr) -> Gradients:
    return (g,) * len(terms)


@vjp("Mean", broadcasts=True)
def mean(op: Builder, g: Expr, y: Expr, *terms: Expr) -> Gradients:
    return (g / len(terms),) * len(terms)


@vjp("Sub")
def sub(op: Builder, g: Expr, y: Expr, a: Expr, b: Expr) -> Gradients:
    return idioms.sum_to(op, g, a), -idioms.sum_to(op, g, b)


@vjp("Mul", broadcasts=True)
def mul(op: Builder, g: Expr, y: Expr, a: Expr, b: Expr) -> Gradients:
    return g * b, g * a


@vjp("Div")
def div(op: Builder, g: Expr, y: Expr, a: Expr, b: Expr) -> Gradients:
    to_a = g / b
    return idioms.sum_to(op, to_a, a), -idioms.sum_to(op, to_a * y, b)  # b**2 would overflow first


@vjp("Mod")
def mod(op: Builder, g: Expr, y: Expr, a: Expr, b: Expr) -> Gradients:
    wholes = op.Round((a - y) / b)  # rounded as the op did, whatever its `fmod`
    to_b = op.Where(op.IsNaN(wholes), 0, g * wholes)
    return idioms.sum_to(op, g, a), -idioms.sum_to(op, to_b, b)


@vjp("Neg")
def neg(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return -g


@vjp("Pow", broadcasts=True)
def power(op: Builder, g: Expr, y: Expr, x: Expr, exponent: Expr) -> Gradients:
    e, known = idioms.cast(op, exponent, x), exponent.constant
    n = known.item() if known is not None and known.size == 1 else None
    at_zero = op.Equal(x, 0)
    if n in (2, 3):
        slope = x * n if n == 2 else x * x * n
    elif known is not None and ((known < 0) | (known >= 1)).all():
        slope = e * op.Pow(x, e - 1)
    else:
        is_flat = op.And(at_zero, op.And(op.Not(e < 0), e < 1))  # x**0, and a root as in `sqrt`
        slope = op.Where(is_flat, 0, e * op.Pow(op.Where(is_flat, 1, x), e - 1))
    logarithm = op.Log(op.Where(op.And(at_zero, op.Not(e < 0)), 1, x))  # 0**e is flat
    return g * slope, idioms.cast(op, g * (y * logarithm), exponent)


@vjp("Max", "Min", broadcasts=True)
def extreme(op: Builder, g: Expr, y: Expr, *operands: Expr) -> Gradients:
    winners = [op.Equal(x, y) for x in operands]
    share = g / reduce(Expr.__add__, (idioms.cast(op, won, g) for won in winners))
    return tuple(only_where(op, won, share) for won in winners)


@vjp("Where", broadcasts=True)
def where(op: Builder, g: Expr, y: Expr, condition: Expr, a: Expr, b: Expr) -> Gradients:
    return None, only_where(op, condition, g), op.Where(condition, 0, g)


@vjp("Clip", broadcasts=True)
def clip(
    op: Builder, g: Expr, y: Expr, x: Expr, low: Expr | None = None, high: Expr | None = None
) -> Gradients:
    raised = x if low is None else op.Max(x, low)
    below_high = g if high is None else op.Where(raised > high, 0, g)
    return (
        below_high if low is None else op.Where(x < low, 0, below_high),
        None if low is None else only_where(op, x < low, below_high),
        None if high is None else only_where(op, raised > high, g),
    )


@vjp("Abs")
def absolute(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g * op.Sign(x)


@vjp("Reciprocal")
def reciprocal(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return -(g * y * y)


@vjp("Sqrt")
def sqrt(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    """Counts the slope at zero as 0, since a decomposed norm's gradient would be 0 * inf."""
    return g / op.Where(op.Equal(y, 0), math.inf, y + y)


@vjp("Exp")
def exp(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g * y


@vjp("Expm1")
def expm1(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g * op.Exp(x)


@vjp("Log")
def log(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g / x


@vjp("Log1p")
def log1p(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g / (1 + x)


@vjp("Sin")
def sin(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g * op.Cos(x)


@vjp("Cos")
def cos(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return -g * op.Sin(x)


@vjp("Tan")
def tan(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g * (1 + y * y)


@vjp("Asin")
def asin(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g / op.Sqrt((1 - x) * (1 + x))  # 1 - x**2 would cancel near the ends


@vjp("Acos")
def acos(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return -g / op.Sqrt((1 - x) * (1 + x))


@vjp("Atan")
def atan(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g / (1 + x * x)


@vjp("Sinh")
def sinh(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g * op.Cosh(x)


@vjp("Cosh")
def cosh(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g * op.Sinh(x)


@vjp("Tanh")
def tanh(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g * (1 - y * y)


@vjp("Asinh")
def asinh(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g / op.Cosh(y)  # the root of x**2 + 1 would overflow


@vjp("Acosh")
def acosh(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g / (op.Sqrt(x - 1) * op.Sqrt(x + 1))


@vjp("Atanh")
def atanh(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g / ((1 - x) * (1 + x))


@vjp("Sigmoid")
def sigmoid(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g * (y * (1 - y))


@vjp("Erf")
def erf(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g * op.Exp(math.log(2 / math.sqrt(math.pi)) - x * x)


@vjp("Relu")
def relu(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    if _feeds_a_layer(y.value):  # a product is ten times faster than Where
        return g * idioms.cast(op, y > 0, g)
    return only_where(op, y > 0, g)


def _feeds_a_layer(value: ir.Value, depth: int = 3) -> bool:
    """Whether a value goes only to layers, which turn an infinite gradient into NaN anyway."""
    users = [node for node in value.consumers() if node.graph is not None]  # not those just built
    return any(
        node.op_type in _LAYERS
        or (depth and node.op_type in _BEFORE_LAYERS and _feeds_a_layer(node.outputs[0], depth - 1))
        for node in users
    ) and all(node.op_type in {*_LAYERS, *_BEFORE_LAYERS, "Shape"} for node in users)


@vjp("LeakyRelu")
def leaky_relu(op: Builder, g: Expr, y: Expr, x: Expr, *, alpha: float) -> Gradients:
    if not 0 < alpha < 1:
        return op.Where(x > 0, g, g * alpha)
    return g * op.Max(idioms.cast(op, x > 0, g), alpha)


@vjp("PRelu", broadcasts=True)
def prelu(op: Builder, g: Expr, y: Expr, x: Expr, slope: Expr) -> Gradients:
    return op.Where(x > 0, g, g * slope), op.Where(x > 0, 0, g * x)


@vjp("ThresholdedRelu")
def thresholded_relu(op: Builder, g: Expr, y: Expr, x: Expr, *, alpha: float) -> Gradients:
    return only_where(op, x > alpha, g)


@vjp("Shrink")
def shrink(op: Builder, g: Expr, y: Expr, x: Expr, *, lambd: float) -> Gradients:
    return only_where(op, op.Abs(x) > lambd, g)


@vjp("Elu", "Selu")
def elu(op: Builder, g: Expr, y: Expr, x: Expr, *, alpha: float, gamma: float = 1) -> Gradients:
    return g * op.Where(x > 0, op(gamma, x), op.Exp(x) * (alpha * gamma))


@vjp("Celu")
def celu(op: Builder, g: Expr, y: Expr, x: Expr, *, alpha: float) -> Gradients:
    return g * op.Where(x > 0, 1, op.Exp(x / alpha))


@vjp("Softplus")
def softplus(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g * op.Sigmoid(x)


@vjp("Softsign")
def softsign(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    inverse = op.Reciprocal(1 + op.Abs(x))
    return g * (inverse * inverse)


@vjp("HardSigmoid")
def hard_sigmoid(op: Builder, g: Expr, y: Expr, x: Expr, *, alpha: float) -> Gradients:
    return only_where(op, op.And(y > 0, y < 1), g * alpha)


@vjp("Gelu", "com.microsoft::Gelu")
def gelu(op: Builder, g: Expr, y: Expr, x: Expr, *, approximate: str = "none") -> Expr:
    x = idioms.widened(op, x)  # in float16 the square overflows at 256
    square = x * x
    if approximate == "tanh":
        bend = op.Tanh(x * (square * (GELU_TANH_SCALE * GELU_TANH_CUBIC) + GELU_TANH_SCALE))
        inner_slope = square * (3 * GELU_TANH_SCALE * GELU_TANH_CUBIC) + GELU_TANH_SCALE
        slope = (bend + 1) * 0.5 + idioms.widened(op, y) * (1 - bend) * inner_slope
    else:
        density = op.Exp(square * -0.5 - math.log(2 * math.pi) / 2)
        slope = (op.Erf(x / math.sqrt(2)) + 1) * 0.5 + x * density
    return g * idioms.cast(op, slope, g)


@vjp("com.microsoft::BiasGelu", broadcasts=True)
def bias_gelu(op: Builder, g: Expr, y: Expr, x: Expr, bias: Expr) -> Gradients:
    return (gelu(op, g, y, x + bias),) * 2


@vjp("com.microsoft::FastGelu", broadcasts=True)
def fast_gelu(op: Builder, g: Expr, y: Expr, x: Expr, bias: Expr | None = None) -> Gradients:
    return (gelu(op, g, y, x if bias is None else x + bias, approximate="tanh"),) * 2


@vjp("Dropout")
def dropout(
    op: Builder,
    g: tuple[Expr, ...],
    y: Outputs,
    x: Expr,
    ratio: Expr | None = None,
    training: Expr | None = None,
) -> Gradients:
    if training is None or (training.constant is not None and not training.constant):
        return g[0]
    dropped = op(0.5, x) if ratio is None else idioms.cast(op, ratio, x)
    return only_where(op, y[1], g[0] / op.Where(training, 1 - dropped, 1))
