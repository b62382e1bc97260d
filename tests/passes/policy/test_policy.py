import kit
import numpy as np
import pytest

import acdc
from acdc.passes.config.layers import read_config
from acdc.passes.context import Context
from acdc.passes.policy import findings


@pytest.fixture
def config(tmp_path):
    def write(text, name="acdc.toml"):
        (tmp_path / name).write_text(f"[policy]\n{text}")
        return tmp_path / name

    return write


@pytest.fixture
def judge(config):
    def lines(text, policy, opset=18):
        found = findings(kit.loaded(text, opset), Context(read_config(config(policy))))
        return [f"{one.rule} at {one.where}: {one.reason}" for one in found]

    return lines


NESTED = """g (float[2] x, double[2] d, bool c) => (float[2] y, double[2] z) {
    [choice] y = If(c) <
        then_branch = a () => (float[2] t) { t = Erf(x) },
        else_branch = b () => (float[2] e) { e = local.F(x) }>
    z = local.F(d)
}""" + kit.function("F (p) => (q) { [inner] q = Acos(p) }")


def test_a_finding_has_the_path_through_subgraphs_and_functions(judge):
    assert judge(NESTED, 'deny = ["Erf", "Aco*"]') == [
        "denied-op at choice > then_branch > Erf(t): Erf is denied",
        "denied-op at local::F > inner: Acos is denied by 'Aco*'",
    ]


def test_a_function_is_judged_by_what_each_call_gives_it(judge):
    (kernel,) = judge(NESTED, 'target = "cpu"')
    assert kernel.startswith("no-kernel at local::F > inner: cpu (onnxruntime 1.")
    assert kernel.endswith("no kernel for Acos with T = double")
    assert [line.split(": ")[0] for line in judge(NESTED, 'types = ["float32", "bool"]')] == [
        "element-type at d",
        "element-type at local::F > inner",
    ]


def test_opset_and_rank(judge):
    text = "g (float[2, 2] x) => (y) <int64[1] a = {0}> { y = Unsqueeze(x, a) }"
    assert judge(text, "max_opset = 18\nmax_rank = 3") == []
    assert judge(text, "max-opset = 17\nmax_rank = 2") == [
        "opset at model: the opset is 18, and must be at most 17",
        "rank at Unsqueeze(y): 'y' has rank 3, and the limit is 2",
    ]


def test_a_dynamic_shape_is_reported_where_it_starts_whatever_the_file_declares(judge):
    text = """g (float[N] x, float[4] s, int64[2] to)
        => (float[N] y, int64[1, 2] z, float[2, 2] r) {
        a = Relu(x) y = Neg(a) z = NonZero(y) q = Reshape(s, to) r = Neg(q) }"""
    x, z, q = judge(text, "static_shapes = true")
    assert "at x: the shape of 'x' is dynamic" in x and "'z' is dynamic" in z
    assert "'q' is not proven to be static" in q


def test_what_a_custom_op_yields_is_not_proven(judge):
    text = "g (float[2] x) => (float[2] y) { a = my.Op(x) b = Neg(a) y = Neg(b) }"
    policy = 'max_rank = 4\ntypes = "float"\nrequire_declared_effects = true'
    effect, rank, type = judge(text, policy)
    assert effect.startswith("undeclared-effect at Op(a)")
    assert "rank of 'a' is not proven" in rank and "type of 'a' is not proven" in type
    assert len(judge(text, policy + '\n[effects."my::Op"]\npure = true')) == 2


def test_hazards_are_found_in_functions_too(judge):
    text = "g (float[2] x) => (float[2] a, float[2] b) { a = local.F(x) [get] b = my.Get(x) }"
    function = kit.function("F (p) => (q) { [put] q = my.Put(p) }").replace("acdc", "my")
    (hazard,) = judge(text + function, "")
    assert hazard.startswith("unordered-hazard at get: my::Get node 'get' may run before my::Put")


CONV = "g (float[1, 2, 9, 9] x, float[2, 2, 5, 5] w) => (y) { y = Conv%s(x, w) }"
UNARY = "g (float[2, 2] x, int64[1] fed) => (y) <int64[1] one = {1}> { y = %s }"


