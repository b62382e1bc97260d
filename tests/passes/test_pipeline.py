import gc
from pathlib import Path

import effect_ops
import kit
import onnx_ir as ir
import pytest
from onnx_ir.passes import common

import acdc
from acdc.ir.effects import declarations
from acdc.ir.files import load, save
from acdc.passes.report import Report

MODEL = "g (float[2] x) => (float[2] y) { [first] h = Neg(x)  [second] y = Relu(h) }"
X = kit.floats(-3, 4)


def with_pass(new, text=MODEL, before="gradients", **options):
    pipeline = acdc.default_pipeline().insert_before(before, new)
    return acdc.rewrite(kit.parse(text), pipeline=pipeline, **options)


def test_a_plain_function_edits_the_model_before_it_is_differentiated():
    def square_for_relu(model, context):
        op, node = acdc.Builder(model), model.graph.node("second")
        op.replace(node, op.Pow(node.inputs[0], 2.0))

    result = with_pass(square_for_relu, grad="y", wrt="x", seed="ones")
    assert kit.run(result, x=X)["x_grad"].tolist() == [-6, 8]
    assert "square_for_relu" not in acdc.default_pipeline().names


def test_a_pass_that_builds_a_newer_op_raises_the_opset():
    def gelu_for_relu(model, context):
        op, node = acdc.Builder(model), model.graph.node("second")
        op.replace(node, op.Gelu(node.inputs[0]))

    result = with_pass(gelu_for_relu)
    assert result.report.opset == (18, 20)
    assert kit.run(result, x=X)["y"] == pytest.approx([2.996, 0], abs=1e-3)


def test_a_pass_can_add_a_write_to_a_rewritten_model():
    def double(model, context):
        op, v = acdc.Builder(model), model.graph.inputs[1]
        op["acdc::AssignAdd"](v, v, outputs=0)
        op.append(model.graph)

    text = "g (float x) => (float y) <float v = {1}> { y = acdc.AssignAdd(v, x) }"
    once = acdc.rewrite(kit.parse(text), embed_state=True).to_proto()
    pipeline = acdc.default_pipeline().insert_after("normalize", double)
    session = acdc.Session(acdc.rewrite(once, pipeline=pipeline))
    assert [session.run({"x": 1})["y"] for _ in range(2)] == [2, 5]


def drop_a_node(model, context):
    model.graph.remove(model.graph.node("first"))


def make_a_cycle(model, context):
    model.graph.node("first").replace_input_with(0, model.graph.outputs[0])


def mix_types(model, context):
    cast = ir.node("Cast", [model.graph.inputs[0]], {"to": 7})
    add = ir.node("Add", [cast.outputs[0], model.graph.inputs[0]])
    model.graph.extend([cast, add])


def crash(model, context):
    raise KeyError("oops")


@pytest.mark.parametrize(
    ("culprit", "message"),
    [
        (drop_a_node, "'drop_a_node' broke the graph: Relu node 'second' uses 'h'"),
        (make_a_cycle, "'make_a_cycle' broke the graph: .* makes only later"),
        (mix_types, "'mix_types' broke the graph: .* as FLOAT, not INT64"),
        (crash, "'crash' failed: KeyError"),
    ],
)
def test_the_pass_at_fault_is_named(culprit, message):
    with pytest.raises(acdc.Error, match=message):
        with_pass(culprit)


def test_an_effect_added_after_ordering_is_caught():
    def log_twice(model, context):
        op = acdc.Builder(model)
        op.append(model.graph, *(op["my::Log"](model.graph.inputs[0]) for _ in range(2)))

    with pytest.raises(acdc.Error, match="must come before control_dependencies"):
        with_pass(log_twice, before="lower")


def test_an_onnx_ir_pass_fits_in():
    text = "g (float[2] x) => (float[2] y) { a = Neg(x)  b = Neg(x)  y = Add(a, b) }"
    assert kit.op_types(with_pass(common.CommonSubexpressionEliminationPass(), text)) == [
        "Neg",
        "Add",
    ]


