"""Decompositions against onnxruntime's kernels, at extremes, in every type, on random calls."""

import math
import random
from functools import partial

import kit
import numpy as np
import pytest
import torch
from single_ops import agrees, call, each_rule, normal, replaced, run

import acdc
from acdc.ir.runtime_facts import RUNTIME_ERRORS

words = str.split

SIZES = [
    1e-30,
    1e-10,
    1e-4,
    0.3,
    0.5,
    0.999,
    1,
    1.001,
    1.5,
    2.5,
    7,
    20,
    89,
    100,
    1e4,
    1e30,
    math.inf,
]
EXTREMES = kit.floats(0, -0.0, *SIZES, *(-size for size in SIZES))
TYPES = words("float16 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool")
UNARY = words(
    "Abs Acos Acosh Asin Asinh Atanh Ceil Celu Cosh Elu Floor Gelu HardSigmoid HardSwish "
    "IsInf IsNaN LeakyRelu Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sinh "
    "Softplus Softsign Sqrt Tan Tanh ThresholdedRelu"
)
BINARY = words("Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Pow PRelu Sub")


@pytest.mark.parametrize("op_type", UNARY)
def test_unary_ops_at_extremes(op_type, monkeypatch):
    model, feeds = call(op_type, [EXTREMES])
    assert each_rule(monkeypatch, op_type, lambda: agrees(model, feeds))


@pytest.mark.parametrize("op_type", BINARY)
def test_binary_ops_at_extremes(op_type, monkeypatch):
    values = np.append(EXTREMES, kit.floats(math.nan, 3, -3, 1e-40))
    if op_type == "PRelu":
        values = values[np.isfinite(values)]
    model, feeds = call(op_type, np.meshgrid(values, values))
    assert each_rule(monkeypatch, op_type, lambda: agrees(model, feeds, atol=1e-37))


@pytest.mark.parametrize("op_type", ["Max", "Min", "Relu", "Abs", "Sign", "Round", "Floor", "Tanh"])
def test_nan_stays_nan(op_type, monkeypatch):
    operands = [kit.floats(math.nan, 1), kit.floats(1, math.nan)]
    model, feeds = call(op_type, operands if op_type in BINARY else [operands[0][:1]])

    def check():
        assert np.isnan(replaced(model, feeds)).all()

    assert each_rule(monkeypatch, op_type, check)


@pytest.mark.parametrize(
    ("op_type", "oracle"),
    [
        *(("Expm1", torch.expm1), ("Log1p", torch.log1p), ("Tanh", torch.tanh)),
        *(("Sinh", torch.sinh), ("Asinh", torch.asinh), ("Atanh", torch.atanh)),
        *(("Sigmoid", torch.sigmoid), ("Softplus", torch.nn.functional.softplus)),
        ("LogCumSumExp", lambda x: torch.logcumsumexp(x, 0)),
    ],
)
def test_small_results_keep_their_digits(op_type, oracle):
    """onnxruntime does not load opset 29, so the result is run as the opset of its own ops."""
    x = np.sort(np.concatenate([EXTREMES, np.geomspace(1e-9, 80, 300, dtype=np.float32) * -1]))
    model, feeds = call(op_type, [x], opset=29)
    result = acdc.rewrite(model, deny=op_type).to_proto()
    result.opset_import[0].version = 21
    wanted = oracle(torch.tensor(x).double()).float().numpy()
    np.testing.assert_allclose(run(result, feeds)[0], wanted, rtol=2e-6, atol=1e-37)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.5, -2.5, 0.75, 40])
def test_a_constant_exponent(exponent):
    x = EXTREMES[(-math.inf < EXTREMES) & ~((EXTREMES == 0) & np.signbit(EXTREMES))]
    model, feeds = call("Pow", [x, np.float32(exponent)], stored=[1])
    agrees(model, feeds, ["Exp"] * (exponent not in (0.75, 40)), atol=1e-37)


