"""Adapters: which layers get one, what a step computes, and what `train` makes of them."""

import json

import kit
import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from click.testing import CliRunner
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import acdc
from acdc.cli.main import main

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(6, 32)).astype(np.float32)
TARGET = RANDOM.normal(size=(6, 5)).astype(np.float32)
W = RANDOM.normal(size=(32, 5)).astype(np.float32) / 6
STORED = {
    "w": W,
    "wt": W.T,
    "u": W[::-1],
    "c": np.ones(5, np.float32),
    "half": W.astype(np.float16),
    "codes": (W * 100).astype(np.int8),
    "scale": np.float32(0.01),
    "yes": np.True_,
}


def model(body, opset=18):
    proto = kit.parse(f"g (float[N, 32] x) => (float[N, 5] y) {{ {body} }}", opset)
    words = body.replace("(", " ").replace(")", " ").replace(",", " ").split()
    for name in STORED.keys() & words:
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(STORED[name]), name))
    return proto


def four_bits():
    quantizer = MatMulNBitsQuantizer(model("y = MatMul(x, w)", 21), block_size=16)
    quantizer.process()
    return quantizer.model.model


def stored(proto):
    return {tensor.name: tensor.raw_data for tensor in proto.graph.initializer}


BRANCHES = """y = If(yes) <then_branch = a () => (float[N, 5] t) { t = MatMul(x, w) },
    else_branch = b () => (float[N, 5] e) { e = MatMul(x, u) }>"""
ROUNDED = "q, step, zero = DynamicQuantizeLinear(x) "
SUMS = ROUNDED + "n = MatMulInteger(q, codes, zero)  f = Cast<to = 1>(n) "
TO_FLOAT = ROUNDED + "y = com.microsoft.MatMulIntegerToFloat(q, codes, step, scale, zero)"
WHOLE = "y = com.microsoft.DynamicQuantizeMatMul(x, codes, scale, , c)"
LAYERS = {  # the model, the glob, the factor on the adapter, and whether it is merged
    "matmul": (model("y = MatMul(x, w)", 11), "w", 1, True),
    "gemm": (model("y = Gemm<transB = 1, alpha = 0.5>(x, wt, c)"), "y", 0.5, True),
    "gemm of columns": (model("t = Transpose(x)  y = Gemm<transA = 1>(t, w)"), "*", 1, True),
    "transposed": (model("t = Transpose(wt)  [fc] y = MatMul(x, t)"), "f?", 1, True),
    "in a branch": (model(BRANCHES), "w", 1, True),
    "shared": (model("[a] p = MatMul(x, w)  q = MatMul(x, w)  y = Add(p, q)"), "a", 1, False),
    "all users": (model("p = MatMul(x, w)  q = MatMul(x, w)  y = Add(p, q)"), "w", 2, True),
    "stored in half": (model("t = Cast<to = 1>(half)  y = MatMul(x, t)"), "half", 1, False),
    "int8": (model("t = DequantizeLinear(codes, scale)  y = MatMul(x, t)"), "codes", 1, False),
    "int4": (four_bits(), "w*", 1, False),
    "dynamic": (model(SUMS + "s = Mul(step, scale)  y = Mul(f, s)"), "codes", 1, False),
    "dynamic, to floats": (model(TO_FLOAT), "codes", 1, False),
    "dynamic, in one node": (model(WHOLE), "codes", 1, False),
}


@pytest.mark.parametrize("case", LAYERS)
def test_training_follows_pytorch_and_the_result_holds_the_adapter(case, tmp_path):
    original, glob, factor, merged = LAYERS[case]
    settings = {"loss": "mse", "optimizer": "sgd", "lr": 0.2, "lora": glob, "rank": 2}
    step = acdc.rewrite(original, grad="y", **settings)
    start = acdc.Session(step).get_state()
    assert step.report.trained == step.report.adapters
    constants = {name: x for name, x in stored(original).items() if name not in ("yes", "u")}
    assert constants.items() <= stored(step.to_proto()).items()
    a, b = (torch.tensor(start[name], requires_grad=True) for name in step.report.adapters)
    assert (a.shape, b.shape, a.all(), b.any()) == ((2, 32), (5, 2), True, False)

    out, alone = tmp_path / "out.onnx", tmp_path / "adapters.safetensors"
    data = {"x": X, "target": TARGET}
    history = acdc.train(original, data, out, epochs=4, adapters=alone, threads=1, **settings)
    frozen = torch.tensor(kit.run(original, x=X)["y"])

    def forward():
        return frozen + factor * torch.tensor(X) @ a.T @ b.T

    optimizer = torch.optim.SGD([a, b], 0.2)
    for ours in history.losses:
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(forward(), torch.tensor(TARGET))).backward()
        optimizer.step()
        assert ours == pytest.approx(loss.item(), rel=1e-4)
    tuned = onnx.load(out)
    onnx.checker.check_model(tuned)
    np.testing.assert_allclose(kit.run(tuned, x=X)["y"], forward().detach(), atol=1e-4)
    for name, expected in zip(step.report.adapters, (a, b), strict=True):
        saved = safetensors.numpy.load_file(alone)[name]
        np.testing.assert_allclose(saved, expected.detach(), atol=1e-4)
    assert tuned.opset_import == original.opset_import
    assert (stored(tuned).keys() == stored(original).keys()) == merged
    assert (stored(original).items() <= stored(tuned).items()) != merged
    with pytest.raises(acdc.Error, match="holds these adapters already"):
        acdc.rewrite(out, load=alone)
    loaded = kit.run(acdc.rewrite(original, load=alone), x=X)["y"]
    if case != "shared":  # a file names weights, so all layers of that weight get its adapter
        np.testing.assert_allclose(loaded, forward().detach(), atol=1e-4)


