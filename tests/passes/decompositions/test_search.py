"""The search for a chain of decompositions, and the flags that guard some of them."""

import random

import kit
import numpy as np
import pytest
from click.testing import CliRunner

import acdc
from acdc.cli.main import main
from acdc.ir import ops
from acdc.ir.build.builder import Builder
from acdc.passes.decompositions import obstacle, registry

GELU = "g (float[64] x) => (float[64] y) { [act] y = Gelu(x) }"
GROUP = """g (int8[2, 2] q) => (int8[2, 2] y) <float s = {0.1}, int8 z = {1}> {
    x = DequantizeLinear(q, s, z)  h = Gemm(x, x)  r = Relu(h)  y = QuantizeLinear(r, s, z) }"""


def custom(name):
    return kit.parse(f"g (float[2] x) => (float[2] y) {{ y = my.{name}(x) }}")


def chain(*names):
    """A rule that applies these ops in turn, and counts its calls."""

    def rule(op, x):
        rule.calls += 1
        for name in names:
            x = op[name](x)
            op.shapes.assume(x.value, op(op.model.graph.inputs[0]).fact)
        return x

    rule.calls = 0
    return rule


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(registry, "DECOMPOSITIONS", {})
    return lambda name, rule, **options: acdc.register_decomposition(name, **options)(rule)


def test_a_dead_end_is_tried_once_however_many_ways_lead_to_it(register):
    rules = [chain(f"my::L{level + 1}") for level in range(30) for _ in range(3)]
    for index, rule in enumerate(rules):
        register(f"my::L{index // 3}", rule)
    with pytest.raises(acdc.PolicyError, match=r"my::L30 \(no decomposition is known\)") as caught:
        acdc.rewrite(custom("L0"), deny="my::*")
    assert max(rule.calls for rule in rules) <= 3
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize("seed", range(30))
def test_a_way_is_found_exactly_when_one_exists(register, seed):
    draw, names = random.Random(seed), [f"my::N{i}" for i in range(7)]
    ways = [
        (draw.choice(names), draw.sample([*names, "Sinh"], draw.randint(1, 2))) for _ in range(22)
    ]
    ways.append((draw.choice(names[1:]), ["Sinh"]))
    solvable = {"Sinh"}
    for _ in names:
        solvable |= {name for name, needs in ways if solvable >= set(needs)}
    for name, needs in ways:
        register(name, chain(*needs))
    if "my::N0" in solvable:
        assert set(kit.op_types(acdc.rewrite(custom("N0"), deny="my::*"))) == {"Sinh"}
    else:
        with pytest.raises(acdc.PolicyError):
            acdc.rewrite(custom("N0"), deny="my::*")


def test_a_short_allow_list_is_enough_for_a_block_of_a_transformer(tmp_path):
    allowed = ["Add", "Mul", "Div", "Exp", "Sqrt", "Max"]
    allowed += ["MatMul", "Transpose", "Reshape", "ReduceMax"]
    (tmp_path / "acdc.toml").write_text(f"[policy]\nallow = {allowed}")
    model = kit.parse(
        """g (float[2, 3, 4] x, float[4] w) => (float[2, 3, 4] y) {
        n = LayerNormalization(x, w)  s = Einsum<equation = "bid,bjd->bij">(n, n)  p = Softmax(s)
        m = MatMul(p, n)  h = HardSwish(m)  g = Sigmoid(h)  y = Sub(g, x) }""",
        20,
    )
    result = acdc.rewrite(model, config=tmp_path / "acdc.toml", verify=True)
    assert set(kit.op_types(result)) <= set(allowed)


NESTED = """g (float[2, 3] x) => (float[2, 3] y) {
    y = Scan<num_scan_inputs = 1, body = rows (float[3] row) => (float[3] out) <float k = {2}> {
        out = Scan<num_scan_inputs = 1, body = cells (float c) => (float d) {
            e = Mul(c, k)  [act] d = Gelu(e) }>(row) }>(x) }"""


