"""`--opset`, against the original model on onnxruntime."""

from collections import Counter
from itertools import pairwise

import kit
import node_cases
import numpy as np
import onnx
import opset_sweep
import pytest
from click.testing import CliRunner
from onnx.reference import ReferenceEvaluator

import acdc
from acdc.cli.main import main
from acdc.ir import schemas
from acdc.ir.audited import AUDITED
from acdc.ir.build.builder import Builder
from acdc.ir.opsets import older
from acdc.ir.opsets.registry import DOWN

X = np.random.default_rng(0).standard_normal((2, 3, 5, 5), np.float32)


def model_of(body, opset, stored="", inputs="float[n, c, h, w] x"):
    model = kit.parse(f"g ({inputs}) => (y) {f'<{stored}>' if stored else ''} {{ {body} }}", opset)
    return onnx.shape_inference.infer_shapes(model)


def opset_of(result):
    return result.model.opset_imports[""]


def lowered(model, opset, **options):
    result = acdc.rewrite(model, opset=opset, **options)
    assert opset_of(result) == opset
    onnx.shape_inference.infer_shapes(result.to_proto(), check_type=True, strict_mode=True)
    for node in result.to_proto().graph.node:
        known = onnx.defs.get_schema(node.op_type, opset).attributes
        assert {attribute.name for attribute in node.attribute} <= known.keys()
    return result