def test_an_onnx_ir_pass_merges_no_reads_across_a_write():
    text = """g (float[2] x) => (float[2] y) <float[2] v = {1, 1}> {
        a = Neg(v)  = acdc.Assign(v, x)  b = Neg(v)  y = Add(a, b) }"""
    result = with_pass(common.CommonSubexpressionEliminationPass(), text)
    assert acdc.Session(result).run({"x": X})["y"].tolist() == [2, -5]


def test_an_onnx_ir_pass_may_not_drop_an_effect():
    text = "g (float[2] x) => (float[2] y) { a = my.Log(x)  y = Neg(x) }"
    with pytest.raises(acdc.Error, match="'RemoveUnusedNodesPass' removed or merged 'my::Log'"):
        with_pass(common.RemoveUnusedNodesPass(), text)


def test_picking_passes_never_silently_ignores_a_flag():
    pipeline = acdc.default_pipeline().only("denylist")
    assert pipeline.names == [
        "normalize",
        "resize",
        "tie_embeddings",
        "denylist",
        "safeguards",
        "declarations",
        "lower",
        "check_opset",
        "check_policy",
    ]
    with pytest.raises(acdc.Error, match="--grad needs the pass 'gradients'"):
        acdc.rewrite(kit.parse(MODEL), pipeline=pipeline, grad="y")
    with pytest.raises(acdc.Error, match="Did you mean 'gradients'"):
        acdc.default_pipeline().only("gradient")


def test_dump_dir_holds_the_ir_after_each_pass(tmp_path):
    text = "g (float[2] x) => (float[2] y) { [a] p = my.Log(x)  [b] y = my.Log(x) }"
    acdc.rewrite(kit.parse(text), dump_dir=tmp_path)
    dumps = {path.stem[3:]: path.read_text() for path in sorted(tmp_path.iterdir())}
    assert list(dumps) == acdc.default_pipeline().names
    assert "(not enforced yet)" in dumps["simplify"]
    assert (
        "after [a]: one of the two may touch any resource (control edge)"
        in dumps["control_dependencies"]
    )
    assert "not enforced" not in dumps["lower"]


def test_registered_effects_apply(monkeypatch):
    monkeypatch.setattr(declarations, "_REGISTERED", {})
    acdc.register_effects("ai.onnx.contrib::Mystery", pure=True)
    text = "g (float[2] x) => (float[2] y) { a = ai.onnx.contrib.Mystery(x)  y = Neg(x) }"
    result = acdc.rewrite(kit.parse(text), config=effect_ops.CONFIG)
    assert (kit.op_types(result), result.report.undeclared_ops) == (["Mystery", "Neg"], [])
    with pytest.raises(acdc.Error, match="already registered"):
        acdc.register_effects("ai.onnx.contrib::Mystery", writes=["a"])


class Forgetful(Report):
    """Whatever a pass writes here, the next one finds it empty."""

    def __getattribute__(self, name):
        is_field = name in Report.__dataclass_fields__
        return getattr(Report(), name) if is_field else super().__getattribute__(name)


@pytest.mark.parametrize(
    "flags",
    [
        {"loss": "mse", "optimizer": "adam", "lr": "input", "lora": ("w1",), "replicated": True},
        {"split": True, "deny": ("Tanh",), "shape": ("x=3,2",)},
    ],
)
def test_no_pass_reads_the_report_or_changes_the_options(flags):
    options, results = kit.options(grad="logits", **flags), []
    for report in (Report(), Forgetful()):
        model = load.load(Path(__file__).parents[2] / "samples" / "xor.onnxtxt")
        acdc.default_pipeline().run(model, context := acdc.Context(options, report))
        assert context.options is options
        results.append(save.whole_proto(model).SerializeToString())
    assert results[0] == results[1]


def test_a_rewrite_leaves_the_collector_as_it_found_it():
    before = gc.get_threshold()
    with pytest.raises(acdc.Error):
        acdc.rewrite(kit.parse("g (float[1] x) => (float[1] y) { y = Neg(x) }"), grad="z")
    assert gc.get_threshold() == before
