"""A model that onnxruntime does not load is a finding, and one that it loads is none."""

import contextvars
import json
import tempfile
from pathlib import Path

import kit
import node_cases
import numpy as np
import oddities
import onnx
import pytest
from click.testing import CliRunner
from equivalence import with_weights

import acdc
from acdc.cli.main import main
from acdc.ir.errors import Error
from acdc.ir.files import load
from acdc.ir.runtime_facts import RUNTIME_ERRORS
from acdc.passes.config.file import Config
from acdc.passes.config.layers import options_for
from acdc.passes.context import Context
from acdc.passes.policy import findings, loading

LARGE = np.ones((300, 2), np.float32)
MISFIT = "[product] p = MatMul(a, w)"
BRANCHES = """g (float[1, 300] a, bool c) => (float[1, 2] y) { [choice] y = If(c) <
    then_branch = t () => (float[1, 2] p) { p = MatMul(a, w) },
    else_branch = e () => (float[1, 2] q) { q = MatMul(a, w) }> }"""


def between(nodes, *functions, **settings):
    """The nodes make `p` of `a`, which has 4 columns. `w` has 300 rows, and is not read."""
    text = f"g (float[1, 4] x) => (float[n, m] y) {{ a = Relu(x) {nodes} y = Neg(p) }}"
    return with_weights(kit.parse(text + "".join(functions), **settings), w=LARGE)


def with_own_weights(*weights):
    model = kit.parse(BRANCHES)
    for attribute, weight in zip(model.graph.node[0].attribute, weights, strict=True):
        attribute.g.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def with_constant(array):
    model = between("p = MatMul(a, k)")
    value = onnx.numpy_helper.from_array(array)
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["k"], value=value))
    return model


def declaring(model, name, dtype):
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, dtype, None))
    return model


def listing(model, name, shape):
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, 1, shape))
    return model


CALLED = kit.function("F (a, w) => (p) { p = MatMul(a, w) }")
UNLOADABLE = {
    "sizes": (between(MISFIT), "product", "Incompatible dimensions"),
    "a large Constant": (with_constant(LARGE), "MatMul(p)", "Incompatible dimensions"),
    "in a branch": (with_own_weights(LARGE, LARGE[1:]), "choice", "Incompatible dimensions"),
    "in a function": (between("[call] p = local.F(a, w)", CALLED), "call", "Incompatible"),
    "a default": (listing(between("p = Abs(w)"), "w", [300, 3]), "model", "does not match"),
    "types": (between("i = Cast<to = 7>(a) [sum] p = Add(a, i)"), "sum", "different types"),
    "an attribute": (between("[flip] p = Transpose<perm = [0, 0]>(a)"), "flip", "perm"),
    "a kernel's refusal": (between("[odd] p = Mod<fmod = 7>(a, a)"), "odd", "fmod"),
}
TOO_LATE = between("p = Abs(a)", ir_version=99)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="module")
def one_process():
    with loading.one_loader():
        yield


def command(*words):
    return CliRunner().invoke(main, words)


def checked(model, *flags, target="cpu"):
    onnx.save(model, "m.onnx")
    finished = command("check", "m.onnx", "--target", target, "--format", "json", *flags)
    (file,) = json.loads(finished.stdout)["files"]
    assert file["error"] is None
    return [found for found in file["findings"] if found["rule"] == "unloadable"]


@pytest.mark.parametrize("fault", UNLOADABLE)
def test_what_onnxruntime_refuses_is_a_finding_at_its_node(fault):
    model, node, cause = UNLOADABLE[fault]
    with pytest.raises(RUNTIME_ERRORS, match=cause):
        kit.session(model)
    (found,) = checked(model)
    assert found["node"] == node and cause in found["reason"] and ".cc:" not in found["reason"]
    assert "export it again" in found["obstacle"]
    assert command("check", "m.onnx", "--target", "cpu").exit_code == 1
    assert command("rewrite", "m.onnx", "--target", "cpu", "-o", "out.onnx").exit_code == 1
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize(
    ("model", "cause"),
    [(between("[same] b = Abs(a) [same] p = Exp(b)"), "same node name"), (TOO_LATE, "IR version")],
)
def test_a_fault_that_a_rewrite_mends_is_found_and_fixed(model, cause):
    (found,) = checked(model)
    assert cause in found["reason"] and found["fix"]
    assert checked(model, "--fix") == []
    kit.session(onnx.load("m.onnx"))


