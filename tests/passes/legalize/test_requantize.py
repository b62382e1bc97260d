"""A quantized model stays one, in the form that its target takes."""

from collections import Counter

import kit
import numpy as np
import pytest
from equivalence import with_weights

import acdc
from acdc.ir.constants import stored_tensor

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-3, 3, (1, 4, 6, 6)).astype(np.float32)
STEP = 0.05
STORED = {
    "w": RANDOM.integers(-60, 60, (2, 4, 3, 3), np.int8),
    "t": kit.floats(0.002, 0.004),
    "n": np.zeros(2, np.int8),
    "b": np.array([9000, -7000], np.int32),
    "u": kit.floats(0.002, 0.004) * np.float32(0.02),
    "s": np.array(0.02, np.float32),
    "r": np.array(STEP, np.float32),
    "z": np.array(77, np.uint8),
    "relu": np.array(0, np.uint8),
}
GROUP = """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
    v = DequantizeLinear<axis = 0>(w, t, n) e = DequantizeLinear<axis = 0>(b, u)
    c = Conv(d, v, e) p = QuantizeLinear(c, r, relu) y = DequantizeLinear(p, r, relu)"""
ON_CODES = """q = QuantizeLinear(x, s, z) c = QLinearConv(q, s, z, w, t, n, r, relu, b)
    m = MaxPool<kernel_shape = [2, 2]>(c) a = com.microsoft.QLinearAdd(m, r, relu, m, r, relu, r, z)
    y = DequantizeLinear(a, r, z)"""
SIGNED = ["*izeLinear:uint8", "DequantizeLinear:int32"]
SYMMETRIC = [*SIGNED, "*izeLinear:asymmetric"]


def model_of(body, **others):
    model = kit.parse(f"g (float[1, 4, 6, 6] x) => (float[] y) {{ {body} }}")
    return with_weights(model, **STORED | others)


def assert_within(steps, model, result):
    wanted, found = (kit.run(one, optimize=False, x=X)["y"] for one in (model, result))
    assert wanted.std() > 5 * STEP and np.abs(found - wanted).max() <= steps * STEP


def test_another_sign_and_a_float_bias_need_no_permission():
    result = acdc.rewrite(model := model_of(GROUP), deny=SIGNED)
    assert Counter(kit.op_types(result)) == {"QuantizeLinear": 2, "DequantizeLinear": 3, "Conv": 1}
    assert_within(0, model, result)


def test_symmetric_codes_are_an_approximation_that_keeps_the_group_and_its_relu():
    with pytest.raises(acdc.PolicyError, match="--approximate keeps the group"):
        acdc.rewrite(model := model_of(GROUP), deny=SYMMETRIC)
    result = acdc.rewrite(model, deny=SYMMETRIC, approximate=True, break_qdq=True)
    conv = next(node for node in result.model.graph if node.op_type == "Conv")
    assert [x.producer().op_type for x in conv.inputs[:2]] == ["DequantizeLinear"] * 2
    assert "QuantizeLinear" in result.report.approximated and kit.run(result, x=X)["y"].min() == 0
    assert_within(2.1, model, result)


def test_a_broken_group_is_exact_and_still_has_its_codes():
    result = acdc.rewrite(model := model_of(GROUP), deny=SYMMETRIC, break_qdq=True)
    assert kit.op_types(result).count("QuantizeLinear") == 2 and not result.report.approximated
    assert_within(1e-3, model, result)


def test_layers_on_codes_become_groups(tmp_path):
    denied = [*SIGNED, "*QLinear*", "MaxPool:uint8"]
    (target := tmp_path / "npu.toml").write_text(f"[runtime]\nname = 'npu'\ndeny = {denied}")
    result = acdc.rewrite(model := model_of(ON_CODES), target=target)
    assert set(kit.op_types(result)) == {
        *("QuantizeLinear", "DequantizeLinear", "Conv", "MaxPool", "Add")
    }
    assert_within(0, model, result)


def zero_points(result):
    quantizers = (node for node in result.model.graph if node.op_type.endswith("izeLinear"))
    return [stored_tensor(n.inputs[2]).numpy() if n.inputs[2:] else None for n in quantizers]


@pytest.mark.parametrize(("ends", "zero"), [((-127, 127), -1), ((-128, 126), 1)])
def test_weights_move_off_the_middle_code_towards_the_end_that_has_room(ends, zero):
    w = np.resize(np.int8([*ends, 3]), STORED["w"].shape)
    result = acdc.rewrite(model := model_of(GROUP, w=w), deny="DequantizeLinear:centered")
    assert [z.tolist() for z in zero_points(result) if z is not None and z.ndim] == [[zero] * 2]
    assert not result.report.approximated
    assert_within(0, model, result)


def test_weights_that_reach_both_ends_move_only_as_an_approximation():
    w = STORED["w"].copy()
    w[:, 0, 0, 0] = -128, 127
    with pytest.raises(acdc.PolicyError):
        acdc.rewrite(model := model_of(GROUP, w=w), deny="DequantizeLinear:centered")
    result = acdc.rewrite(model, deny="DequantizeLinear:centered", approximate=True)
    assert "DequantizeLinear" in result.report.approximated
    assert_within(1.1, model, result)


def test_a_zero_point_that_was_left_out_is_written():
    body = GROUP.replace("(w, t, n)", "(w, t)").replace(", relu)", ")")
    result = acdc.rewrite(model := model_of(body), deny="DequantizeLinear:without=x_zero_point")
    assert kit.op_types(result).count("QuantizeLinear") == 2
    assert all(zero is not None for zero in zero_points(result))
    assert_within(0, model, result)
