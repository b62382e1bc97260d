"""Results in float16 run on ONNX's reference evaluator: onnxruntime would compute in float32."""

import kit
import numpy as np
import onnx
import pytest
from equivalence import with_weights
from onnx.reference import ReferenceEvaluator

import acdc

HALF = {"types": "float16,int64,int32,bool", "approximate": True}
LOWEST = float(np.finfo(np.float32).min)
SCORES = kit.floats([0.5, -1, 2], [1, 3, -2])
KEPT = np.array([[1, 1, 0], [1, 0, 1]])


def model_of(body, feeds, c):
    kinds = {name: "int64" if x.dtype.kind == "i" else "float" for name, x in feeds.items()}
    inputs = ", ".join(f"{kinds[name]}{list(x.shape)} {name}" for name, x in feeds.items())
    stored = "float one = {1}, float zero = {0}, float ten = {10}, int64[1] last = {-1}"
    model = kit.parse(f"g ({inputs}) => (float[] y) <{stored}> {{ {body} }}")
    return with_weights(model, c=np.array(c, np.float32))


def assert_right_in_half(model, feeds, **flags):
    wanted = kit.run(model, optimize=False, **feeds)["y"]
    proto = acdc.rewrite(model, **HALF | flags).to_proto()
    types = {x.name: x.type.tensor_type.elem_type for x in proto.graph.input}
    fitted = {n: feeds[n].astype(onnx.helper.tensor_dtype_to_np_dtype(t)) for n, t in types.items()}
    with np.errstate(all="ignore"):
        (found,) = ReferenceEvaluator(proto).run(None, fitted)
    assert found.dtype == np.float16 and np.isfinite(wanted).all()
    np.testing.assert_allclose(found, wanted, 5e-3, 1e-3)
    return proto


ADDED = "k = Cast<to = 1>(mask) hidden = Sub(one, k) b = Mul(hidden, c) s = Add(x, b)"
CHOSEN = "p = Cast<to = 9>(mask) s = Where(p, x, c)"
SOFTMAX = "y = Softmax(s)"


@pytest.mark.parametrize("types", ["float16,int64,int32,bool", "float16,int32"])
@pytest.mark.parametrize("far", [-1e5, -1e9, LOWEST])
@pytest.mark.parametrize(
    "body",
    [
        f"{ADDED} {SOFTMAX}",
        f"{CHOSEN} {SOFTMAX}",
        f"{ADDED} y = ReduceMax(s, last)",
        f"{CHOSEN} y = Sigmoid(s)",
        f"{ADDED} m = Max(s, c) t = Div(m, ten) y = Softmax(t)",
        f"{ADDED} e = Equal(b, c) y = Where(e, zero, x)",
    ],
)
def test_a_mask_of_any_size_still_hides(body, far, types):
    feeds = {"x": SCORES, "mask": KEPT}
    assert_right_in_half(model_of(body, feeds, far), feeds, types=types)


def test_a_mask_is_followed_out_of_a_branch():
    body = """n = ReduceSum<keepdims = 0>(x) p = Cast<to = 9>(mask) q = Greater(n, zero)
        s = If(q) <then_branch = t () => (float[2, 3] a) { a = Where(p, x, c) },
                   else_branch = f () => (float[2, 3] b) { b = Neg(x) }>"""
    feeds = {"x": SCORES, "mask": KEPT}
    assert_right_in_half(model_of(f"{body} {SOFTMAX}", feeds, -1e9), feeds)
    with pytest.raises(acdc.PolicyError, match="reaches the output 'y'"):
        acdc.rewrite(model_of(f"{body} y = Neg(s)", feeds, -1e9), **HALF)


@pytest.mark.parametrize("far", [-1e5, -1e9, LOWEST])
def test_a_mask_times_any_float_is_right_also_where_that_is_small(far):
    feeds = {"x": SCORES, "h": kit.floats([0, 2**-17, 1], [1, 1, 1])}
    feeds["x"][1] = 0
    assert_right_in_half(model_of(f"b = Mul(h, c) s = Add(x, b) {SOFTMAX}", feeds, far), feeds)


