"""Elementwise gradients at ordinary points, at kinks and at infinities."""

import kit
import numpy as np
import pytest
import torch
from derivatives import draw, match, model_of
from torch.nn import functional

import acdc

INSIDE, AROUND_ZERO = [-0.9, -0.2, 0.0, 0.4, 0.8], [-3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 3.0, 4.0]
UNARY = {
    "Tan": (torch.tan, INSIDE),
    "Asin": (torch.asin, INSIDE),
    "Acos": (torch.acos, INSIDE),
    "Atan": (torch.atan, AROUND_ZERO),
    "Sinh": (torch.sinh, AROUND_ZERO),
    "Cosh": (torch.cosh, AROUND_ZERO),
    "Asinh": (torch.asinh, AROUND_ZERO),
    "Acosh": (torch.acosh, [1.1, 2.0, 300.0]),
    "Atanh": (torch.atanh, INSIDE),
    "Erf": (torch.erf, AROUND_ZERO),
    "Gelu": (functional.gelu, [*AROUND_ZERO, 300.0]),
    'Gelu<approximate = "tanh">': (lambda x: functional.gelu(x, approximate="tanh"), [-1.0, 300.0]),
    "Mish": (functional.mish, [*AROUND_ZERO, -100.0, 100.0]),
    "HardSwish": (functional.hardswish, AROUND_ZERO),
    "HardSigmoid<alpha = 0.16666667>": (lambda x: functional.relu6(x + 3) / 6, AROUND_ZERO),
    "Softsign": (functional.softsign, AROUND_ZERO),
    "Softplus": (functional.softplus, [*AROUND_ZERO, -100.0, 100.0]),
    "Elu": (functional.elu, [-2.0, -0.1, 0.1, 1000.0]),
    "Selu": (functional.selu, [-2.0, -0.1, 0.1, 1000.0]),
    "LeakyRelu": (functional.leaky_relu, AROUND_ZERO),
    "ThresholdedRelu": (lambda x: functional.threshold(x, 1, 0), AROUND_ZERO),
    "Shrink<bias = 0.5>": (functional.softshrink, AROUND_ZERO),
}
WITH_DOUBLE_KERNELS = {
    "Sqrt": torch.sqrt,
    "Log": torch.log,
    "Exp": torch.exp,
    "Sin": torch.sin,
    "Cos": torch.cos,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Reciprocal": torch.reciprocal,
    "Abs": torch.abs,
    "Relu": torch.relu,
    "Shrink<bias = 0.5>": functional.softshrink,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("call", UNARY)
def test_unary_ops(call, dtype):
    reference, x = UNARY[call]
    match(f"y = {call}(x)", lambda x: reference(x), dtype=dtype, opset=20, x=x)


@pytest.mark.parametrize("call", WITH_DOUBLE_KERNELS)
def test_unary_ops_in_double(call):
    match(f"y = {call}(x)", lambda x: WITH_DOUBLE_KERNELS[call](x), dtype=np.float64, x=[0.3, 2.0])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("call", "reference"),
    [
        ("Mod<fmod = 1>", torch.fmod),
        ("Mod", torch.remainder),
        ("Div", torch.div),
        ("Min", torch.minimum),
    ],
)
def test_binary_ops(call, reference, dtype):
    arrays = {"a": draw(2, 1, 4) * 3, "b": [[0.75], [-1.25], [2.0]]}
    match(f"y = {call}(a, b)", lambda a, b: reference(a, b), dtype=dtype, opset=28, **arrays)


def test_prelu():
    for order, x in ((1, [[0, 1.0], [-1, 0]]), (2, draw(3, 2))):
        match("y = PRelu(x, s)", lambda x, s: functional.prelu(x, s), order=order, x=x, s=draw(2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pow(dtype):
    def reference(x, e):
        return x**e

    match("y = Pow(x, e)", reference, dtype=dtype, x=[[0.5], [2.0]], e=[-1.5, 1.0, 2.0])
    match(
        "y = Pow(x, e)", reference, dtype=dtype, order=1, x=[[0.0], [2.0]], e=[0.0, 1.5, 1.0, 2.0]
    )


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1])
def test_pow_of_a_constant_integer(exponent):
    x = [-2.0, 0.0, 0.5] if exponent >= 0 else [-2.0, 0.5]
    match("y = Pow(x, n)", lambda x: x**exponent, stored=f"int64 n = {{{exponent}}}", x=x)


