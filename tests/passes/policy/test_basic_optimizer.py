"""Each node that a provider is not judged on must be gone in the installed onnxruntime."""

import kit
import node_cases
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from equivalence import rewritten, with_weights

import acdc
from acdc.ir.files import load
from acdc.ir.runtime_facts import RUNTIME_ERRORS
from acdc.ir.shapes import Shapes
from acdc.passes.context import Context
from acdc.passes.policy import findings
from acdc.passes.policy.basic_optimizer import Remains


def removed(model, folder):
    """The ops that acdc exempts, and those among them that onnxruntime keeps."""
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}"
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folder / "loaded.onnx")
    ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    left = onnx.load(folder / "loaded.onnx").graph.node
    named, computed = {node.name for node in left}, {v for node in left for v in node.output}
    remains = Remains(Shapes(load.load(model)))
    computed &= {value.name for value in remains.constants}
    kept = [n for n in remains.removed if n.name in named or computed & {v.name for v in n.outputs}]
    return sorted(n.op_type for n in remains.removed), [n.op_type for n in kept]


def graph(body, x="float[1, 2, 4]"):
    stored = "float k = {2}, bool yes = {1}, bool no = {0}, float rate = {0.5}, int8 q = {3}"
    text = f"g ({x} x) => (float[] y) <{stored}, int64[1] one = {{1}}> {{ {body} }}"
    return with_weights(kit.parse(text), w=(2, 2, 1), c=2)


NORM = "BatchNormalization(a, c, c, c, c)"
BRANCH = "b () => (float[] r) { r = Neg(a) }"
GRAPHS = {
    "a = Log(k) b = Neg(a) y = Mul(x, b)": "Log Neg",
    "a = Cast<to = 10>(k) b = Floor(a) d = Cast<to = 1>(b) y = Mul(x, d)": "Cast",
    "a = DequantizeLinear(q, k) y = Mul(x, a)": "",
    "a = RandomUniformLike(k) y = Mul(x, a)": "",
    "a = Relu(x) s = Shape(a) b = ConstantOfShape(s) y = Max(a, b)": "ConstantOfShape Shape",
    "a = NonZero(x) s = Shape(a) y = Cast<to = 1>(s)": "",
    "a = Identity(x) b = Identity(a) y = Relu(b)": "Identity Identity",
    "y = Identity(x)": "",
    "a = Dropout(x) y = Relu(a)": "Dropout",
    "a = Dropout(x, rate, no) y = Relu(a)": "",
    "r = Neg(x) a = Dropout(r, rate, no) y = Relu(a)": "Dropout",
    "r = Neg(x) a = Dropout(r, rate, yes) y = Relu(a)": "",
    "a, m = Dropout(x) y = Where(m, a, x)": "",
    "a = Cast<to = 1>(x) y = Relu(a)": "Cast",
    "a = Expand(x, one) y = Relu(a)": "",
    "r = Neg(x) a = Expand(r, one) y = Relu(a)": "Expand",
    "s = Shape(x) r = Neg(x) a = Expand(r, s) y = Relu(a)": "Expand Shape",
    "s = Shape(x) r = Relu(x) a = Expand(r, s) y = Identity(a)": "Shape",
    f"a = Dropout(x) y = If(yes) <then_branch = {BRANCH}, else_branch = {BRANCH}>": "",
    f"a = Conv(x, w) y = {NORM}": "BatchNormalization",
    f"v = Neg(w) a = Conv(x, v, c) y = {NORM}": "BatchNormalization Neg",
    f"a = Conv(x, w) b = {NORM} y = Add(a, b)": "",
    f"a = Relu(x) y = {NORM}": "",
}


@pytest.mark.parametrize("body", GRAPHS)
def test_what_is_exempt_is_gone(body, tmp_path):
    assert removed(graph(body), tmp_path) == (GRAPHS[body].split(), [])


def test_open_sizes_and_inputs_with_defaults_are_not_folded(tmp_path):
    model = graph("s = Shape(x) a = Log(k) y = Expand(a, s)", x="float k, float[n]")
    assert removed(model, tmp_path) == ([], [])


def measured(case, is_constant):
    """The case with a Shape of each result, and with all or only its integer inputs stored."""
    settings = case.feeds if is_constant else ()
    model = node_cases.with_constant_settings(case, settings).model
    results = [out.name for out in model.graph.output if out.type.HasField("tensor_type")]
    del model.graph.output[:]  # their shapes would be given away
    for name in results:
        model.graph.node.append(onnx.helper.make_node("Shape", [name], [f"{name}.shape"]))
        sizes = onnx.helper.make_tensor_value_info(f"{name}.shape", onnx.TensorProto.INT64, None)
        model.graph.output.append(sizes)
    return model


@pytest.mark.parametrize("is_constant", [False, True])
def test_the_standards_cases_are_folded_and_measured(is_constant, tmp_path):
    exempt, wrong = 0, {}
    for case in (case for case in node_cases.runnable() if case.op_type):
        try:
            gone, kept = removed(measured(case, is_constant), tmp_path)
        except RUNTIME_ERRORS:
            continue
        exempt += len(gone)
        wrong |= {case.name: kept} if kept else {}
    assert not wrong
    assert exempt > 500


def reasons(model, target, **flags):
    context = Context(kit.options(target=target, **flags))
    return [found.reason for found in findings(load.load(model), context)]


FOLDED = "s = Shape(x) t = Abs(s) a = Dropout(x) y = Reshape(a, t)"


@pytest.mark.parametrize(("key", "count"), [("provider = true", 0), ("", 3)])
def test_only_a_provider_is_judged_after_loading(key, count, tmp_path):
    file = tmp_path / "npu.toml"
    denied = '["Abs", "Dropout", "Reshape:computed=shape"]'
    file.write_text(f'[runtime]\nname = "npu"\n{key}\ndeny = {denied}')
    assert len(reasons(graph(FOLDED), str(file))) == count
    rewritten(graph(FOLDED), target=str(file), simplify=True)


def test_provider_is_true_or_false(tmp_path):
    (file := tmp_path / "npu.toml").write_text('[runtime]\nname = "npu"\nprovider = "yes"')
    with pytest.raises(acdc.Error, match="true or false"):
        reasons(graph(FOLDED), str(file))


def test_the_users_own_policy_still_sees_every_node():
    assert reasons(graph(FOLDED), "coreml", deny="Abs") == ["Abs is denied"]


@pytest.mark.parametrize(
    ("x", "body", "reason"),
    [
        ("float[1, 1, 1, 1, 1, 2]", "y = Relu(x)", "rank 6"),
        ("double[2]", "a = Relu(x) y = Cast<to = 1>(a)", "Relu:double"),
        ("float[n]", FOLDED, "Abs"),
    ],
)
def test_coreml_objects(x, body, reason):
    assert any(reason in found for found in reasons(graph(body, x), "coreml"))


def test_coreml_keeps_what_it_has_builders_for():
    model = graph("a = Sin(x) b = Cos(a) d = Gather(b, one) y = Tile(d, one)", "float[4]")
    assert not rewritten(model, {"x": np.ones(4, np.float32)}, target="coreml").report.decomposed