@pytest.mark.parametrize(
    ("body", "c"),
    [
        ("s = Mul(x, c) y = Log(s)", 1e9),
        (f"s = Mul(x, c) {SOFTMAX}", -1e9),
        ("y = Div(x, c)", 1e9),
        (f"{CHOSEN} y = Identity(s)", -1e9),
        (f"{CHOSEN} y = ReduceMin(s, last)", -1e9),
        (f"{CHOSEN} y = LogSoftmax(s)", -1e9),
        (f"{CHOSEN} t = Mul(s, x) y = Softmax(t)", -1e9),
        (f"{CHOSEN} t = Div(s, ten) u = Div(t, ten) y = Softmax(u)", -1e9),
        (f"t = Add(x, c) s = Sub(t, c) {SOFTMAX}", 1e9),
        (f"s = Add(x, c) {SOFTMAX}", [1e8, 2e8, 0]),
        ("y = Max(x, c)", 1e9),
        ("e = Equal(x, c) y = Where(e, zero, x)", -1e9),
        ("y = Mul(x, c)", 1e-9),
        ("y = Div(x, c)", [1, 1e-9, 1]),
        ("a = Abs(x) s = Add(a, c) r = Sqrt(s) y = Log(r)", 1e-12),
    ],
)
def test_a_constant_whose_size_would_show_is_refused(body, c):
    with pytest.raises(acdc.PolicyError, match=r"the constant .* does not fit float16"):
        acdc.rewrite(model_of(body, {"x": SCORES, "mask": KEPT}, c), **HALF)


@pytest.mark.parametrize(
    ("body", "c"),
    [
        ("y = Clip(x, zero, c)", 1e9),
        ("y = Max(x, c)", LOWEST),
        ("p = Less(x, c) y = Where(p, x, one)", 1e9),
        ("p = IsInf(x) y = Where(p, c, x)", -LOWEST),
        ("a = Abs(x) s = Add(a, c) y = Div(x, s)", [1e-9] * 4),
        ("a = Abs(x) s = Max(a, c) y = Div(x, s)", [1e-9, 1, 1e-30, 1]),
        ("p = Less(x, c) y = Where(p, one, x)", [1e-9] * 4),
        ("s = Max(x, c) y = Log(s)", 1e-12),
        ("s = Clip(x, c) y = Log(s)", 1e-10),
        ("s = Clip(x, c, ten) y = Log(s)", 1e-10),
        ("a = Abs(x) s = Add(a, c) y = Log(s)", 1e-20),
        ("y = Mul(x, c)", [1e-30, 1, 1e-9, 1]),
    ],
)
def test_bounds_and_epsilons_do_their_job(body, c):
    feeds = {"x": kit.floats(0, 3, -0.25, 50_000)}
    assert_right_in_half(model_of(body, feeds, c), feeds)


@pytest.mark.parametrize("length", ["n", 80_000])
@pytest.mark.parametrize(
    "body",
    [
        "s = ReduceSum(x, last) y = Div(s, c)",
        "q = Mul(x, x) s = ReduceSum(q, last) y = Sqrt(s)",
        "y = ReduceL2(x, last)",
    ],
)
def test_a_guard_does_not_overflow_on_a_long_axis(body, length):
    feeds = {"x": np.full(80_000, 0.25, np.float32)}
    model = model_of(body, feeds, 16_000)
    if length == "n":
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = length
    assert_right_in_half(model, feeds)


def test_a_mean_over_a_mask_survives_large_sums_and_empty_rows():
    body = """k = Cast<to = 1>(mask) t = Mul(x, k) s = ReduceSum(t, last) n = ReduceSum(k, last)
        safe = Clip(n, c) y = Div(s, safe)"""
    feeds = {"x": np.full((2, 64), 5000, np.float32), "mask": np.array([[1] * 64, [0] * 64])}
    assert_right_in_half(model_of(body, feeds, 1e-9), feeds)