def test_clip_with_trainable_bounds():
    def reference(x, low, high):
        return torch.where(x < low, low, torch.where(x > high, high, x))

    match("y = Clip(x, low, high)", reference, sizes="fixed", x=AROUND_ZERO, low=-1.0, high=1.0)


NUMBERS = "float zero = {0}, float one = {1}, float half = {0.5}"


@pytest.mark.parametrize(
    ("branch", "reference"),
    [
        ("b = Log(x)", torch.log),
        ("b = Sqrt(x)", torch.sqrt),
        ("b = Div(one, x)", torch.reciprocal),
        ("b = Pow(x, half)", torch.sqrt),
        ("l = Log(x)  b = Mul(x, l)", lambda x: x * x.log()),
        ("s = Sin(x)  b = Div(s, x)", lambda x: x.sin() / x),
        ("r = Sqrt(x)  t = Transpose(r)  b = Tanh(t)", lambda x: x.sqrt().tanh()),
    ],
)
def test_an_untaken_branch_gives_no_nan(branch, reference):
    def selected(x):
        return torch.where(x > 0, reference(torch.where(x > 0, x, 1)), 0)

    body = f"{branch}  c = Greater(x, zero)  y = Where(c, b, zero)"
    match(body, selected, stored=NUMBERS, x=[-1.0, 0.0, 0.5, 2.0])


def test_an_overflow_in_an_untaken_branch_gives_no_nan():
    match(
        "e = Exp(x)  c = Less(x, limit)  y = Where(c, e, x)",
        lambda x: torch.where(x < 50, x.clamp(max=50).exp(), x),
        stored="float limit = {50}",
        x=[1.0, 1000.0],
    )


def test_missing_labels_give_no_nan():
    match(
        "d = Sub(x, t)  s = Mul(d, d)  c = IsNaN(t)  y = Where(c, zero, s)",
        lambda x: (x - 1) ** 2 * torch.tensor([1, 0]),
        stored=NUMBERS + ", float[2] t = {1, nan}",
        x=[3.0, 4.0],
    )


def first_derivative(body):
    model = model_of(body, {"x": kit.floats(0, 0)}, stored=NUMBERS)
    return acdc.rewrite(model, grad="y", wrt="x")


def test_a_nan_in_a_taken_branch_stays():
    result = first_derivative("r = Sqrt(x)  c = Less(x, zero)  y = Where(c, r, zero)")
    gradient = kit.run(result, x=kit.floats(-1, 1), y_grad=kit.floats(1, 1))["x_grad"]
    np.testing.assert_equal(gradient, [np.nan, 0])


def test_a_zero_seed_keeps_the_derivative_by_the_seed():
    first = first_derivative("l = Log(x)  c = Greater(x, zero)  y = Where(c, l, zero)")
    second = acdc.rewrite(first.to_proto(), grad="x_grad", wrt="y_grad", seed="ones")
    outputs = kit.run(second, x=kit.floats(0, 2), y_grad=kit.floats(0, 0))
    np.testing.assert_equal(outputs[second.report.gradients["y_grad"]], [0, 0.5])


@pytest.mark.parametrize(
    "body",
    [
        "l = Log(x)  y = Relu(l)",
        "l = Log(x)  y = LeakyRelu(l)",
        "s = Div(x, half)  c = Less(x, one)  y = Where(c, s, zero)",
        "l = Log(x)  m = MatMul(l, l)  c = Less(m, one)  y = Where(c, m, zero)",
    ],
)
def test_other_graphs_pay_nothing_for_untaken_branches(body):
    assert "IsNaN" not in kit.op_types(first_derivative(body))
