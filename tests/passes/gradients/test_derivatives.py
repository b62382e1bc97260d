"""Jacobians, Hessians and their products with vectors; split models; the standard's Gradient op."""

import kit
import numpy as np
import onnx
import pytest
import torch
from derivatives import draw
from torch.autograd import functional

import acdc
from acdc.ir import edits

NETWORK = """g (float[n, 3] x, float[3, 2] w) => (float[n, 2] y, float energy) <int64 two = {2}> {
    h = MatMul(x, w)
    y = Loop(two, "", h) <body = b (int64 i, bool go, a) => (bool on, next) {
        on = Identity(go)  s = Softmax(a)  next = Mul(s, h) }>
    squares = Mul(y, y)
    energy = ReduceSum<keepdims = 0>(squares) }"""
FEEDS = {"x": draw(4, 3).astype(np.float32), "w": draw(3, 2).astype(np.float32)}
TANGENTS = {f"{name}_tangent": np.float32(draw(*x.shape, seed=1)) for name, x in FEEDS.items()}
AT, ALONG = (tuple(map(torch.tensor, arrays.values())) for arrays in (FEEDS, TANGENTS))


def network(x, w):
    y = h = x @ w
    for _ in range(2):
        y = y.softmax(-1) * h
    return y


def energy(x, w):
    return network(x, w).square().sum()


def derive(kind, grad, **extra):
    result = acdc.rewrite(kit.parse(NETWORK), grad=grad, wrt=["x", "w"], derivative=kind)
    onnx.checker.check_model(result.to_proto())
    return kit.run(result, **FEEDS, **extra)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-3, atol=1e-5, strict=True)


def test_jacobian_vector_product():
    outputs = derive("jvp", ["y", "energy"], **TANGENTS)
    assert_close(outputs["y_jvp"], functional.jvp(network, AT, ALONG)[1])
    assert_close(outputs["energy_jvp"], functional.jvp(energy, AT, ALONG)[1])


def test_hessian_vector_product_comes_with_the_gradient():
    outputs = derive("hvp", "energy", **TANGENTS)
    products, slopes = functional.hvp(energy, AT, ALONG)[1], functional.jacobian(energy, AT)
    for name, product, slope in zip(FEEDS, products, slopes, strict=True):
        assert_close(outputs[f"{name}_hvp"], product)
        assert_close(outputs[f"{name}_grad"], slope)


def test_jacobian_has_the_targets_axes_first():
    outputs = derive("jacobian", "y")
    for name, expected in zip(FEEDS, functional.jacobian(network, AT), strict=True):
        assert_close(outputs[f"{name}_jacobian"], expected)


def test_hessian_of_each_source():
    outputs, blocks = derive("hessian", "energy"), functional.hessian(energy, AT)
    for index, name in enumerate(FEEDS):
        assert_close(outputs[f"{name}_hessian"], blocks[index][index])


def test_hessian_of_a_linear_function_is_zeros():
    model = kit.parse("g (float[2] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }")
    result = acdc.rewrite(model, grad="y", wrt="x", derivative="hessian")
    assert kit.run(result, x=kit.floats(1, 2))["x_hessian"].tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("kind", ["jvp", "hvp", "jacobian", "hessian"])
def test_verification_tells_a_right_derivative_from_a_wrong_one(kind):
    def spoil(model, context):
        op, last = acdc.Builder(model), model.graph.outputs[-1]
        op.append(model.graph, wrong := op(last) * 1.2)
        edits.succeed(last, wrong.value)
        wrong.value.producer().replace_input_with(0, last)
        last.name = "right"

    flags = {"grad": "y", "wrt": ["h", "w"], "derivative": kind, "verify": True}
    checks = acdc.rewrite(kit.parse(NETWORK), **flags).report.checks
    assert {check.status for check in checks} == {"passed"}
    pipeline = acdc.default_pipeline().insert_after("gradients", spoil)
    with pytest.raises(acdc.VerificationError, match=f"_{kind}': failed"):
        acdc.rewrite(kit.parse(NETWORK), pipeline=pipeline, **flags)


