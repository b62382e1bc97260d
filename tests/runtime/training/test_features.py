"""Frozen layers run once, and the run is the same as with one in every step."""

import kit
import numpy as np
import onnx
import pytest
from equivalence import with_weights

import acdc
from acdc.passes.training import frozen

X = np.random.default_rng(0).normal(size=(14, 6)).astype(np.float32)
DATA = {"x": X, "target": np.arange(14) % 3, "sample_weight": np.arange(14) / 7}
FLAGS = {"loss": "cross-entropy", "optimizer": "adam", "lr": 0.1, "epochs": 3, "validation": 0.3}


def network(middle, batch):
    text = f"""g (float[{batch}, 6] x) => (float[{batch}, 3] y, float[{batch}, 20] a)
        <float half = {{0.5}}, bool on = {{1}}, int64[1] rows = {{0}}> {{
        a = MatMul(x, u) b = Tanh(a) c = MatMul(b, v) {middle} y = Gemm(d, w, bias) }}"""
    return with_weights(kit.parse(text), u=(6, 20), v=(20, 4), w=(4, 3), bias=3)


@pytest.mark.parametrize(
    ("middle", "batch", "flags", "kept"),
    [
        ("d = Relu(c)", "N", {"head": 3, "batch_size": 4}, ["d"]),
        ("d = Relu(c)", 4, {"wrt": "w"}, ["d"]),
        ("s = Shape(c) d = Reshape(c, s)", "N", {"wrt": ["w", "bias"]}, ["d"]),
        ("d = Dropout(c, half, on)", "N", {"wrt": "w"}, ["c"]),
        ("m = ReduceMean(c, rows) d = Sub(c, m)", "N", {"wrt": "w", "batch_size": 4}, []),
        ("d = Relu(c)", "N", {"wrt": "u"}, []),
    ],
)
def test_the_run_is_the_same(middle, batch, flags, kept, monkeypatch):
    model = network(middle, batch)
    once = acdc.train(model, DATA, "once.onnx", **FLAGS, **flags)
    assert once.features == kept
    monkeypatch.setattr(frozen, "features", lambda *arguments: [])
    always = acdc.train(model, DATA, "always.onnx", **FLAGS, **flags)
    assert once.losses == pytest.approx(always.losses, rel=1e-4)
    assert once.epochs[-1].validation_loss == pytest.approx(always.epochs[-1].validation_loss, 1e-4)
    a, b = (kit.run(onnx.load(f"{name}.onnx"), x=X[:4])["y"] for name in ("once", "always"))
    np.testing.assert_allclose(a, b, atol=1e-4)


def test_a_text_classifier_keeps_one_vector_for_each_text(bert, tmp_path):
    (tmp_path / "data.csv").write_text("text,label\nlong text,a\nb,b\nshort,a")
    history = acdc.train(bert[0], "data.csv", "out/", head="auto", optimizer="sgd", epochs=2)
    assert len(history.features) == 1
