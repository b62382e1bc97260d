"""What a target that computes in float16 gets, judged in real float16."""

import kit
import numpy as np
import pytest
from equivalence import assert_same, with_weights

import acdc
from acdc.runtime.engine import Engine
from acdc.runtime.judge.reference import Reference

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(1, 4, 64)).astype(np.float32)
STORED = {"two": 2, "tiny": 1e-6, "big": 400, "step": 0.01, "lowest": -3.4e38, "zero": 0}
STORED = {name: np.array(x, np.float32) for name, x in STORED.items()}
STORED |= {"last": np.array([-1]), "scale": (64,), "none": np.array(0, np.int8)}
STORED |= {"codes": RANDOM.integers(0, 60, (64, 3), np.int8)}
PATTERNS = {
    "squares": """h = Mul(x, big) p = Pow(h, two) m = ReduceMean(p, last) a = Add(m, tiny)
        s = Sqrt(a) r = Reciprocal(s) n = Mul(h, r) y = Mul(scale, n)""",
    "sums of codes": """p = Abs(x) q, s, z = DynamicQuantizeLinear(p)
        m = MatMulInteger(q, codes, z, none) f = Cast<to = 1>(m) t = Mul(s, step) y = Mul(f, t)""",
    "a row that is all masked": """c = Less(x, big) m = Where(c, lowest, zero) a = Add(x, m)
        p = Softmax(a) y = ReduceSum(p, last)""",
}


def model_of(body, **others):
    model = kit.parse(f"g (float[1, 4, 64] x) => (float[] y) {{ {body} }}")
    return with_weights(model, **STORED | others)


@np.errstate(all="ignore")
def in_float16(result):
    def rounded(*place):
        x = place[-1]
        return np.asarray(x.astype(np.float16), np.float32) if x.dtype == np.float32 else x

    return Reference(result.model, Engine()).run({"x": X}, rounded, rounded)["y"]


@pytest.mark.parametrize("name", PATTERNS)
def test_what_would_overflow_is_rewritten(name, tmp_path):
    (target := tmp_path / "npu.toml").write_text("[runtime]\nname = 'npu'\nfloat16 = true")
    wanted = kit.run(model := model_of(PATTERNS[name]), x=X)["y"]
    assert not np.allclose(in_float16(acdc.rewrite(model)), wanted, 0.5)
    result = acdc.rewrite(model, target=target)
    np.testing.assert_allclose(kit.run(result, optimize=False, x=X)["y"], wanted, 1e-4, 1e-6)
    np.testing.assert_allclose(in_float16(result), wanted, 1e-2, 1e-3)


def test_a_target_with_gelu_and_no_erf_needs_no_approximation():
    model = kit.parse(
        """g (float[4] x) => (float[4] y) <float root = {1.4142135}, float one = {1},
        float half = {0.5}> { a = Div(x, root) e = Erf(a) b = Add(e, one) c = Mul(x, b)
        y = Mul(c, half) }"""
    )
    result = acdc.rewrite(model, target="qnn")
    assert kit.op_types(result) == ["Gelu"]
    assert_same(model, result)


@pytest.mark.parametrize("source", ["float", "int32"])
def test_tensorrt_gets_no_uint8_between_casts(source):
    model = kit.parse(
        f"g ({source}[3] x) => (float[3] y) {{ b = Cast<to=2>(x) y = Cast<to=1>(b) }}"
    )
    x = kit.floats(0.5, 7.9, 255) if source == "float" else np.int32([-1, 7, 300])
    result = acdc.rewrite(model, target="tensorrt")
    assert all(node.attributes.get_int("to") != 2 for node in result.model.graph)
    assert kit.run(result, x=x)["y"].tolist() == kit.run(model, x=x)["y"].tolist()


@pytest.mark.parametrize("zeros", [(), (384,)])
def test_weights_that_come_out_of_a_pattern_get_the_form_that_the_target_takes(zeros):
    stored = {"codes": np.resize(STORED["codes"], (64, 384)), "none": np.zeros(zeros, np.int8)}
    model = model_of(PATTERNS["sums of codes"], step=np.full(384, 0.01, np.float32), **stored)
    result = acdc.rewrite(model, target="rknn")
    assert "DequantizeLinear" in kit.op_types(result)
    found, wanted = (kit.run(one, optimize=False, x=X)["y"] for one in (result, model))
    np.testing.assert_allclose(found, wanted, 1e-4)


def test_a_bias_in_steps_of_the_sums_leaves_them_only_as_an_approximation(tmp_path):
    (target := tmp_path / "npu.toml").write_text("[runtime]\nname = 'npu'\nfloat16 = true")
    model = kit.parse(
        """g (float[1, 4, 64] x) => (float[] y) <float[2] b = {900, -3}, int64[3] c = {1, 2, 1}> {
        q, s, z = DynamicQuantizeLinear(x) m = ConvInteger(q, w, z, middle) t = Mul(s, step)
        d = Div(b, t) f = Floor(d) n = Cast<to = 6>(f) r = Reshape(n, c) a = Add(m, r)
        h = Cast<to = 1>(a) y = Mul(h, t) }"""
    )
    codes = RANDOM.integers(0, 255, (2, 4, 3), np.uint8)
    model = with_weights(model, w=codes, middle=np.array(120, np.uint8), step=STORED["step"])
    assert "Floor" in kit.op_types(acdc.rewrite(model, target=target))
    result = acdc.rewrite(model, target=target, approximate=True)
    assert "ConvInteger" in result.report.approximated and "Floor" not in kit.op_types(result)
    wanted = kit.run(model, x=X)["y"]
    np.testing.assert_allclose(kit.run(result, x=X)["y"], wanted, atol=1e-3)
    np.testing.assert_allclose(in_float16(result), wanted, 1e-2, 0.2)
