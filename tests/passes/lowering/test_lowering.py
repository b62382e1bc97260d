import effect_ops
import kit
import numpy as np
import onnx
import pytest

import acdc

X = kit.floats(1, 2)
LOGS = """g (float[2] x) => (float[2] y) {
    a = ai.onnx.contrib.Log(x)  n = Neg(x)  b = ai.onnx.contrib.Log(n)  y = Mul(x, x) }"""


def logged(model):
    effect_ops.world.reset()
    kit.run(model, x=X)
    return effect_ops.world.log


def test_stock_onnxruntime_misorders_what_a_rewrite_orders():
    assert logged(kit.parse(LOGS)) == [[-1, -2], [1, 2]]
    result = acdc.rewrite(kit.parse(LOGS))
    assert logged(result) == [[1, 2], [-1, -2]]
    onnx.checker.check_model(result.to_proto(), full_check=True)


def test_edges_raise_an_old_opset_to_13():
    result = acdc.rewrite(kit.parse(LOGS, opset=9, ir_version=4))
    assert result.report.opset == (9, 13)
    assert logged(result) == [[1, 2], [-1, -2]]


def test_a_gate_after_a_reshape_is_not_fused_away():
    model = kit.parse("""g (float[2] x) => (float[2] y) <int64[1] flat = {-1}> {
        a = ai.onnx.contrib.Log(x)  n = Neg(x)  r = Reshape(n, flat)
        y = ai.onnx.contrib.Log(r) }""")
    assert logged(acdc.rewrite(model)) == [[1, 2], [-1, -2]]


def test_further_passes_apply_on_top_of_lifted_edges():
    once = acdc.rewrite(kit.parse(LOGS), config=effect_ops.CONFIG).to_proto()
    twice = acdc.rewrite(once, grad="y", wrt="x", seed="ones")
    assert kit.names(twice.model.graph.outputs) == ["y", "x_grad", "acdc.done"]
    assert (twice.report.control_edges, twice.report.undeclared_ops) == (1, [])
    assert logged(twice) == [[1, 2], [-1, -2]]


def test_stop_gradient_outlives_a_rewrite():
    model = kit.parse("g (float[2] x) => (float[2] y) { s = acdc.StopGradient(x) y = Mul(s, x) }")
    result = acdc.rewrite(acdc.rewrite(model).to_proto(), grad="y", wrt="x", seed="ones")
    assert kit.run(result, x=X)["x_grad"].tolist() == [1, 2]


def test_a_later_format_is_refused():
    once = acdc.rewrite(kit.parse(LOGS)).to_proto()
    onnx.helper.set_model_props(once, {"acdc.format": "2"})
    with pytest.raises(acdc.Error, match="Upgrade acdc"):
        acdc.rewrite(once)


@pytest.mark.parametrize("opset", [9, 13, 21])
def test_assert_fails_the_run_with_its_message(opset):
    text = """g (float[2] x) => (float[2] y) <float zero = {0}> {
        ok = Greater(x, zero)  = acdc.Assert<message = "x isn't positive">(ok)  y = Sqrt(x) }"""
    session = acdc.Session(acdc.rewrite(kit.parse(text, opset)))
    assert session.run({"x": [4, 9]})["y"].tolist() == [2, 3]
    with pytest.raises(acdc.RunError, match=r"Assert failed: x isn't positive$"):
        session.run({"x": [4, -9]})


def test_an_assert_outlasts_another_optimizer():
    from onnxscript import optimizer

    model = kit.parse("g (bool[2] ok) => (bool[2] y) { = acdc.Assert(ok)  y = Not(ok) }")
    optimized = optimizer.optimize(acdc.rewrite(model).to_proto())
    with pytest.raises(acdc.RunError, match="Assert failed"):
        acdc.Session(optimized).run({"ok": [True, False]})


