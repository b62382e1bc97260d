import effect_ops
import kit
import numpy as np
import onnx
import pytest

import acdc
from acdc.passes.decompositions import registry

X = kit.floats(-1, 2)


def unary(body, opset=20, functions=""):
    return kit.parse(f"g (float[2] x) => (float[2] y) {{ {body} }}{functions}", opset)


def test_decompositions_chain_until_all_is_allowed():
    model = unary("y = Mish(x)")
    result = acdc.rewrite(model, deny=["Mish", "Softplus", "Relu", "Neg"], verify=True)
    made = set(kit.op_types(result))
    assert made >= {"Exp", "Log", "Tanh"}
    assert not made & {"Mish", "Softplus", "Relu", "Neg"}
    again = acdc.rewrite(result.to_proto(), deny=["Mish", "Softplus", "Relu", "Neg"])
    assert again.to_proto() == result.to_proto()


def test_a_dead_end_names_the_node_and_what_blocked_it():
    blocked = r"Gelu node 'act': tried gelu, but it needs Erf \(no decomposition is known\)"
    with pytest.raises(acdc.PolicyError, match=blocked):
        acdc.rewrite(unary("[act] y = Gelu(x)"), deny=["Gelu", "Erf"])


def test_denial_reaches_into_branches_and_functions():
    model = unary(
        """c = Constant<value = bool {1}>()
        y = If(c) <then_branch = t () => (float[2] p) { p = local.f(x) },
                   else_branch = e () => (float[2] q) { q = Gelu(x) }>""",
        functions=kit.function("f (a) => (b) { b = Gelu(a) }", 20),
    )
    result = acdc.rewrite(model, deny="Gelu", verify=True)
    assert b'"\x04Gelu' not in result.to_proto().SerializeToString()
    assert result.report.decomposed == {"Gelu": 2}


def test_a_decomposition_keeps_an_old_opset_where_it_can():
    model = kit.parse("g (float[2, 3] a) => (float[2, 2] y) { y = Gemm<transB = 1>(a, a) }", 11)
    assert acdc.rewrite(model, deny="Gemm", verify=True).report.opset == (11, 11)


def test_the_policy_holds_for_ops_that_gradients_and_lowering_add():
    result = acdc.rewrite(unary("y = Cos(x)"), grad="y", wrt="x", deny="Neg", verify=True)
    assert "Neg" not in kit.op_types(result)
    with pytest.raises(acdc.PolicyError, match="control edges and Assert are lowered to it"):
        acdc.rewrite(unary("a = my.Log(x) y = my.Log(x)"), deny="Unsqueeze")


def test_an_allow_list_denies_the_rest(tmp_path):
    (tmp_path / "acdc.toml").write_text('[policy]\nallow = ["Abs", "Add", "Div"]')
    result = acdc.rewrite(unary("y = Softsign(x)"), config=tmp_path / "acdc.toml", verify=True)
    assert kit.op_types(result) == ["Abs", "Add", "Div"]


def test_a_registered_decomposition_is_used_and_a_circle_ends(monkeypatch):
    monkeypatch.setattr(registry, "DECOMPOSITIONS", {})
    acdc.register_decomposition("my::Twice")(lambda op, x, *, times: x * times)
    acdc.register_decomposition("my::Ping")(lambda op, x: op["my::Pong"](x))
    acdc.register_decomposition("my::Pong")(lambda op, x: op["my::Ping"](x))
    result = acdc.rewrite(unary("y = my.Twice<times = 2.0>(x)"), deny="my::*")
    assert kit.run(result, x=X)["y"].tolist() == [-2, 4]
    with pytest.raises(acdc.PolicyError, match="leads in a circle"):
        acdc.rewrite(unary("y = my.Ping(x)"), deny="my::*")


def test_strip_removes_dropout_a_logger_and_an_assert_with_its_condition():
    model = unary("""
        r = Constant<value = float {0.5}>()  t = Constant<value = bool {1}>()
        ok = Greater(x, r)  = acdc.Assert(ok)
        n = Neg(x)  seen = ai.onnx.contrib.Log(n)  y = Dropout(seen, r, t)""")
    options = {"verify": True, "custom_ops": [kit.EXTENSIONS]}
    result = acdc.rewrite(model, strip=["Dropout", "Assert", "ai.onnx.contrib::Log"], **options)
    assert kit.op_types(result) == ["Neg"]
    assert kit.run(result, x=X)["y"].tolist() == [1, -2]
    onnx.checker.check_model(result.to_proto(), full_check=True)


def test_strip_keeps_the_order_that_held_through_a_stripped_op():
    model = unary("""a = ai.onnx.contrib.Log(x)  b = ai.onnx.contrib.Mystery(x)
        n = Neg(x)  y = ai.onnx.contrib.Log(n)""")
    result = acdc.rewrite(acdc.rewrite(model).to_proto(), strip="Mystery")
    effect_ops.world.reset()
    kit.run(result, x=X)
    assert effect_ops.world.log == [[-1, 2], [1, -2]]


def test_a_stripped_dropout_masks_nothing():
    model = kit.parse("g (float[N] x) => (float[N] y, bool[N] m) { y, m = Dropout(x) }")
    assert np.all(kit.run(acdc.rewrite(model, strip="Dropout"), x=X)["m"])


def test_an_op_that_computes_cannot_be_stripped():
    with pytest.raises(acdc.Error, match="cannot be stripped"):
        acdc.rewrite(unary("y = Relu(x)"), strip="Relu")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("gelu", "Did you mean 'Gelu'"), ("Einsom", "'Einsum'"), ("Gelu,Erf", "its own flag")],
)
def test_a_misspelt_op_is_an_error(pattern, message):
    with pytest.raises(acdc.Error, match=message):
        acdc.rewrite(unary("y = Gelu(x)"), deny=pattern)


def test_a_bound_of_one_element_gives_a_clipped_scalar_no_axis():
    model = kit.parse("g (float x, float[1] low) => (float y) { y = Clip(x, low) }")
    result = acdc.rewrite(model, deny="Clip")
    assert kit.run(result, x=np.array(-1, np.float32), low=kit.floats(2))["y"].shape == ()


def mapped(name):
    return kit.parse(f"""g (float[3, 2] {name}) => (float[9, 2] y) {{
        rows = SplitToSequence({name})
        products = SequenceMap(rows) <body = b (float[1, 2] row) => (float[3, 2] p) {{
            p = Mul(row, {name}) }}>
        y = ConcatFromSequence<axis = 0>(products) }}""")


@pytest.mark.parametrize("flags", [{"deny": "SequenceMap"}, {"grad": "y", "wrt": "x"}], ids=str)
def test_a_standard_body_keeps_what_the_nodes_subgraph_captures(flags):
    result = acdc.rewrite(mapped("x"), verify=True, **flags)
    assert "SequenceMap" not in kit.op_types(result)
    assert {check.status for check in result.report.checks} == {"passed"}


def test_a_captured_value_is_not_mistaken_for_one_of_the_standards_body():
    with pytest.raises(acdc.PolicyError, match="has its own value 'input_sequence'"):
        acdc.rewrite(mapped("input_sequence"), deny="SequenceMap")


def test_an_attribute_that_a_rule_needs_and_the_node_lacks_is_named(monkeypatch):
    def scale(op, x, *, factor):
        return x * factor

    monkeypatch.setitem(registry.DECOMPOSITIONS, ("my", "Scale"), [registry.Decomposition(scale)])
    with pytest.raises(acdc.PolicyError, match="it lacks the attribute 'factor'"):
        acdc.rewrite(unary("y = my.Scale(x)"), deny="Scale")