def assert_same(result, model, **feeds):
    for got, wanted in zip(*(kit.run(m, **feeds).values() for m in (result, model)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(("share", "opset"), list(enumerate([11, 13, 17, 23, 28])))
def test_node_tests_are_right_or_refused_by_name(share, opset):
    cases = node_cases.runnable()[share::12]
    counts = Counter(opset_sweep.outcome(opset_sweep.as_exported(c), opset) for c in cases)
    assert counts.keys() <= {opset_sweep.RIGHT, opset_sweep.REFUSED, opset_sweep.WARNED}
    assert counts[opset_sweep.RIGHT] > 0.85 * len(cases)


def test_every_version_of_every_op_is_audited():
    versions = {(s.name, s.since_version) for s in onnx.defs.get_all_schemas_with_history()}
    assert {(name, since) for name, since in versions if since > AUDITED} == set()
    listed = {(name, since) for name, found in DOWN.items() for since, _ in found}
    assert listed <= versions


def test_each_changed_default_is_a_listed_change():
    for domain, op_type in schemas.known_ops():
        history = [s for s in schemas.history((domain, op_type)) if s.standard and not domain]
        for old, new in pairwise(history):
            shared = old.attributes.keys() & new.attributes.keys()
            differs = any(old.attributes[n].default != new.attributes[n].default for n in shared)
            if differs and new.since > 11:
                assert new.since in dict(DOWN[op_type]), op_type


def test_a_version_that_is_not_audited_is_not_rewritten(monkeypatch):
    monkeypatch.setattr(older, "AUDITED", 21)
    with pytest.raises(acdc.Error, match="does not know how the op changed in opset 22"):
        acdc.rewrite(model_of("y = Sin(x)", 22), opset=21)


@pytest.mark.parametrize("target", [11, 13, 17])
@pytest.mark.parametrize(
    ("body", "stored"),
    [
        ("y = Softmax<axis = 1>(x)", ""),
        ("y = LogSoftmax(x)", ""),
        ("y = Hardmax<axis = 0>(x)", ""),
        ("y = Shape<start = -3, end = 9>(x)", ""),
        ("a, y = Split<axis = 2, num_outputs = 2>(x)", ""),
        ("y = ReduceMean<noop_with_empty_axes = 1>(x, a)", "int64[2] a = {-1, 1}"),
        ("y = ReduceSumSquare<noop_with_empty_axes = 1>(x)", ""),
        ("y = ReduceMax(x, a)", "int64[0] a = {}"),
        ('y = Pad(x, p, "", a)', "int64[4] p = {1, 0, 2, -1}, int64[2] a = {-1, 1}"),
        ('y = Pad<mode = "wrap">(x, p)', "int64[8] p = {0, 0, 2, 1, 0, 1, 0, 3}"),
        ('y = Resize<axes = [3, 2], mode = "linear">(x, "", s)', "float[2] s = {2, 0.6}"),
        ('y = Resize<axes = [2]>(x, "", "", s)', "int64[1] s = {7}"),
        ("y = GroupNormalization<num_groups = 1>(x, p, p)", "float[3] p = {1, 2, 3}"),
        ('y = GridSample<mode = "cubic">(x, p)', "float[2, 1, 1, 2] p = {0.3, -0.2, 0.9, 0}"),
        (
            "y = RoiAlign<output_height = 2>(x, r, b)",
            "float[2, 4] r = {0.5, 1, 3, 4, 1, 1, 1.5, 1.5}, int64[2] b = {0, 1}",
        ),
        ("y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)", ""),
        ("k = Constant<value_float = 2.5>()  y = Mul(x, k)", ""),
        ("y = Pow(x, k)", "int64 k = {3}"),
        ("k = CastLike(i, x)  y = Add(x, k)", "int64 i = {3}"),
    ],
)
def test_lowering_keeps_the_result_with_open_sizes(body, stored, target):
    model = model_of(body, 21, stored)
    assert_same(lowered(model, target), model, x=X)


def test_dft_keeps_its_default_axis():
    model = model_of("y = DFT(x)", 20, inputs="float[a, b, c, 1] x")
    assert_same(lowered(model, 17), model, x=X[..., :1])


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
@pytest.mark.parametrize("op_type", ["ScatterElements", "ScatterND"])
def test_a_scatter_combines_repeated_indices(op_type, reduction):
    inputs = "float[n, m] x, int64[k, j] i, float[k, m] u"
    model = model_of(f'y = {op_type}<reduction = "{reduction}">(x, i, u)', 18, inputs=inputs)
    result, random = lowered(model, 11), np.random.default_rng(0)
    for count in (0, 1, 2, 9, 40):
        i = random.integers(-3, 3, (count, 1 if op_type == "ScatterND" else 5))
        assert_same(result, model, x=X[0, 0], i=i, u=random.standard_normal((count, 5), np.float32))


def test_a_size_of_zero_is_kept_or_fails_the_run():
    model = model_of("y = Reshape<allowzero = 1>(x, s)", 14, inputs="float[a, b] x, int64[2] s")
    result = lowered(model, 13)
    assert_same(result, model, x=X[0, 0], s=np.array([1, 25]))
    assert_same(result, model, x=np.zeros((0, 3), np.float32), s=np.array([4, 0]))
    with pytest.raises(Exception, match="At most one dimension can be -1"):
        kit.run(result, x=np.zeros((0, 3), np.float32), s=np.array([0, 0]))


def test_a_pool_that_the_older_kernel_cannot_pad_is_refused():
    body = 'y = AveragePool<kernel_shape = [1, 1], strides = [3, 3], auto_pad = "SAME_UPPER">(x)'
    with pytest.raises(acdc.Error, match="its padding may be negative"):
        acdc.rewrite(model_of(body, 19), opset=18)


def test_a_pool_keeps_its_number_of_windows():
    pool = "p = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(x)"
    model = model_of(f"{pool}  y = Shape(p)", 22, inputs="float[1, 1, 3] x")
    assert kit.run(lowered(model, 21), x=X[:1, :1, 0, :3])["y"].tolist() == [1, 1, 2]


@pytest.mark.parametrize(
    ("body", "stored", "old", "new"),
    [
        ("y = Gemm<transB = 1, alpha = 2.0>(x, w)", "float[1, 5] w = {1, 2, 3, 4, 5}", 29, 13),
        ("y = GatherND(x, i)", "int32[1, 2] i = {1, 2}", 29, 13),
        ("y = HammingWindow(k)", "int64 k = {7}", 29, 17),
        ("y = HammingWindow(k)", "int64 k = {7}", 17, 29),
    ],
)
def test_an_opset_past_onnxruntime_agrees_with_the_reference(body, stored, old, new):
    model = model_of(body, old, stored)
    result = lowered(model, new).to_proto()
    got, wanted = (ReferenceEvaluator(m).run(None, {"x": X})[0] for m in (result, model))
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


def test_subgraphs_and_functions_are_lowered():
    graph = """
        g (float[n, 3] x, bool c) => (float[n, 3] y) {
            y = If(c) <
                then_branch = t () => (float[n, 3] a) { a = local.F<axis = 0>(x) },
                else_branch = e () => (float[n, 3] b) { b = Gelu(x) }>
        }"""
    function = "F <axis> (p) => (q) { r = Mish(p)  q = Softmax<axis: int = @axis>(r) }"
    model = kit.parse(graph + kit.function(function, 20), 20)
    result = lowered(model, 11)
    assert not result.model.functions
    for c in (True, False):
        assert_same(result, model, x=X[0, :, :, 0].T, c=np.array(c))


def test_every_node_that_cannot_be_lowered_is_named_and_nothing_is_written(tmp_path):
    body = "[first] m = ReduceMax(x, a)  [second] y = StringConcat(s, s)"
    onnx.save(model_of(body, 20, inputs="float[2] x, int64[1] a, string[1] s"), tmp_path / "m.onnx")
    run = CliRunner().invoke(main, ["rewrite", str(tmp_path / "m.onnx"), "--opset", "17"])
    assert run.exit_code == 2
    assert "ReduceMax node 'first': its input 'axes' is not a constant" in run.output
    assert "StringConcat node 'second': the op came with opset 20" in run.output
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.parametrize("opset", [0, 10, AUDITED + 1])
def test_an_opset_out_of_reach_is_refused(opset):
    with pytest.raises(acdc.Error, match="must be a number from 11 to"):
        acdc.rewrite(model_of("y = Relu(x)", 13), opset=opset)


@pytest.mark.parametrize(("old", "new"), [(21, 11), (11, 21)])
def test_changing_the_opset_brings_in_no_denied_op(old, new):
    model = model_of("y = Softmax<axis = 1>(x)", old)
    denied = ["Transpose", "Flatten", "Constant"]
    assert set(denied) & set(kit.op_types(lowered(model, new)))
    result = lowered(model, new, deny=denied)
    assert not set(denied) & set(kit.op_types(result))
    assert_same(result, model, x=X)


def test_a_target_is_judged_at_the_lowered_opset():
    model = model_of(
        "y = MaxRoiPool<pooled_shape = [1, 1]>(x, r)", 22, "float[1, 5] r = {0,0,0,1,1}"
    )
    with pytest.raises(acdc.Error, match="no kernel for MaxRoiPool"):
        acdc.rewrite(model, target="cpu")
    assert kit.run(lowered(model, 21, target="cpu"), x=X)["y"].shape == (1, 3, 1, 1)


def test_gradients_are_lowered_too():
    stored = "float[3, 2] w = {1, 2, 3, 4, 5, 6}"
    model = model_of("r = GatherElements(w, i)  y = Softmax(r)", 13, stored, "int64[n, 2] i")
    natural = acdc.rewrite(model, grad="y")
    assert opset_of(natural) > 13
    feeds = {"i": np.array([[2, 0], [2, -1], [0, 0], [-1, 1]]), "y_grad": X[0, 0, :4, :2]}
    assert_same(lowered(model, 13, grad="y"), natural, **feeds)
    assert opset_of(acdc.rewrite(model, grad="y", opset=13, split=True).backward) == 13
    with pytest.raises(acdc.Error, match="gradients need opset 13"):
        acdc.rewrite(model, grad="y", opset=12)


def test_control_edges_need_opset_13_and_outlive_lowering():
    model = kit.parse(
        """g (float[2] x, bool c) => (float[2] y) {
            = acdc.Assert<message = "first">(c)
            d = Not(c)
            = acdc.Assert<message = "second">(d)
            y = Mish(x)
        }"""
    )
    with pytest.raises(acdc.Error, match="control edges need opset 13"):
        acdc.rewrite(model, opset=12)
    result = lowered(acdc.rewrite(model).to_proto(), 13)
    assert (result.report.control_edges, result.model.ir_version) == (1, 7)
    assert acdc.rewrite(result.to_proto()).to_proto() == result.to_proto()


def test_state_and_its_init_model_go_down_to_11():
    text = "g (float[2] x) => (float[2] y) <float[2] v = {1, 2}> { y = acdc.AssignAdd(v, x) }"
    result = lowered(kit.parse(text), 11)
    assert (result.init_proto().opset_import[0].version, result.init_proto().ir_version) == (11, 6)
    assert acdc.Session(result).run({"x": kit.floats(1, 1)})["y"].tolist() == [2, 3]


def test_a_late_pass_cannot_raise_the_result():
    def late(model, context):
        op, node = Builder(model), model.graph[0]
        op.replace(node, op.Mish(node.inputs[0]))

    pipeline = acdc.default_pipeline().insert_after("opset", late)
    with pytest.raises(acdc.Error, match="added ops that need opset 18, not 13"):
        acdc.rewrite(model_of("y = Relu(x)", 14), opset=13, pipeline=pipeline)


def test_max_opset_lowers_a_later_model_and_leaves_an_earlier_one():
    assert opset_of(acdc.rewrite(model_of("y = Mish(x)", 18), max_opset=14)) == 14
    early = model_of("y = Relu(x)", 11)
    result = acdc.rewrite(early, max_opset=14)
    assert (opset_of(result), result.model.ir_version) == (11, 7)
    with pytest.raises(acdc.Error, match="past the policy's max_opset"):
        acdc.rewrite(early, opset=15, max_opset=14)


def test_the_ir_version_goes_as_low_as_the_content_permits():
    assert lowered(model_of("y = Relu(x)", 21), 11).model.ir_version == 6
    unused = model_of("y = Relu(x)", 21, inputs="float[2] x, float8e5m2[2] z")
    assert lowered(unused, 13).model.ir_version == 9


def test_lowering_again_changes_no_byte():
    once = lowered(model_of("s = Softmax<axis = 0>(x)  y = Gelu(s)", 20), 11).to_proto()
    assert acdc.rewrite(once, opset=11).to_proto() == once


@pytest.mark.parametrize(
    ("body", "opset"),
    [("y = GlobalLpPool(x)", 21), ("y = GlobalLpPool(x)", 22), ("y = Relu(x)", 29)],
)
def test_raising_warns_where_onnxruntime_refuses_the_result(body, opset):
    result = acdc.rewrite(model_of(body, 13), opset=opset)
    assert bool(result.report.warnings) == (not node_cases.loads(result.to_proto()))


def test_raising_refuses_a_type_that_the_op_has_lost():
    with pytest.raises(acdc.Error, match="in opset 28, ReduceLogSum node"):
        acdc.rewrite(model_of("y = ReduceLogSum(x)", 18, inputs="int32[2] x"), opset=28)