def test_integer_sums_that_lack_one_of_their_scales_get_no_branch():
    with pytest.raises(acdc.Error, match="matches no layer"):
        acdc.rewrite(model(SUMS + "h = Mul(f, step)  y = Mul(h, scale)"), grad="y", lora="*")


FIT = {"loss": "mse", "optimizer": "sgd", "lr": 0.2, "lora": "*", "epochs": 3}
DATA = {"x": X, "target": TARGET}


@pytest.mark.parametrize("case", ["matmul", "int8"])
def test_a_second_round_of_adapters_loads_on_top_of_the_first(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    acdc.train(LAYERS[case][0], DATA, "1.onnx", adapters="1.safetensors", **FIT)
    acdc.train("1.onnx", DATA, "2.onnx", adapters="2.safetensors", lora_alpha=4, **FIT)
    loaded = acdc.rewrite("1.onnx", load="2.safetensors")
    wanted = kit.run(onnx.load("2.onnx"), x=X)["y"]
    np.testing.assert_allclose(kit.run(loaded, x=X)["y"], wanted, atol=1e-5)
    for file in ("1.safetensors", "2.safetensors"):
        with pytest.raises(acdc.Error, match="apply them twice"):
            acdc.train("2.onnx", DATA, "3.onnx", load=file, **FIT)


def test_a_branch_is_recognised_without_the_record(tmp_path):
    out, alone = tmp_path / "out.onnx", tmp_path / "adapters.safetensors"
    acdc.train(LAYERS["int8"][0], DATA, out, adapters=alone, lora_alpha=4, **FIT)
    (tuned := onnx.load(out)).ClearField("metadata_props")
    with pytest.raises(acdc.Error, match="apply them twice"):
        acdc.rewrite(tuned, load=alone)


def test_the_best_epochs_model_refuses_the_checkpoint_of_the_last(tmp_path):
    original, out, last = LAYERS["matmul"][0], tmp_path / "out.onnx", tmp_path / "run.safetensors"
    acdc.train(original, DATA, out, **FIT | {"epochs": 1})
    early = {"x": X, "target": kit.run(onnx.load(out), x=X)["y"]}
    acdc.train(original, DATA, out, validation=early, keep_best=True, checkpoint=last, **FIT)
    np.testing.assert_allclose(kit.run(onnx.load(out), x=X)["y"], early["target"], atol=1e-5)
    with pytest.raises(acdc.Error, match="apply them twice"):
        acdc.rewrite(out, load=last)


def test_only_adapters_leave_a_record(tmp_path):
    acdc.train(LAYERS["matmul"][0], DATA, tmp_path / "out.onnx", **FIT | {"lora": ()})
    assert not onnx.load(tmp_path / "out.onnx").metadata_props


def test_a_float16_layer_gets_float32_adapters(tmp_path):
    proto = kit.parse("g (float16[N, 32] x) => (float16[N, 5] y) { y = MatMul(x, half) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(STORED["half"], "half"))
    data, settings = {"x": X, "target": TARGET}, {"loss": "mse", "optimizer": "adam", "lr": 0.02}
    history = acdc.train(proto, data, tmp_path / "out.onnx", lora="*", epochs=20, **settings)
    y = kit.run(onnx.load(tmp_path / "out.onnx"), x=X.astype(np.float16))["y"]
    assert np.mean((y - TARGET) ** 2) < history.losses[0] / 5


TWO = "p = MatMul(x, w)  aside = MatMul(x, u)  y = Add(p, c)"


@pytest.mark.parametrize(
    ("wrt", "sources"),
    [
        ((), {"w.lora_A", "w.lora_B"}),
        ("c", {"c", "w.lora_A", "w.lora_B"}),
        ("w.lora_B", {"w.lora_B"}),
    ],
)
def test_wrt_adds_to_the_adapters_or_chooses_among_them(wrt, sources):
    result = acdc.rewrite(model(TWO), grad="y", loss="mse", lora="*", wrt=wrt, verify=True)
    assert result.report.gradients.keys() == sources
    assert {check.status for check in result.report.checks} == {"passed"}


def test_a_glob_that_adapts_nothing_is_refused():
    with pytest.raises(acdc.Error, match=r"--lora 'asid' matches no .* Did you mean 'aside'"):
        acdc.rewrite(model(TWO), grad="y", lora=["w", "asid"])
    with pytest.raises(acdc.Error, match="depends on no layer that --lora matches"):
        acdc.rewrite(model(TWO), grad="y", lora="u")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_layers_go_by_their_module_names_under_both_exporters(dynamo, tmp_path):
    module = torch.nn.Sequential()
    module.add_module("query", torch.nn.Linear(4, 6))
    module.add_module("value", torch.nn.Linear(6, 4))
    path, names = tmp_path / "model.onnx", {"output_names": ["y"], "verbose": False}
    torch.onnx.export(module.eval(), (torch.ones(2, 3, 4),), path, dynamo=dynamo, **names)
    result = acdc.rewrite(path, grad="y", lora="value", rank=1)
    assert [result.model.graph.initializers[n].shape for n in result.report.adapters] == [
        [1, 6],
        [4, 1],
    ]
    listed = CliRunner().invoke(main, ["show", str(path), "--weights", "--format", "json"]).stdout
    assert {row["lora"] for row in json.loads(listed)} == {"", "--lora query", "--lora value"}


def test_show_lists_packed_weights_for_lora(tmp_path):
    onnx.save(four_bits(), path := tmp_path / "model.onnx")
    (row,) = CliRunner().invoke(main, ["show", str(path), "--weights"]).stdout.splitlines()
    assert "uint8" in row
    assert row.endswith("--lora w_Q4")