@pytest.mark.parametrize(
    ("text", "limit", "reason"),
    [
        (CONV % "", "Conv.group = { max = 1 }", None),
        (CONV % "", "Conv.group = { min = 2 }", "group of Conv is 1, and must be at least 2"),
        (CONV % "", "Conv.dilations = [[1, 1]]", None),
        (CONV % "", "Conv.kernel_shape = { max = 3 }", "is [5, 5], and must be at most 3"),
        (CONV % "<strides = [1, 2]>", "Conv.strides = [1, 2]", None),
        (CONV % "<strides = [1, 2]>", "Conv.strides = [[1, 1], [2, 2]]", "[1, 1] or [2, 2]"),
        (CONV % '<auto_pad = "SAME_UPPER">', "Conv.pads = 0", "not proven"),
        (CONV % "", 'Conv.auto_pad = "VALID"', "is 'NOTSET', and must be 'VALID'"),
        (UNARY % "LeakyRelu<alpha = 0.1>(x)", "LeakyRelu.alpha = { max = 0.1 }", None),
        (UNARY % "LeakyRelu(x)", "LeakyRelu.alpha = [0.1]", "is 0.01, and must be 0.1"),
        (UNARY % "ReduceSum(x, one)", "ReduceSum.axes = [0]", "is [1], and must be 0"),
        (UNARY % "Add(x, x)", '"*".axis = [0]', None),
        (UNARY % "ReduceSum(x, fed)", "ReduceSum.axes = [0]", "not proven"),
    ],
)
def test_attributes_count_whether_given_or_implied(judge, text, limit, reason):
    found = judge(text, f"attributes.{limit}")
    assert found == [] if reason is None else reason in found[0]


def test_a_teams_target_cannot_be_loosened(judge, config):
    config('allow = ["Neg", "Abs"]\nmax_opset = 13\ntarget = "cuda"', "npu.toml")
    text = "g (float[2] x) => (float[2] y) { a = Neg(x) b = Abs(a) y = Acos(b) }"
    found = judge(text, 'target = "npu.toml"\nallow = ["Neg", "Acos"]\nmax_opset = 20')
    assert [line.split(": ")[0] for line in found] == [
        *("denied-op at Abs(b)", "denied-op at Acos(y)", "opset at model", "no-kernel at Acos(y)")
    ]
    assert found[-1].endswith("so it falls back to the CPU")


def test_rewrite_decomposes_what_has_no_kernel_also_in_a_function():
    text = "g (int64[2, 2] x) => (int64[2, 2] y) { y = local.F(x) }"
    model = kit.parse(text + kit.function("F (p) => (q) { q = Gemm(p, p) }"))
    x = np.array([[1, 2], [3, 4]])
    with pytest.raises(Exception, match="Could not find an implementation"):
        kit.run(model, x=x)
    result = acdc.rewrite(model, target="cpu")
    np.testing.assert_allclose(kit.run(result, x=x)["y"], x @ x)


def test_rewrite_replaces_only_the_nodes_whose_attributes_are_denied(config):
    model = kit.parse("""g (float[2, 2] x) => (float[2, 2] y) {
        a = Gemm(x, x) y = Gemm<transA = 1>(a, x) }""")
    result = acdc.rewrite(model, config=config("attributes.Gemm.transA = 0"))
    assert kit.op_types(result).count("Gemm") == 1
    x = np.arange(4, dtype=np.float32).reshape(2, 2)
    np.testing.assert_allclose(kit.run(result, x=x)["y"], (x @ x).T @ x)


def test_rewrite_refuses_what_it_cannot_repair_unless_that_is_waived(config):
    model = kit.parse("g (float[N] x) => (float[N] y) { [kept] a = Softsign(x) y = Softsign(a) }")
    policy = 'static_shapes = true\ndeny = "Softsign"\n'
    with pytest.raises(acdc.PolicyError, match="dynamic-shape at x"):
        acdc.rewrite(model, config=config(policy))
    policy += '[[waivers]]\nrule = "dynamic-shape"\nreason = "batch"\n'
    policy += '[[waivers]]\nrule = "denied-op"\nnode = "kept"\nreason = "small"'
    result = acdc.rewrite(model, config=config(policy))
    assert kit.op_types(result).count("Softsign") == 1
    assert "Waived (small): denied-op at kept: Softsign is denied." in result.report.warnings


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [
        ("com.microsoft::Atention", "'com.microsoft::Attention'"),
        ("com.microsft::*", "'com.microsoft::*'"),
    ],
)
def test_a_near_miss_outside_the_standard_gets_a_warning(pattern, hint):
    result = acdc.rewrite(kit.parse("g (float x) => (float y) { y = Neg(x) }"), deny=pattern)
    assert f"Did you mean {hint}" in result.report.warnings[0]