def test_a_crash_of_onnxruntime_is_a_finding():
    text = """g (int64[1] x) => (int64[1] y) <int64[1] least = {-9223372036854775808},
        int64[1] minus = {-1}> { [trap] q = Div(least, minus) y = Add(x, q) }"""
    (found,) = checked(kit.parse(text))
    assert found["node"] == "trap" and "crashes" in found["reason"]


def test_only_the_cpu_is_held_to_the_refusals_of_its_kernels():
    assert checked(UNLOADABLE["sizes"][0], target="cuda")
    assert checked(UNLOADABLE["a kernel's refusal"][0], target="cuda") == []
    assert checked(UNLOADABLE["sizes"][0], target="tract") == []


def test_an_older_onnxruntime_does_not_speak_for_the_target(monkeypatch):
    monkeypatch.setattr(loading.ort, "__version__", "1.9.0")
    assert checked(TOO_LATE) == [] and checked(UNLOADABLE["sizes"][0])


@pytest.mark.parametrize(
    "model",
    [
        between("p = my.Op(a, w)"),
        between("b = my.Op(a) c = Abs(b) p = MatMul(c, w)"),
        declaring(between("b = my.Op(a) p = MatMul(b, w)"), "b", onnx.TensorProto.FLOAT),
        between("p = local.G(a)", kit.function("G (a) => (p) { p = ai.onnx.contrib.Op(a) }")),
        between("b = acdc.StopGradient(a) p = acdc.AssignAdd(w, w)"),
        with_own_weights(LARGE, LARGE),
        listing(between("p = Abs(w)"), "w", ["rows", 2]),
        kit.parse("g () => (float[1] y) { y = my.Op() }"),
        with_constant(np.ones((4, 300), np.float32)),
    ],
)
def test_custom_ops_and_weights_that_are_not_read_raise_no_alarm(model):
    assert checked(model) == []


@pytest.mark.parametrize("name", oddities.ODDITIES)
def test_an_odd_file_that_loads_raises_no_alarm_without_its_weights(name):
    model = oddities.ODDITIES[name]()
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.ClearField("raw_data"), tensor.ClearField("float_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="gone")
    assert checked(model) == []


def test_a_fault_beside_a_waived_custom_op_is_found():
    waiver = '[[waivers]]\nrule = "no-kernel"\nreason = "Its library ships."\n'
    Path("acdc.toml").write_text('[effects."my::Op"]\npure = true\n' + waiver)
    onnx.save(between("p = my.Op(a)"), "m.onnx")
    assert command("rewrite", "m.onnx", "--target", "cpu").exit_code == 0
    (found,) = checked(between("b = MatMul(a, w) p = my.Op(b)"))
    assert found["node"] == "MatMul(b)"


def test_no_data_file_is_needed():
    for rows, count in ((4, 0), (5, 1)):
        model = with_weights(between("p = MatMul(a, v)"), v=np.ones((rows, 2), np.float32))
        onnx.save(model, "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
        Path("data").unlink()
        assert len(checked(onnx.load("m.onnx", load_external_data=False))) == count


def test_without_a_temporary_folder_it_is_loaded_in_this_process(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "there is none")
    with pytest.raises(acdc.PolicyError, match="unloadable at product"):
        contextvars.Context().run(acdc.rewrite, between(MISFIT), target="cpu")


def test_the_standards_node_tests_are_judged_as_onnxruntime_does():
    """One of each op."""
    cases = {case.model.graph.node[0].op_type: case for case in node_cases.every()}
    context, loaded = Context(options_for(Config(), None, {"target": "cpu"})), 0
    for case in cases.values():
        try:
            rules = {found.rule for found in findings(load.load(case.model), context)}
        except Error:
            continue
        try:
            kit.session(case.model)
        except RUNTIME_ERRORS:
            assert rules, case.name
        else:
            assert "unloadable" not in rules, case.name
            loaded += 1
    assert loaded > 100