@pytest.mark.parametrize("denied", [["Scan"], ["Scan", "Gelu"], ["Scan", "Loop", "Identity"]])
def test_the_ops_in_a_body_are_no_circle(denied):
    result = acdc.rewrite(kit.parse(NESTED, 20), deny=denied, verify=True)
    assert not set(denied) & set(kit.op_types(result))


def test_asking_for_the_obstacle_edits_nothing():
    model = kit.loaded(NESTED, 20)
    before, (scan,) = str(model), model.graph

    def asked(*denied):
        return obstacle(Builder(model), scan, lambda node: ops.name_of(node) in denied)

    assert asked("Scan", "Gelu") is None
    assert "which needs Erf" in asked("Scan", "Gelu", "Erf")
    assert str(model) == before
    assert len(model.graph.inputs[0].uses()) == 1


def test_an_approximation_needs_its_flag_and_is_reported(tmp_path):
    source = tmp_path / "m.onnx"
    source.write_bytes(kit.parse(GELU, 20).SerializeToString())
    command = ["rewrite", str(source), "--deny", "Gelu", "--deny", "Erf", "--verify"]
    refused = CliRunner().invoke(main, command)
    assert (refused.exit_code, "pass --approximate" in refused.output) == (1, True)
    accepted = CliRunner().invoke(main, [*command, "--approximate"])
    assert accepted.exit_code == 0
    assert "Approximated Gelu, with an error of at most 0.00048" in accepted.output


def test_an_exact_way_comes_before_an_approximation():
    result = acdc.rewrite(kit.parse(GELU, 20), deny="Gelu", approximate=True)
    assert "Erf" in kit.op_types(result)
    assert not result.report.approximated


def test_a_flag_that_would_not_help_is_not_named():
    with pytest.raises(acdc.PolicyError) as caught:
        acdc.rewrite(kit.parse(GELU, 20), deny=["Gelu", "Erf", "Tanh", "Sigmoid", "Exp"])
    assert "--approximate" not in str(caught.value)


def test_an_approximation_deep_in_a_chain_is_reported(register, tmp_path):
    register("my::Outer", chain("my::Inner"))
    register("my::Inner", chain("Sinh"), approximate=True)
    (tmp_path / "acdc.toml").write_text("[policy]\napproximate = true")
    result = acdc.rewrite(custom("Outer"), deny="my::*", config=tmp_path / "acdc.toml")
    assert result.report.approximated == {"my::Inner": None}


@pytest.mark.parametrize("denied", ["DequantizeLinear", "Gemm", "Relu", "QuantizeLinear"])
def test_breaking_a_qdq_group_needs_its_flag(denied):
    model, codes = kit.parse(GROUP), np.int8([[5, -30], [20, 40]])
    with pytest.raises(acdc.PolicyError, match=r"QDQ group.*pass --break-qdq"):
        acdc.rewrite(model, deny=denied)
    result = acdc.rewrite(model, deny=denied, break_qdq=True)
    assert denied not in kit.op_types(result)
    np.testing.assert_equal(kit.run(result, False, q=codes), kit.run(model, False, q=codes))


def test_an_op_whose_result_stays_in_floats_is_in_no_group():
    model = kit.parse("""g (int8[2, 2] q) => (float[2, 2] y) <float s = {0.1}> {
        x = DequantizeLinear(q, s)  y = Gemm(x, x) }""")
    result = acdc.rewrite(model, deny=["Gemm", "DequantizeLinear"], verify=True)
    assert result.report.decomposed == {"DequantizeLinear": 1, "Gemm": 1}


def test_a_gradient_may_decompose_an_op_in_a_group():
    model = kit.parse("""g (float[2] x) => (float[2] y) <float s = {0.1}> {
        a = QuantizeLinear(x, s)  b = DequantizeLinear(a, s)  c = HardSwish(b)
        d = QuantizeLinear(c, s)  y = DequantizeLinear(d, s) }""")
    result = acdc.rewrite(model, grad="y", wrt="x", seed="ones")
    np.testing.assert_allclose(kit.run(result, x=kit.floats(1.5, 6))["x_grad"], [1, 1], 1e-5)
