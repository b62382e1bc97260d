"""How far off an output may be. These fail if a tolerance is loosened."""

import kit
import numpy as np
import pytest
from equivalence import with_weights
from judged import compared, statuses

import acdc


@pytest.mark.parametrize(
    ("to", "harmless", "wrong"),
    [("FLOAT", 1.00002, 1.0005), ("FLOAT16", 1.003, 1.04), ("BFLOAT16", 1.02, 1.18)],
)
def test_the_tolerance_follows_the_narrowest_float(to, harmless, wrong):
    number = {"FLOAT": 1, "FLOAT16": 10, "BFLOAT16": 16}[to]
    body = f"h = Cast<to = {number}>(x)  f = Cast<to = 1>(h)  y = Mul(f, by)"

    def status(factor):
        pair = ("(float[B, 64] x) => (float[] y)", "y = Identity(x)", body)
        return statuses(compared(*pair, f"float by = {{{factor}}}"))

    assert (status(harmless), status(wrong)) == (["passed"], ["failed"])


@pytest.mark.parametrize("axis", [1, 2])
def test_scores_are_not_judged_by_the_boxes_beside_them(axis):
    body = "b = Mul(x, side)  s = Sigmoid(x)  {}  y = Concat<axis = {}>(b, b, b, b, t)"
    right, wrong = (body.format(t, axis) for t in ("t = Identity(s)", "t = Add(s, bias)"))
    stored = "float side = {640}, float bias = {0.002}"
    found = compared("(float[1, 8, 8] x) => (float[] y)", right, wrong, stored)
    assert statuses(found) == ["failed"]


def test_logits_are_not_judged_by_the_masked_ones():
    signature = "(float[B, 32] x, bool[B, 32] mask) => (float[] y)"
    right, wrong = "y = Where(mask, x, low)", "s = Mul(x, by)  y = Where(mask, s, low)"
    stored = "float low = {-3.4e38}, float by = {1.01}"
    assert statuses(compared(signature, right, wrong, stored)) == ["failed"]


def test_small_outputs_have_no_absolute_allowance():
    right, wrong = "y = Mul(x, small)", "y = Mul(x, other)"
    stored = "float small = {1e-9}, float other = {2e-9}"
    assert not compared("(float[4, 8] x) => (float[] y)", right, wrong, stored).agree


def test_what_cancels_is_judged_by_what_it_came_from():
    signature, stored = "(float[B, 64] x) => (float[] y)", "float third = {3}"
    right = "m = ReduceMean(x)  c = Sub(x, m)  y = ReduceSum(c)"
    other = (
        "t = Div(x, third)  m = ReduceMean(t)  c = Sub(t, m)  s = ReduceSum(c) y = Mul(s, third)"
    )
    assert "failed" not in statuses(compared(signature, right, other, stored))


def products(scale):
    model = kit.parse("""g (float[1, 2] x) => (float[1, 2] y) {
        a = MatMul(x, up)  [wide] b = MatMul(a, up)  y = MatMul(b, down) }""")
    up = scale * kit.floats([4, 1], [2, 5])
    return with_weights(model, up=up, down=kit.floats([1, 2], [3, 1]) / 1000)


def test_an_overflow_that_the_cpu_provider_hides_fails():
    flags = {"types": "float16", "approximate": True, "inputs": {"x": kit.floats([1, 1])}}
    hidden = kit.run(acdc.rewrite(products(100), **flags), x=np.float16([[1, 1]]))
    assert np.isfinite(hidden["y"]).all()
    with pytest.raises(acdc.VerificationError, match=r"(?s)inf.*in real float16.*'wide'"):
        acdc.rewrite(products(100), verify=True, **flags)
    assert acdc.rewrite(products(1), verify=True, **flags).report.checks[0].status == "passed"


def test_a_step_in_float16_is_judged_in_float16():
    flags = {"grad": "y", "loss": "mse", "optimizer": "sgd", "lr": 0.1, "verify": True}
    acdc.rewrite(products(100), **flags)
    with pytest.raises(acdc.VerificationError, match="in real float16"):
        acdc.rewrite(products(100), precision="float16", **flags)
    checks = acdc.rewrite(products(1), precision="float16", **flags).report.checks
    assert {check.status for check in checks} == {"passed"}
