"""What the gradient pass does around its rules."""

import json

import effect_ops
import kit
import numpy as np
import onnx
import pytest
from onnx_ir.passes.common import LiftConstantsToInitializersPass

import acdc
from acdc.passes.gradients.registry import RULES

X = kit.floats(2, 3)


def model_of(body, stored="", inputs="float[2] x"):
    return kit.parse(f"g ({inputs}) => (float[2] y) {f'<{stored}>' if stored else ''} {{ {body} }}")


def gradients(model, feeds=None, **options):
    result = acdc.rewrite(model, **{"grad": "y", "wrt": "x", "seed": "ones"} | options)
    outputs = acdc.Session(result, custom_ops=[kit.EXTENSIONS]).run(feeds or {"x": X})
    return {name: outputs[output].tolist() for name, output in result.report.gradients.items()}


def backward_ops(model, **options):
    result = acdc.rewrite(model, grad="y", **options)
    return [n.op_type for n in result.model.graph if "/grad/" in n.name and n.op_type != "Constant"]


@pytest.fixture
def scratch_rules():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


def test_the_interface_gains_defaults_a_seed_gradients_and_metadata():
    model = kit.parse(
        "g (float[N, 2] x) => (float[N, 2] y) <float[2] w = {3, 4}> { y = Mul(x, w) }"
    )
    proto = acdc.rewrite(model, grad="y").to_proto()
    onnx.checker.check_model(proto, full_check=True)
    described = map(onnx.helper.printable_value_info, (*proto.graph.input, *proto.graph.output))
    assert " ".join(described) == (
        "%x[FLOAT, Nx2] %w[FLOAT, 2] %y_grad[FLOAT, Nx2] %y[FLOAT, Nx2] %w_grad[FLOAT, 2]"
    )
    metadata = {entry.key: json.loads(entry.value) for entry in proto.metadata_props}
    assert (metadata["acdc.gradients"], metadata["acdc.seeds"]) == (
        {"w": "w_grad"},
        {"y": "y_grad"},
    )
    outputs = kit.run(proto, x=np.float32([X, X]), y_grad=np.float32([[1, 0], [1, 1]]))
    assert (outputs["y"][0].tolist(), outputs["w_grad"].tolist()) == ([6, 12], [4, 3])
    assert acdc.rewrite(proto).to_proto() == proto


def test_a_seed_of_the_wrong_size_fails_the_run():
    result = acdc.rewrite(
        kit.parse("g (float[N] x) => (float[N] y) { y = Exp(x) }"), grad="y", wrt="x"
    )
    with pytest.raises(acdc.RunError):
        acdc.Session(result).run({"x": X, "y_grad": [1]})


def test_a_scalar_target_has_no_seed_and_argmax_picks_each_rows_top_class():
    scalar = kit.parse("g (float[2] x) => (float y) { y = ReduceSumSquare<keepdims = 0>(x) }")
    assert gradients(scalar, seed="input") == {"x": [4, 6]}
    rows = kit.parse("g (float[N, 2] x) => (float[N, 2] y) { y = Mul(x, x) }")
    assert gradients(rows, {"x": [[1, 2], [5, 3]]}, seed="argmax") == {"x": [[0, 4], [10, 0]]}


def test_only_ops_between_source_and_target_are_differentiated():
    model = model_of(
        "side = Tan(z)  p = Mul(x, side)  y = Neg(p)  after = Tan(y)",
        inputs="float[2] x, float[2] z",
    )
    assert backward_ops(model, wrt="x") == ["Neg", "Mul"]


def test_several_targets_add_up():
    assert gradients(model_of("h = Mul(x, x)  y = Mul(h, x)"), grad=["y", "h"]) == {"x": [16, 33]}


def test_dependent_sources_get_total_derivatives_and_a_stop_gives_partial_ones():
    model = model_of("h = Add(x, x)  y = Mul(h, x)")
    assert gradients(model, wrt=["x", "h"], verify=True) == {"x": [8, 12], "h": [2, 3]}
    partial = gradients(model, wrt=["x", "h"], stop_gradient="h", verify=True)
    assert partial == {"x": [4, 6], "h": [2, 3]}
    outputs = acdc.rewrite(model, grad="y", wrt="h").model.graph.outputs
    assert kit.names(outputs) == ["y", "h", "h_grad"]


def test_a_value_used_many_times_gets_one_sum():
    model = model_of("a = Exp(x)  b = Log(x)  c = Neg(x)  y = Sum(a, b, c)")
    assert sorted(backward_ops(model, wrt="x")) == ["Div", "Mul", "Neg", "Sum"]


