"""The default rate, and what a run writes when it has done no good."""

from pathlib import Path

import kit
import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import acdc
from acdc.cli.main import main

RANDOM = np.random.default_rng(0)


def layer(width, deviation):
    model = kit.parse(f"g (float[N, {width}] x) => (float[N, {width}] y) {{ y = MatMul(x, w) }}")
    w = RANDOM.normal(0, deviation, (width, width)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    x = RANDOM.normal(size=(8, width)).astype(np.float32)
    return model, {"x": x, "target": x @ w + RANDOM.normal(0, 0.1, x.shape)}


@pytest.mark.parametrize(
    ("width", "deviation", "flags", "rate"),
    [
        (768, 0.04, {}, 2e-5),
        (768, 0.04, {"lora": "w"}, 2e-4),
        (768, 0.04, {"head": 768}, 1e-3),
        (768, 0.04, {"optimizer": "sgd"}, 1e-3),
        (768, 0.04, {"optimizer": "adam:lr=1e-6"}, 1e-6),
        (4, 0.5, {}, 1e-3),
    ],
)
def test_the_default_rate_suits_what_is_trained(width, deviation, flags, rate):
    told, flags = [], {"optimizer": "adamw", "loss": "mse"} | flags
    history = acdc.train(*layer(width, deviation), "out.onnx", callback=told.append, **flags)
    assert history.plan.rate == told[0]["lr"] == rate


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr 1", "the run diverged"),
        ("--lr 1 --epochs 3", "the run diverged"),
        ("--lr 1 --epochs 2 --validation 0.25", "training made the model worse"),
    ],
)
def test_a_model_that_got_worse_is_not_written(flags, message):
    model, data = layer(16, 0.1)
    onnx.save(model, "model.onnx")
    np.savez("data.npz", **data)
    words = f"train model.onnx --data data.npz -o out.onnx --loss mse --optimizer adam {flags}"
    finished = CliRunner().invoke(main, words)
    assert finished.exit_code == 1 and message in finished.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["data.npz", "model.onnx"]
    assert CliRunner().invoke(main, f"{words} --keep-last").exit_code == 0


@pytest.mark.parametrize("validates", [False, True])
def test_a_model_that_has_become_a_constant_is_not_written_for_its_lower_loss(validates):
    model = kit.parse("""g (float[N, 1] x) => (float[N, 1] y) <float[1] w = {9}, float[1] b = {1}>
        { h = Mul(x, w)  r = Relu(h)  y = Add(r, b) }""")
    x = np.linspace(1, 2, 8)[:, None]
    data = {"x": x, "target": 3 - x}
    flags = {"loss": "mse", "optimizer": "sgd", "lr": 1, "wrt": "w"}
    with pytest.raises(acdc.VerificationError, match="nearly the same for every input"):
        acdc.train(model, data, "out.onnx", validation=data if validates else None, **flags)