def test_split_models_are_verified_together():
    result = acdc.rewrite(kit.parse(NETWORK), grad="y", wrt="x", split=True, verify=True)
    statuses = {check.output: check.status for check in result.report.checks}
    assert statuses == dict.fromkeys(["y", "energy", "x_grad"], "passed")


def test_split_models_give_the_whole_ones_gradients(tmp_path):
    whole = acdc.rewrite(kit.parse(NETWORK), grad="y", wrt=["x", "w"])
    acdc.rewrite(kit.parse(NETWORK), grad="y", wrt=["x", "w"], split=True).save(tmp_path / "m.onnx")
    forward, backward = (onnx.load(tmp_path / name) for name in ("m.onnx", "m.backward.onnx"))
    for model in (forward, backward):
        onnx.checker.check_model(model)
    seed = {"y_grad": np.float32(draw(4, 2))}
    known = FEEDS | seed | kit.run(forward, **FEEDS)
    gradients = kit.run(backward, **{name: known[name] for name in kit.names(backward.graph.input)})
    assert list(gradients) == ["x_grad", "w_grad"]
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, kit.run(whole, **FEEDS, **seed)[name], 1e-5)


def test_backward_model_captures_only_the_values_it_needs():
    model = kit.parse("""g (float[n] x) => (float[n] y) <float[1] k = {2}> {
        a = Mul(x, k)  b = Exp(a)  c = Add(b, k)  y = Neg(c) }""")
    result = acdc.rewrite(model, grad="y", wrt="x", split=True)
    floats = [v.name for v in result.backward.model.graph.inputs if v.dtype.is_floating_point()]
    assert set(floats) - {"x"} == {"y_grad", "b"}
    assert kit.names(result.model.graph.inputs) == ["x"]


def test_split_forward_model_keeps_the_draws_and_the_state():
    model = kit.parse("""g (float[50] x) => (float[50] y)
        <float ratio = {0.5}, bool yes = {1}, float v = {3}> {
        d = Dropout(x, ratio, yes)  y = Mul(d, v)  = acdc.AssignAdd(v, v) }""")
    result = acdc.rewrite(model, grad="y", wrt="x", seed="ones", split=True)
    known = {"v": np.float32(3)} | acdc.Session(result).run({"x": np.ones(50)})
    needed = kit.names(result.backward.model.graph.inputs)
    gradients = acdc.Session(result.backward).run({name: known[name] for name in needed})
    np.testing.assert_array_equal(gradients["x_grad"], known["y"])


def with_gradient_op(inputs):
    model = kit.parse(f"""g (float[2] a, float[2] b, float[2] c) => (float[2] da, float[2] dp) {{
        da, dp = ai.onnx.preview.training.Gradient<xs = ["a", "p"], y = "y">({inputs})
        p = Mul(a, b)  q = Mul(p, p)  y = Mul(q, a) }}""")
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.preview.training", 1))
    return kit.run(acdc.rewrite(model), a=kit.floats(1, 2), b=kit.floats(3, 4), c=kit.floats(5, 6))


def test_gradient_op_takes_its_arguments_as_independent():
    outputs = with_gradient_op("a, p")
    assert (outputs["da"].tolist(), outputs["dp"].tolist()) == ([9, 64], [6, 32])


def test_gradient_op_evaluates_at_its_inputs():
    outputs = with_gradient_op("b, c")
    assert (outputs["da"].tolist(), outputs["dp"].tolist()) == ([25, 36], [30, 48])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"derivative": "jacobian", "grad": ["y", "energy"]}, "Give --grad once"),
        ({"derivative": "hvp", "grad": "energy", "split": True}, "work on a gradient"),
        ({"derivative": "hesian", "grad": "energy"}, "Did you mean 'hessian'"),
        ({"derivative": "jvp", "grad": "y", "seed": "ones"}, "has no seed"),
    ],
)
def test_contradictory_flags_are_refused(flags, message):
    with pytest.raises(acdc.Error, match=message):
        acdc.rewrite(kit.parse(NETWORK), wrt="x", **flags)