@pytest.mark.parametrize(
    "op_type",
    words(
        "Softmax LogSoftmax ReduceLogSumExp ReduceMean ReduceSum ReduceL1 ReduceL2 ReduceMax "
        "ReduceMin CumSum Hardmax LpNormalization"
    ),
)
def test_rows_of_extremes(op_type, monkeypatch):
    rows = [[100, 101, 99], [-100, -101, -99], [1e4, -1e4, 0], [-1e4, -1e4, -1e4], [0, 0, 0]]
    rows += [[-math.inf, 0, 1], [-math.inf] * 3, [1, math.inf, 2]]
    axis = {"Red": [np.array([1])], "Cum": [np.array(1)]}.get(op_type[:3], [])
    model, feeds = call(op_type, [kit.floats(*rows), *axis], stored=[1], open_sizes=True)
    assert each_rule(monkeypatch, op_type, lambda: agrees(model, feeds))


def test_where_and_trilu_hold_back_what_they_do_not_choose():
    wild = kit.floats([math.nan, math.inf, 1], [-math.inf, 2, math.nan], [math.inf, math.nan, 3])
    agrees(*call("Where", [np.isfinite(wild), wild, kit.floats(7)], open_sizes=True))
    agrees(*call("Trilu", [wild], open_sizes=True), also=["Where"])


def test_an_ignored_target_may_have_no_probability():
    scores, target = kit.floats([-math.inf, 0], [1e4, -1e4], [100, 101]), np.array([-100, 1, 0])
    model, feeds = call("SoftmaxCrossEntropyLoss", [scores, target], {"ignore_index": -100})
    loss = torch.nn.functional.cross_entropy(torch.tensor(scores), torch.tensor(target))
    agrees(model, feeds, wanted=[loss.numpy()])


def _typed_calls(dtype):
    limits = np.iinfo(dtype) if "int" in dtype else None
    x = np.array([[limits.min, limits.max] if limits else [-300, 300], [0, 1], [5, 7]], dtype)
    small = np.array([[3, 1], [2, 1], [5, 7]], dtype)
    for op_type in BINARY:
        yield call(op_type, [small if op_type == "Pow" else x, small[::-1]])
    for op_type in ("Abs", "Neg", "Sign", "Relu", "Trilu", "Identity", "Tanh", "Round"):
        yield call(op_type, [x])
    for op_type in ("ReduceMin", "ReduceMax", "ArgMin", "ArgMax"):
        yield call(op_type, [x])
    for op_type in ("ReduceMean", "ReduceSum", "ReduceL2", "Shrink", "EyeLike"):
        yield call(op_type, [small])
    yield call("Where", [np.array([True, False]), x, small])
    yield call("Expand", [x, np.array([2, 1, 1])], stored=[1])
    yield call("Tile", [x, np.array([2, 3])], stored=[1])
    yield call("Pad", [x, np.array([1, 0, 0, 2])], stored=[1])
    yield call("CumSum", [small, np.array(0)], stored=[1])
    yield call("MatMul", [small, small.T])


@pytest.mark.parametrize("dtype", TYPES)
def test_a_replacement_runs_in_the_types_that_its_op_runs_in(dtype, monkeypatch):
    refused = set()
    for model, feeds in _typed_calls(dtype):
        try:
            wanted = run(model, feeds)
        except RUNTIME_ERRORS:
            continue
        op_type = model.graph.node[0].op_type
        if not each_rule(monkeypatch, op_type, partial(agrees, model, feeds, wanted=wanted)):
            refused.add(op_type)
    assert refused <= {"Div", "Pow", "MatMul"}


