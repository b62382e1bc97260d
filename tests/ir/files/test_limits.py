"""Files beyond the stated limits are refused before they cost much, and those within are not."""

import kit
import numpy as np
import oddities
import onnx
import pytest
from onnx import helper

import acdc
from acdc.ir import limits
from acdc.ir.shapes import Shapes


def nested_ifs(depth):
    body = f"r{depth} = Sin(x)"
    for level in reversed(range(depth)):
        then = f"a () => (float[2] r{level + 1}) {{ {body} }}"
        otherwise = f"b () => (float[2] e{level}) {{ e{level} = Neg(x) }}"
        body = f"r{level} = If(c) <then_branch = {then}, else_branch = {otherwise}>"
    return f"g (float[2] x, bool c) => (float[2] r0) {{ {body} }}"


def nested_loops(depth):
    body = f"r{depth} = Sin(x{depth})"
    for level in reversed(range(depth)):
        n = level + 1
        signature = f"(int64 i{n}, bool c{n}, float[N] x{n}) => (bool d{n}, float[N] r{n})"
        step = f"b {signature} {{ d{n} = Identity(c{n})  {body} }}"
        body = f'r{level} = Loop(trips, "", x{level}) <body = {step}>'
    return f"g (float[2] x0, int64 trips) => (float[2] r0) {{ {body} }}"


def calls(depth, body="b = local.{}(a)"):
    chain = (f"F{n} (a) => (b) {{ {body.format(*[f'F{n + 1}'] * 2)} }}" for n in range(1, depth))
    functions = map(kit.function, [*chain, f"F{depth} (a) => (b) {{ b = Sin(a) }}"])
    return kit.parse("g (float[2] x) => (float[2] y) { y = local.F1(x) }" + "".join(functions))


def refusal(model, **flags):
    with pytest.raises(acdc.Error) as caught:
        acdc.rewrite(model, **flags)
    return str(caught.value)


def test_the_deepest_nesting_allowed_is_rewritten():
    for text, feeds in (
        (nested_ifs(limits.SUBGRAPH_DEPTH), {"x": kit.floats(1, 2), "c": np.array(True)}),
        (nested_loops(limits.SUBGRAPH_DEPTH), {"x0": kit.floats(1, 2), "trips": np.array(1)}),
    ):
        proto = acdc.rewrite(kit.parse(text), deny="Neg").to_proto()
        assert onnx.ModelProto.FromString(proto.SerializeToString()) == proto
        assert kit.names(proto.graph.input) == list(feeds)
    result = acdc.rewrite(calls(limits.CALL_DEPTH), grad="y", wrt="x", seed="ones")
    assert kit.run(result, x=kit.floats(0, 0))["x_grad"].tolist() == [1, 1]


@pytest.mark.parametrize("depth", [31, 40, 20_000])
def test_deeper_nesting_is_refused_in_text(tmp_path, depth):
    opening = "r = If(c) <then_branch = a () => (r) { "
    text = f'<ir_version: 10, opset_import: ["": 18]> g (bool c) => (r) {{ {opening * depth}'
    (tmp_path / "deep.onnxtxt").write_text(text + "}> " * depth + "}")
    assert "nest more than" in refusal(tmp_path / "deep.onnxtxt")


@pytest.mark.parametrize("depth", [31, 40])
def test_deeper_nesting_is_refused_in_a_binary_file(tmp_path, depth):
    model = oddities.plain()
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type="GRAPH").g
    graph.name = "innermost"
    onnx.save(model, tmp_path / "deep.onnx")
    assert "subgraphs nest more than 30" in refusal(tmp_path / "deep.onnx")


def test_deeply_nested_loops_take_no_exponential_time():
    text = nested_loops(30).replace("Sin(x30)", "Concat<axis = 0>(x30, x30)")
    model = kit.loaded(text)
    assert Shapes(model)[model.graph.outputs[0]].dtype.name == "FLOAT"
    assert "limit for a gradient" in refusal(kit.parse(text), grad="r0", wrt="x0")


def test_functions_that_recurse_nest_or_multiply_are_refused():
    assert "call themselves" in refusal(calls(2, "b = local.F1(a)"))
    assert "calls nest more than 100" in refusal(calls(limits.CALL_DEPTH + 1))
    assert "once its functions are inlined" in refusal(
        calls(60, "h = local.{}(a)  b = local.{}(h)")
    )


def test_a_subgraph_that_functions_pass_on_twice_counts_twice():
    twice = "h = local.{}<g: graph = @g>(a)  b = local.{}<g: graph = @g>(h)"
    model = calls(12, twice)
    last = model.functions[-1].node[0]
    last.attribute.add(name="body", ref_attr_name="g", type="GRAPH")
    body = helper.make_graph(
        [helper.make_node("Neg", ["x"], [f"n{i}"]) for i in range(600)], "b", [], []
    )
    model.graph.node[0].attribute.append(helper.make_attribute("g", body))
    assert "once its functions are inlined" in refusal(model)


def test_too_many_nodes_are_refused(tmp_path):
    extra = onnx.GraphProto(node=[onnx.NodeProto()]).SerializeToString() * limits.NODES
    model = oddities.plain()
    model.graph.MergeFromString(extra)
    assert "more than 1,000,000 nodes" in refusal(model)
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(2**31)
    assert "at most 2 GB" in refusal(tmp_path / "huge.onnx")


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([10**10], "holds less"),
        ([2], "holds more"),
        ([-3], "negative"),
        ([2**62, 0], "limit"),
        ([1] * 99, "axes"),
    ],
)
def test_a_tensor_must_hold_what_it_declares(sizes, message):
    model = oddities.plain()
    model.graph.initializer[0].dims[:] = sizes
    assert message in refusal(model)


def test_acdc_fills_in_no_huge_tensor():
    model = oddities.plain()
    model.graph.sparse_initializer.append(oddities.sparse("s", [1], [0], [10**10]))
    assert "fills in no tensor" in refusal(model)
    model = kit.parse("g (float[100000, 100000] x) => (float[100000, 100000] y) { y = Neg(x) }")
    assert "fills in no tensor" in refusal(model, state="x=y")
    assert "fills in no tensor" in refusal(model, verify=True)
    assert acdc.rewrite(model, grad="y", wrt="x", seed="ones").to_proto().ByteSize() < 2000


def test_a_body_must_fit_its_node():
    then, otherwise = (
        "(float[2, 3] a, float[2, 3] b) { a = Neg(x)  b = Abs(x) }",
        "(c) { c = Neg(x) }",
    )
    assert "0 inputs and 1 outputs" in refusal(oddities.model(oddities.branches(then, otherwise)))