def test_a_false_assert_fails_only_when_its_branch_is_taken():
    model = kit.parse("""g (float[2] x, bool c) => (float[2] y) <bool no = {0}> {
        y = If(c) <
            then_branch = t () => (float[2] p) { = acdc.Assert<message = "never">(no) p = Abs(x) },
            else_branch = e () => (float[2] q) { q = Neg(x) }> }""")
    session = acdc.Session(acdc.rewrite(model))
    assert session.run({"x": X, "c": False})["y"].tolist() == [-1, -2]
    with pytest.raises(acdc.RunError, match="never"):
        session.run({"x": X, "c": True})


@pytest.mark.parametrize(
    ("kind", "op"), [("seq(float)", "SequenceConstruct"), ("optional(float[2])", "Optional")]
)
def test_an_effect_runs_though_the_only_output_is_a_sequence_or_an_optional(kind, op):
    model = kit.parse(f"""g (float[2] x) => ({kind} y) {{
        a = ai.onnx.contrib.Log(x)  s = Shape(a)  y = {op}(x) }}""")
    assert logged(acdc.rewrite(model)) == [[1, 2]]


@pytest.mark.parametrize("trips", [0, 3])
def test_effects_in_a_loop_happen_once_per_iteration_and_before_what_follows(trips):
    model = kit.parse(f"""g (float[2] x) => (float[2] y) <int64 n = {{{trips}}}> {{
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[2] a) => (bool on, float[2] s) {{
            on = Identity(go)  inside = ai.onnx.contrib.Log(a)  s = Add(a, x) }}>
        minus = Neg(x)  after = ai.onnx.contrib.Log(minus) }}""")
    assert logged(acdc.rewrite(model)) == [*[[1, 2], [2, 4], [3, 6]][:trips], [-1, -2]]


@pytest.mark.parametrize("optimize", [True, False])
def test_equal_bernoullis_stay_distinct(optimize):
    model = kit.parse("""g (float[N] p) => (float[N] y) {
        a = Bernoulli(p)  b = Bernoulli(p)  d = Sub(a, b)  y = Abs(d) }""")
    half = np.full(4000, 0.5, np.float32)
    assert kit.run(acdc.rewrite(model), optimize, p=half)["y"].mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("inputs", ["bool training", "float unused"])
def test_training_dropout_stays_live(inputs):
    fed = {"training": np.array(True)} if "bool" in inputs else {"unused": np.array(0, np.float32)}
    stored = "" if "bool" in inputs else ", bool training = {1}"
    model = kit.parse(f"""g (float[N] x, {inputs}) => (float[N] y)
        <float ratio = {{0.5}}{stored}> {{
        n = Neg(x)  d = Dropout(n, ratio, training)  y = Abs(d) }}""")
    once = acdc.rewrite(model).to_proto()
    assert set(kit.run(once, x=np.ones(200, np.float32), **fed)["y"]) == {0, 2}
    assert acdc.rewrite(once).to_proto() == once


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("draw", ["RandomUniformLike(p)", "Bernoulli(p)"])
def test_random_ops_in_different_branches_draw_different_numbers(draw, optimize):
    branch = f"t () => (float[N] r) {{ r = {draw} }}"
    either = f"If(c) <then_branch = {branch}, else_branch = {branch}>"
    text = f"g (float[N] p, bool c) => (float[N] a, float[N] b) {{ a = {either} b = {either} }}"
    once = acdc.rewrite(kit.parse(text)).to_proto()
    outputs = kit.run(once, optimize, p=np.full(400, 0.5, np.float32), c=np.array(True))
    assert np.abs(outputs["a"] - outputs["b"]).mean() > 0.2
    assert acdc.rewrite(once).to_proto() == once


def test_used_random_ops_need_no_change_and_are_never_merged():
    model = kit.parse("""g (float[N] x) => (float[N] y) {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  d = Sub(a, b)  y = Mul(d, x) }""")
    assert onnx.printer.to_text(acdc.rewrite(model).to_proto()) == onnx.printer.to_text(model)
    outputs = kit.run(
        acdc.rewrite(model, grad="y", wrt="x", seed="ones"), x=np.ones(50, np.float32)
    )
    assert outputs["y"].any()
    assert np.array_equal(outputs["x_grad"], outputs["y"])