@pytest.mark.parametrize("seed", range(40))
def test_random_einsums(seed):
    draw = random.Random(seed)
    sizes = {letter: draw.choice([2, 3]) for letter in "abcdE"}
    terms = [
        "".join(draw.choices("abcdE", k=draw.randint(0, 3))) for _ in range(draw.randint(1, 4))
    ]
    letters = sorted(set("".join(terms)))
    result, arrays = "".join(draw.sample(letters, draw.randint(0, len(letters)))), []
    for index, term in enumerate(terms):
        own = {letter: 1 if draw.random() < 0.2 else size for letter, size in sizes.items()}
        shape, cut = [own[letter] for letter in term], draw.randint(0, len(term))
        if seed % 2:
            shape[cut:cut] = [draw.choice([1, 2]), 3][draw.randint(0, 2) :]
            terms[index] = f"{term[:cut]}...{term[cut:]}"
        arrays.append(normal(*shape, seed=index))
    equation = ",".join(terms) + (f"->{result}{'...' * (seed % 2)}" if seed % 5 else "")
    wanted = torch.einsum(equation, *map(torch.tensor, arrays)).numpy()
    model, feeds = call("Einsum", arrays, {"equation": equation}, open_sizes=seed % 3 == 0)
    agrees(model, feeds, wanted=[wanted], atol=1e-5)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("op_type", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_random_recurrences(op_type, gates, seed):
    draw = random.Random(f"{op_type}{seed}")
    direction = draw.choice(["forward", "reverse", "bidirectional"])
    count, settings = 1 + (direction == "bidirectional"), {"direction": direction, "hidden_size": 3}
    optional = [normal(count, 6 * gates), np.int32([4, 0, 2]), normal(count, 3, 3)]
    optional += [normal(count, 3, 3, seed=1), normal(count, 9)] * (op_type == "LSTM")
    arrays = [normal(4, 3, 2), normal(count, 3 * gates, 2), normal(count, 3 * gates, 3, seed=2)]
    arrays += [x if draw.random() < 0.6 else None for x in optional]
    choices = {"clip": 0.8, "GRU": "linear_before_reset", "LSTM": "input_forget"}
    settings |= {"clip": 0.8} if draw.random() < 0.3 else {}
    settings |= {choices[op_type]: draw.randint(0, 1)} if gates > 1 else {}
    if draw.random() < 0.4:
        functions = ["Softsign", "Sigmoid", "Tanh"]
        settings["activations"] = draw.choices(functions, k=count * max(gates - 1, 1))
    outputs, is_open = 2 + (op_type == "LSTM"), seed % 2
    model, feeds = call(op_type, arrays, settings, outputs, 13 + seed, open_sizes=is_open)
    agrees(model, feeds, also=[] if is_open else ["Loop"], atol=1e-5)


def test_a_batch_first_lstm_is_the_other_transposed():
    x, w, r, h = normal(4, 2, 3), normal(2, 8, 3), normal(2, 8, 2), normal(2, 2, 2)
    settings = {"hidden_size": 2, "direction": "bidirectional"}
    y, *finals = run(*call("LSTM", [x, w, r, None, None, h], settings, 3))
    first = [x.swapaxes(0, 1), w, r, None, None, h.swapaxes(0, 1)]
    wanted = [y.transpose(2, 0, 1, 3), *(final.swapaxes(0, 1) for final in finals)]
    agrees(*call("LSTM", first, settings | {"layout": 1}, 3), wanted=wanted, atol=1e-5)


X, CODES = normal(2, 3, 4), np.arange(24, dtype=np.int8).reshape(2, 3, 4) * 5
SCALES = np.abs(normal(2, 3, 2)) / 50
OTHERS = [
    ("GatherND", [X, np.array([[[1, -1]], [[0, 2]]])], {}),
    ("GatherND", [X, np.array([[[1], [-1]], [[0], [2]]])], {"batch_dims": 1}),
    ("GatherElements", [X, np.int32([[[1, -1], [0, 3]]])], {"axis": -1}),
    ("GlobalLpPool", [X], {"p": 3}),
    ("Pad", [X, np.array([0, -1, 2, 0, 1, -1])], {"mode": "reflect"}),
    ("Pad", [X, np.array([0, -1, 5, 0, 3, -1])], {"mode": "wrap"}),
    ("Squeeze", [X[:1, :, :1]], {}),
    ("Tile", [X, np.array([1, 0, 2])], {}),
    ("Range", [np.array(9), np.array(-3), np.array(-4)], {}),
    ("ReduceMean", [X[:, :0], np.array([1])], {}),
    ("AffineGrid", [normal(2, 2, 3), np.array([2, 1, 1, 3])], {"align_corners": 1}),
    ("AffineGrid", [normal(2, 2, 3), np.array([2, 1, 1, 3])], {}),
    ("QuantizeLinear", [EXTREMES[abs(EXTREMES) < 1e9], np.float32(1), np.int8(3)], {}),
    ("QuantizeLinear", [X, SCALES[0, :, 0]], {}),
    ("QuantizeLinear", [X, SCALES, CODES[..., :2]], {"axis": 2, "block_size": 3}),
    ("DequantizeLinear", [CODES, SCALES[0, :, 0], CODES[0, :, 0]], {"axis": -2}),
    ("DequantizeLinear", [CODES, SCALES, CODES[..., :2]], {"axis": 2, "block_size": 2}),
    ("com.microsoft::QuantizeLinear", [X, np.float32(0.01), np.uint16(300)], {}),
    ("com.microsoft::DequantizeLinear", [CODES, np.float32(0.01), np.int8(3)], {}),
    ("com.microsoft::ExpandDims", [X, np.int32(-2)], {}),
    ("com.microsoft::Trilu", [X, np.array(1)], {"upper": 0}),
    ("com.microsoft::TransposeMatMul", [X, X], {"transA": 1, "alpha": 0.5}),
    ("com.microsoft::ScaledSiLU", [X], {"alpha": 0.5}),
    ("com.microsoft::ScaledSiLU", [X, np.float32(3)], {"alpha": 0.5}),
    ("com.microsoft::GatedAdd", [X, X * 2, normal(2, 3, 1)], {}),
    ("com.microsoft::GatedRMSNorm", [X, normal(2), X + 1], {}),
    ("com.microsoft::GatedRMSNorm", [X, normal(4), X + 1], {"activation": "sigmoid"}),
    ("com.microsoft::BranchwiseRMSNorm", [X, normal(3, 4)], {}),
    ("com.microsoft::BranchwiseRMSNorm", [X, normal(2)], {"num_branches": 2}),
    ("com.microsoft::LinearAttentionGate", [X, normal(4), normal(4, seed=1)], {}),
]


@pytest.mark.parametrize(("name", "arrays", "settings"), OTHERS, ids=[c[0] for c in OTHERS])
def test_calls_that_the_node_tests_lack(name, arrays, settings):
    integers = [i for i, x in enumerate(arrays) if x.dtype == np.int64]
    agrees(*call(name, arrays, settings, open_sizes=True))
    agrees(*call(name, arrays, settings, stored=integers))


@pytest.mark.parametrize("name", ["Affine", "ScaledTanh", "ParametricSoftplus"])
def test_the_activations_that_the_standard_dropped(name):
    agrees(*call(name, [X * 30], {"alpha": 0.5, "beta": 2.0}, opset=9))


def test_fused_ops_that_have_no_float_kernel_on_the_cpu():
    x, w, bias = map(torch.tensor, (X, normal(4, 4), normal(4)))
    gelu, (left, right) = torch.nn.functional.gelu, (x + bias).chunk(2, -1)
    for name, operands, wanted in [
        ("GemmFastGelu", [x, w, bias], gelu(x @ w + bias, approximate="tanh")),
        ("BiasSplitGelu", [x, bias], left * gelu(right)),
        ("GatedAdd", [x, x * 2, x, w[:, :1]], x + x * 2 * torch.sigmoid(x @ w[:, :1])),
        ("BiasAdd", [x, bias, x * 2], x * 3 + bias),
    ]:
        model, feeds = call(f"com.microsoft::{name}", [t.numpy() for t in operands])
        agrees(model, feeds, wanted=[wanted.numpy()])


@pytest.mark.parametrize(
    ("op_type", "also", "oracle"),
    [
        ("Erf", [], torch.erf),
        ("Gelu", ["Erf"], torch.nn.functional.gelu),
        ("Sigmoid", ["Exp"], torch.sigmoid),
        ("Tanh", ["Exp"], torch.tanh),
    ],
)
def test_an_approximation_keeps_the_bound_that_it_states(op_type, also, oracle):
    x = np.append(np.linspace(-12, 12, 200_001, dtype=np.float32), EXTREMES[np.isfinite(EXTREMES)])
    model, feeds = call(op_type, [x])
    result = acdc.rewrite(model, deny=[op_type, *also], approximate=True)
    error = np.abs(run(result, feeds)[0] - oracle(torch.tensor(x).double()).numpy()).max()
    bound = result.report.approximated[op_type]
    assert bound / 5 < error <= bound


def test_gated_activations():
    gate, x = torch.tensor(X * 50), torch.tensor(X)
    for op_type, settings, wanted in [
        ("SwiGLU", {"alpha": 2.0}, gate * torch.sigmoid(2 * gate) * x),
        ("GeGLU", {}, torch.nn.functional.gelu(gate) * x),
    ]:
        model, feeds = call(op_type, [gate.numpy(), X], settings, opset=29)
        result = acdc.rewrite(model, deny=op_type).to_proto()
        result.opset_import[0].version = 21  # onnxruntime does not load opset 29
        np.testing.assert_allclose(run(result, feeds)[0], wanted, rtol=1e-5, atol=1e-5)