def test_a_broadcast_that_provably_did_not_happen_costs_nothing():
    model = kit.parse("g (float[N, 2] x) => (float[N, 2] y) { z = Neg(x)  y = Mul(x, z) }")
    assert sorted(backward_ops(model, wrt="x")) == ["Add", "Mul", "Mul", "Neg"]


@pytest.mark.parametrize(("n", "m"), [(1, 3), (3, 1), (3, 3)])
def test_a_broadcast_that_may_happen_is_undone_at_run_time(n, m):
    model = kit.parse("g (float[N] x, float[M] z) => (float[N] y) { y = Add(x, z) }")
    found = gradients(model, {"x": np.ones(n), "z": np.ones(m)}, wrt=["x", "z"])
    assert found == {"x": [3 / n] * n, "z": [3 / m] * m}


@pytest.mark.parametrize(
    "body",
    ["y = Neg(z)", "i = Cast<to = 7>(x)  y = Cast<to = 1>(i)", "y = acdc.StopGradient(x)"],
)
def test_a_source_that_the_target_does_not_need_is_an_error_or_zeros_on_request(body):
    model = model_of(body, "float[2] z = {1, 1}")
    with pytest.raises(acdc.Error, match="'y' does not depend on 'x'"):
        gradients(model)
    assert gradients(model, allow_unused=True) == {"x": [0, 0]}


def test_integers_carry_no_gradient():
    with pytest.raises(acdc.Error, match="'x' is no float tensor"):
        gradients(model_of("y = Cast<to = 1>(x)", inputs="int64[2] x"))


def test_every_op_without_a_rule_is_named_with_its_path_and_the_remedy():
    with pytest.raises(acdc.Error) as caught:
        gradients(model_of("h = Neg(x)  [one] a = my.Odd(h)  [two] y = my.Odder(a)"))
    assert "my::Odd node 'one', reached by 'x' -> 'h'" in str(caught.value)
    assert "my::Odder node 'two', reached by 'x' -> 'h' -> 'a'" in str(caught.value)
    assert 'register_gradient("my::Odd")' in str(caught.value)


def test_a_side_path_that_acdc_cannot_follow_is_refused_not_dropped():
    model = model_of("""p = ai.onnx.contrib.Put<resource = "a">(x)
        d = ai.onnx.contrib.Get<resource = "a">()  y = Add(x, d)""")
    with pytest.raises(acdc.Error, match="cannot follow it"):
        gradients(model, config=effect_ops.CONFIG)


def test_a_registered_rule_is_used_and_verified(scratch_rules):
    model = model_of("h = ai.onnx.contrib.Cube(x)  y = Mul(h, x)")
    options = {"verify": True, "custom_ops": [kit.EXTENSIONS], "config": effect_ops.CONFIG}
    acdc.register_gradient("ai.onnx.contrib::Cube")(lambda op, g, y, x: g * 3 * x * x)
    assert gradients(model, **options) == {"x": [32, 108]}
    with pytest.raises(acdc.Error, match="has a gradient rule already"):
        acdc.register_gradient("ai.onnx.contrib::Cube")(lambda op, g, y, x: g)


@pytest.mark.parametrize(
    "wrong", [lambda op, g, y, x: g * y * 1.1, lambda op, g, y, x: -g * y, lambda op, g, y, x: None]
)
def test_verify_catches_a_wrong_rule(scratch_rules, wrong):
    acdc.register_gradient("Exp", replace=True)(wrong)
    with pytest.raises(acdc.VerificationError, match="'x_grad': failed"):
        gradients(model_of("y = Exp(x)"), verify=True)


def test_gradients_pass_through_function_calls():
    text = "g (float[2] x) => (float[2] y) { h = local.square(x)  y = local.square(h) }"
    model = kit.parse(text + kit.function("square (a) => (b) { b = Mul(a, a) }"))
    assert gradients(model) == {"x": [32, 108]}


def test_the_result_can_be_differentiated_again():
    first = acdc.rewrite(model_of("h = Mul(x, x)  y = Mul(h, x)"), grad="y", wrt="x", seed="ones")
    assert gradients(first.to_proto(), grad="x_grad", verify=True) == {"x": [12, 18]}


def test_backward_sees_a_variable_as_it_was_read():
    model = model_of("y = Mul(x, v)  = acdc.Assign(v, x)", "float[2] v = {5, 7}")
    assert gradients(model, wrt=["x", "v"], verify=True) == {"x": [5, 7], "v": [2, 3]}


def test_a_gradient_flows_through_a_write_to_a_later_read():
    model = model_of("= acdc.AssignAdd(v, x)  y = Mul(x, v)", "float[2] v = {5, 7}")
    assert gradients(model, verify=True) == {"x": [9, 13]}


