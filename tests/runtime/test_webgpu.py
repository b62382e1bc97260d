"""onnxruntime's WebGPU plugin, with real numbers. A software driver will do."""

from pathlib import Path

import gpu_report
import kit
import numpy as np
import onnx
import pytest
import steps
from webgpu_steps import fallbacks, losses

import acdc
from acdc.runtime import providers

pytestmark = pytest.mark.runtimes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["mlp", "unet"])
def test_a_step_follows_the_cpu_and_keeps_its_floats_on_the_device(name, tmp_path):
    step, inputs = steps.build(name, tmp_path, "webgpu")
    wanted = losses(*steps.build(name, tmp_path), "cpu")
    assert losses(step, inputs, "webgpu") == pytest.approx(wanted, rel=1e-3)
    assert not fallbacks(step, inputs, "webgpu")


def classifier():
    return kit.parse(
        """g (float[n, 2] x) => (float[n, 3] y) <float[2, 3] w = {0, 1, 2, 3, 4, 5}> {
        y = MatMul(x, w) }"""
    )


def test_train_follows_the_cpu(tmp_path):
    data = {"x": np.float32([[0, 1], [1, 0], [1, 1], [-1, 0]]), "target": [0, 1, 2, 0]}
    settings = {"loss": "cross-entropy", "optimizer": "adam", "epochs": 3, "batch_size": 2}
    on_cpu, on_gpu = (
        acdc.train(classifier(), data, tmp_path / f"{name}.onnx", provider=name, **settings)
        for name in ("cpu", "webgpu")
    )
    assert on_gpu.losses == pytest.approx(on_cpu.losses, rel=1e-4)


def test_a_planted_fault_stops_the_run_and_is_named(tmp_path, monkeypatch):
    def faulty(provider, model, options, *others, start=providers.start):
        if provider == "webgpu":
            proto = onnx.load(model) if isinstance(model, Path) else onnx.load_from_string(model)
            for node in (node for node in proto.graph.node if node.op_type == "Exp"):
                node.op_type = "Sigmoid"
            model = proto.SerializeToString()
        return start(provider, model, options, *others)

    monkeypatch.setattr(providers, "start", faulty)
    data = {"x": np.float32([[0, 0.1], [0.1, 0]]), "target": [0, 1]}
    settings = {"loss": "cross-entropy", "optimizer": "adam", "provider": "webgpu"}
    with pytest.raises(acdc.VerificationError, match=r"another 'loss'.*part at Exp node"):
        acdc.train(classifier(), data, tmp_path / "out.onnx", **settings)


def test_the_report_to_send_in(capsys):
    assert gpu_report.main(["webgpu", "mlp"]) == 0
    assert "| mlp | right |" in capsys.readouterr().out


@pytest.mark.parametrize("label", [7, -1])
def test_a_label_outside_the_classes_makes_the_loss_infinite(label):
    step = acdc.rewrite(classifier(), grad="y", loss="cross-entropy", target="webgpu")
    outputs = acdc.Session(step, provider="webgpu").run({"x": [[1, 2]], "target": [label]})
    assert not np.isfinite(outputs["loss"])
