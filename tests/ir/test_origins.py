"""A node that a pass made is blamed on the user's own."""

import gc
import weakref

import kit
import pytest

import acdc
from acdc.ir import origins, walk

CALLS = """g (float[2] x) => (float[2] y) { [first] h = local.Outer(x)  [second] y = local.F(h) }"""
CALLS += kit.function("Outer (a) => (b) { [call] b = local.F(a) }")
CALLS += kit.function("F (a) => (b) { [bend] b = Softsign(a) }")


def remarks(result, op_type):
    return [origins.remark(n) for n in walk.nodes(result.model.graph) if n.op_type == op_type]


def test_it_leads_through_nested_calls_and_repeated_replacement():
    result = acdc.rewrite(kit.parse(CALLS), deny=["Softsign", "Abs", "Max"])
    assert remarks(result, "Div") == [
        " (from Softsign node 'bend' in local::Outer node 'first')",
        " (from Softsign node 'bend' in local::F node 'second')",
    ]
    assert all("Softsign node 'bend'" in origins.remark(node) for node in result.model.graph)
    assert not any(node.metadata_props for node in result.to_proto().graph.node)


def test_a_gradient_stays_one_when_it_is_replaced():
    model = kit.parse("g (float[2] x) => (float[2] y) { [wave] y = Sin(x) }")
    result = acdc.rewrite(model, grad="y", wrt="x", deny="Cos")
    assert remarks(result, "Sin") == ["", " (from the gradient of Sin node 'wave')"]


def test_a_fused_node_stands_first_for_the_one_of_its_own_op():
    model = kit.parse(
        """g (float[2, 3, 4] x) => (float[2, 3, 4] y)
        <float[3, 3, 1] w = {1, 2, 3, 4, 5, 6, 7, 8, 9}, float[3] s = {1, 2, 3}> {
        h = Conv(x, w)  [norm] y = BatchNormalization(h, s, s, s, s) }"""
    )
    assert remarks(acdc.rewrite(model, simplify=True), "Conv") == [
        " (from Conv node that makes 'h')"
    ]


def test_a_refusal_names_the_users_node_or_else_the_pass():
    model = kit.parse(
        "g (float[2] x) => (float y) <float[2] w = {1, 2}> { [dot] y = MatMul(x, w) }"
    )
    with pytest.raises(acdc.PolicyError, match=r"\(from the gradient of MatMul node 'dot'\): "):
        acdc.rewrite(model, grad="y", allow="MatMul")
    with pytest.raises(acdc.PolicyError, match=r"\(added by optimizer\): "):
        acdc.rewrite(model, grad="y", optimizer="adam", allow=["MatMul", "Mul", "Constant"])


def test_a_finding_in_the_result_names_the_users_node():
    model = kit.parse("g (float[n] x) => (float[n] y) { [bend] y = Softsign(x) }")

    def too_late(model, context):
        next(node for node in model.graph if node.op_type == "Abs").op_type = "Softsign"

    pipeline = acdc.default_pipeline().insert_after("lower", too_late)
    with pytest.raises(acdc.PolicyError, match=r"at bend/Abs \(from Softsign node 'bend'\): "):
        acdc.rewrite(model, deny="Softsign", pipeline=pipeline)


def test_a_waiver_holds_for_its_node_after_inlining_but_not_for_its_gradient(tmp_path):
    (config := tmp_path / "acdc.toml").write_text(
        '[[waivers]]\nrule = "denied-op"\nnode = "local::F"\nreason = "it is slow, but runs"'
    )
    result = acdc.rewrite(
        kit.parse(CALLS), grad="y", wrt="x", deny=["Softsign", "Abs"], config=config
    )
    assert len(remarks(result, "Softsign")) == 2
    assert not remarks(result, "Abs")


def test_the_record_keeps_no_dead_node_alive():
    # onnx-ir itself holds on to what has been a graph's output.
    model = kit.parse("g (float[2] x) => (float[2] y) { [bend] h = Softsign(x)  y = Exp(h) }")
    held = []

    def attach_weight(model, context):
        model.graph[0].meta["weight"] = weight = kit.floats(1, 2)
        held.append(weakref.ref(weight))

    pipeline = acdc.default_pipeline().insert_after("normalize", attach_weight)
    result = acdc.rewrite(model, deny="Softsign", pipeline=pipeline)
    gc.collect()
    assert remarks(result, "Div") == [" (from Softsign node 'bend')"]
    assert held[0]() is None
