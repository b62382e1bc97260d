"""`train` with a user's passes and losses, and how often it compiles."""

import json
from pathlib import Path

import kit
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from click.testing import CliRunner

import acdc
from acdc.cli.main import main
from acdc.passes import result
from acdc.passes.training.losses import LOSSES

PLUGIN = """
import acdc

def doubled(model, context):
    op = acdc.Builder(model)
    for node in list(model.graph):
        if node.op_type == "Neg":
            op.replace(node, op(node.inputs[0]) * 2.0)

def extend_pipeline(pipeline):
    return pipeline.insert_before("gradients", doubled)
"""


def test_a_plugins_pass_shapes_the_step_and_the_validation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "g (float[n, 1] x) => (float[n, 1] y) <float[1] w = {3}> { h = Mul(x, w)  y = Neg(h) }"
    onnx.save(kit.parse(text), "model.onnx")
    np.savez("data.npz", x=np.ones((4, 1)), target=np.ones((4, 1)))
    (tmp_path / "plugin.py").write_text(PLUGIN)
    command = "train model.onnx --data data.npz --validation data.npz -o tuned.onnx --loss mse"
    flags = "--optimizer sgd --plugin plugin.py --format json"
    history = json.loads(CliRunner().invoke(main, f"{command} {flags}").output)
    assert history["losses"][0] == history["epochs"][0]["validation_loss"] == (2 * 3 - 1) ** 2


def gained(model, context):
    op, (y,) = acdc.Builder(model), model.graph.outputs
    gain = ir.val("gain", const_value=ir.tensor(np.ones(1, np.float32)))
    model.graph.register_initializer(gain)
    last = y.producer()
    op.insert_before(last, scaled := op(last.inputs[0]) * gain)
    last.replace_input_with(0, scaled.value)


LINE = "g (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 0, 0, 1}> { y = MatMul(x, w) }"
X = np.float32([[1, 2], [3, -1], [0, 1], [2, 2]])
FIT = {"loss": "mse", "optimizer": "sgd", "lr": 0.1, "epochs": 20}


@pytest.mark.parametrize("flags", [{}, {"lora": "w", "rank": 1, "lr": 0.02}])
def test_a_weight_that_a_pass_adds_is_trained_and_written(flags):
    pipeline, data = (
        acdc.default_pipeline().insert_before("lora", gained),
        {"x": X, "target": 3 * X},
    )
    flags = FIT | flags | {"wrt": "gain", "validation": data, "pipeline": pipeline}
    history = acdc.train(kit.parse(LINE), data, "out.onnx", **flags)
    tuned = onnx.load("out.onnx")
    loss = np.mean((kit.run(tuned, x=X)["y"] - 3 * X) ** 2)
    assert loss == pytest.approx(history.epochs[-1].validation_loss, abs=1e-5)
    assert loss < history.epochs[0].validation_loss / 10
    assert [node.op_type for node in tuned.graph.node] == ["Mul", "MatMul"]


def test_a_weight_that_is_added_too_late_is_refused():
    def late(model, context):
        node = next(node for node in model.graph if node.op_type == "MatMul")
        model.graph.register_initializer(gain := ir.val("gain", const_value=ir.tensor(X[0])))
        (op := acdc.Builder(model)).insert_before(node, scaled := op(node.inputs[0]) * gain)
        node.replace_input_with(0, scaled.value)

    pipeline = acdc.default_pipeline().insert_before("gradients", late)
    with pytest.raises(acdc.Error, match=r"'gain' would not reach .* before the pass 'loss'"):
        acdc.train(kit.parse(LINE), {"x": X, "target": X}, "out.onnx", pipeline=pipeline, **FIT)


@pytest.mark.parametrize("name", ["cross-entropy", "mse", "bce", "contrastive"])
def test_a_subclass_of_a_loss_trains_as_that_loss_does(name, monkeypatch):
    monkeypatch.setitem(LOSSES, "mine", type("Mine", (LOSSES[name],), {}))
    labels = ["0", "1", "1", "0"] if name in ("mse", "bce") else ["a", "b", "b", "a"]
    cells = (f"{a},{b},{label}" for (a, b), label in zip(X, labels, strict=True))
    Path("data.csv").write_text("\n".join(["a,b,label", *cells]))
    flags = FIT | {"epochs": 2, "head": "auto", "validation": "data.csv", "keep_last": True}
    runs = (
        acdc.train(kit.parse(LINE), "data.csv", "out.onnx", **flags | {"loss": loss})
        for loss in (name, "mine")
    )
    assert len({(tuple(run.epochs), tuple(run.classes)) for run in runs}) == 1


@pytest.mark.parametrize(("flags", "count"), [({}, 2), ({"head": "auto"}, 3)])
def test_a_run_compiles_three_times_at_most(bert, flags, count, monkeypatch):
    compiled = []
    monkeypatch.setattr(result, "_size", lambda model: compiled.append(model) or (0, 0))
    Path("data.csv").write_text(
        "query,passage"
        + ",label" * bool(flags)
        + "".join(f"\n{c},{c}{c}" + f",{c}" * bool(flags) for c in "abab")
    )
    acdc.train(
        bert[0], "data.csv", "out/", optimizer="adamw", epochs=3, validation="data.csv", **flags
    )
    assert len(set(compiled)) == count