def test_backward_uses_the_dropout_mask_that_forward_drew():
    model = kit.parse("""g (float[N] x) => (float[N] y) <float r = {0.5}, bool t = {1}> {
        n = Neg(x)  d = Dropout(n, r, t)  y = Neg(d) }""")
    result = acdc.rewrite(model, grad="y", wrt="x", seed="ones", verify=True)
    outputs = kit.run(result, x=np.ones(200, np.float32))
    assert set(outputs["y"]) == {0, 2}
    assert np.array_equal(outputs["x_grad"], outputs["y"])


def test_a_fed_exponent_is_not_mistaken_for_its_default():
    model = model_of("y = Pow(x, e)", "float[1] e = {2}")
    found = gradients(model, {"x": X, "e": [3]}, wrt=["x", "e"])
    assert found["x"] == pytest.approx([12, 27])


def test_statistics_masks_and_scales_are_no_weights_and_sharing_is_reported():
    model = kit.parse("""g (float[1, 2, 2] x) => (float[1, 2, 2] y) <
        float[2] w = {1, 2}, float[2] bias = {0, 0}, float[2] mean = {0, 1}, float[2] var = {2, 1},
        float[2, 2] causal = {0, -1e9, 0, 0}, float[3] scales = {1, 1, 1}, float scalar = {2}> {
        r = Resize(x, "", scales)  n = BatchNormalization(x, w, bias, mean, var)
        a = Add(n, causal)  b = Mul(a, w)  c = Mul(b, scalar)  y = Add(c, bias) }""")
    report = acdc.rewrite(model, grad="y", wrt="*", verify=True).report
    assert list(report.gradients) == list(report.shared_weights) == ["w", "bias"]
    assert report.skipped_weights == {
        "mean": "a BatchNorm statistic",
        "var": "a BatchNorm statistic",
        "causal": "a mask",
        "scales": "an attribute-like input",
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrt": "layer.wieght"}, "Did you mean 'layer.weight'"),
        ({"wrt": "*.bias"}, "matches no weight"),
        ({"wrt": "scale"}, "That is a node, whose output is 'y'"),
        ({"grad": "loss"}, r"The outputs are \['y'\]"),
        ({"grad": ()}, "needs --grad"),
    ],
)
def test_a_name_that_matches_nothing_is_an_error_with_what_is_near(options, message):
    model = model_of('[scale] y = Mul(x, "layer.weight")', 'float[2] "layer.weight" = {1, 2}')
    with pytest.raises(acdc.Error, match=message):
        gradients(model, **options)


def test_a_stock_pass_can_lift_constant_nodes():
    model = kit.parse("""g (float[2] x) => (float[2] y) {
        w = Constant<value = float[2, 2] {1, 2, 3, 4}>()  y = MatMul(x, w) }""")
    lift = LiftConstantsToInitializersPass(size_limit=2)
    pipeline = acdc.default_pipeline().insert_before("gradients", lift)
    result = acdc.rewrite(model, grad="y", seed="ones", pipeline=pipeline)
    assert kit.run(result, x=X)["w_grad"].tolist() == [[2, 2], [3, 3]]


def test_a_slope_that_is_larger_than_prelus_input_broadcasts_it():
    model = kit.parse("g (float[N] x, float[M, N] w) => (float[M, N] y) { y = PRelu(x, w) }")
    result = acdc.rewrite(model, grad="y", wrt="x", seed="ones")
    found = kit.run(result, x=kit.floats(-1, 1), w=np.float32([[2, 3], [4, 5]]))
    assert found["x_grad"].tolist() == [6, 2]


@pytest.mark.parametrize("flags", [{}, {"recompute": True}, {"derivative": "hessian"}], ids=str)
def test_the_backward_pass_repeats_no_effect(flags):
    model = kit.parse("""g (float[2] x) => (float[2] y) <int64 n = {3}, int64 one = {1},
                                                         int64 runs = {0}> {
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[2] a) => (bool on, float[2] s) {
            on = Identity(go)  = acdc.AssignAdd(runs, one)  s = Sin(a) }> }""")
    session = acdc.Session(acdc.rewrite(model, grad="y", wrt="x", seed="ones", **flags))
    session.run({"x": X})
    assert session.get_state() == {"runs": 3}


def test_no_weight_is_updated_before_a_gradient_that_reads_it():
    size = 2**15  # large enough to be updated in place
    model = kit.parse(f"g (float[{size}] x) => (float[{size}] y) {{ h = Mul(x, u) y = Mul(h, v) }}")
    for name, number in (("u", 2), ("v", 3)):
        weight = np.full(size, number, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    session = acdc.Session(acdc.rewrite(model, grad="y", seed="ones", optimizer="sgd", lr=1.0))
    session.run({"x": np.ones(size)})
    state = session.get_state()
    assert (set(state["u"]), set(state["v"])) == ({2 - 3}, {3 - 2})
