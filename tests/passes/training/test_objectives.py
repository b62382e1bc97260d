"""Weighted and soft losses beside PyTorch, new heads, and finishing without acdc."""

import kit
import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from equivalence import with_weights

import acdc

RANDOM = np.random.default_rng(0)


def draw(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("shape", [(5, 3), (5, 3, 4)])
@pytest.mark.parametrize("weights", [None, [0.01, 0.02, 0.005]])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy_and_its_gradient_are_pytorchs(shape, weights, smoothing, soft):
    model = kit.parse(f"g (float{list(shape)} x) => (float{list(shape)} y) {{ y = Neg(x) }}")
    flags = {"class_weights": weights, "label_smoothing": smoothing, "soft_targets": soft}
    result = acdc.rewrite(model, grad="y", wrt="x", loss="cross-entropy", class_axis=1, **flags)
    x, target = (
        torch.tensor(draw(*shape), requires_grad=True),
        torch.tensor(draw(*shape)).softmax(1),
    )
    if not soft:
        target = target.argmax(1)
        target[1] = -100
    loss = torch.nn.functional.cross_entropy(
        -x, target, weights and torch.tensor(weights), label_smoothing=smoothing
    )
    loss.backward()
    found = kit.run(result, x=x.detach().numpy(), target=target.numpy())
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-5)
    np.testing.assert_allclose(found["x_grad"], x.grad, atol=1e-6)


def test_rows_weigh_any_loss():
    model = kit.parse("g (float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }")
    result = acdc.rewrite(model, grad="y", wrt="x", loss="mse", sample_weights=True)
    x, weights = draw(3, 3), kit.floats(0.1, 0, 0.02)
    found = kit.run(result, x=x, target=x, sample_weight=weights)["loss"]
    assert found == pytest.approx(np.average((4 * x * x).mean(1), weights=weights))


def test_a_setting_of_another_loss_is_refused():
    model = kit.parse("g (float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }")
    with pytest.raises(acdc.Error, match="--label-smoothing is for --loss cross-entropy"):
        acdc.rewrite(model, grad="y", wrt="x", loss="mse", label_smoothing=0.1)


def test_rewrite_takes_a_function_and_verifies_it():
    model = with_weights(
        kit.parse("g (float[n, 3] x) => (float[n, 2] y) { y = MatMul(x, w) }", 13), w=(3, 2)
    )
    inputs = {"x": draw(4, 3), "wanted": draw(4, 2)}

    def loss(outputs, batch):
        return ((outputs["y"] - batch["wanted"]) ** 2).mean(0).sum() * outputs["y"].shape[0]

    result = acdc.rewrite(model, loss=loss, inputs=inputs, verify=True)
    found = kit.run(result, **inputs)
    np.testing.assert_allclose(
        found["w_grad"], 2 * inputs["x"].T @ (found["y"] - inputs["wanted"]), atol=1e-5
    )


@pytest.mark.parametrize(
    ("output", "body", "weights", "features"),
    [
        (
            "[n, 5]",
            "h = Flatten(x) y = Gemm<transB = 1>(h, w, b)",
            {"w": (5, 24), "b": 5},
            lambda x: x.reshape(2, 24),
        ),
        (
            "[n, 5]",
            "h = Flatten(x) m = MatMul(h, w) a = Add(b, m) y = Softmax(a)",
            {"w": (24, 5), "b": 5},
            lambda x: x.reshape(2, 24),
        ),
        (
            "[n, 5]",
            "c = Conv(x, w) p = GlobalAveragePool(c) y = Flatten(p)",
            {"w": (5, 4, 1, 1)},
            lambda x: x.mean((2, 3)),
        ),
        ("[n, 5, 3, 2]", "y = Conv(x, w)", {"w": (5, 4, 1, 1)}, lambda x: x),
        ("[n, 4, 3, 2]", "y = Relu(x)", {}, lambda x: x.clip(0).mean((2, 3))),
    ],
)
def test_a_head_takes_the_features_of_the_old_one(output, body, weights, features):
    model = with_weights(
        kit.parse(f"g (float[n, 4, 3, 2] x) => (float{output} y) {{ {body} }}"), **weights
    )
    proto, x = acdc.rewrite(model, head=3, classes=["a", "b", "c"]).to_proto(), draw(2, 4, 3, 2)
    kit.check_model(proto)
    w, b = (
        onnx.numpy_helper.to_array(t) for t in proto.graph.initializer if t.name.startswith("head")
    )
    assert not weights.keys() & {tensor.name for tensor in proto.graph.initializer}
    wanted = np.moveaxis(np.moveaxis(features(x), 1, -1) @ w.reshape(3, -1).T + b, -1, 1)
    wanted = torch.tensor(wanted).softmax(1) if "Softmax" in body else wanted
    np.testing.assert_allclose(kit.session(proto).run(None, {"x": x})[0], wanted, atol=1e-6)


def test_scores_are_not_taken_for_features():
    model = with_weights(
        kit.parse("g (float[n, 2] x) => (float[n, 2] logits) { h = MatMul(x, w) logits = Neg(h) }"),
        w=(2, 2),
    )
    with pytest.raises(acdc.Error, match="seems to hold scores"):
        acdc.rewrite(model, head=3)


@pytest.mark.parametrize(
    "flags", [{}, {"lora": "target", "lora_alpha": 3, "rank": 2}, {"head": 3, "wrt": "scale"}]
)
def test_a_host_finishes_with_the_inference_model_or_merges_its_state(flags, tmp_path):
    text = """g (float[n, 4] x) => (float[n, 3] y) { h = MatMul(x, target)
        b, m2, v2 = BatchNormalization<training_mode = 1>(h, scale, bias, mean, var)
        y = MatMul(b, v) }"""
    model = with_weights(
        kit.parse(text),
        target=(4, 5),
        scale=5,
        bias=5,
        mean=5,
        var=np.ones(5, np.float32),
        v=(5, 3),
    )
    data, recipe = (
        {"x": draw(6, 4), "target": np.arange(6) % 3},
        {"loss": "cross-entropy", "optimizer": "adam", "lr": 0.1},
    )
    acdc.train(model, data, tmp_path / "tuned.onnx", epochs=3, **recipe, **flags)
    wanted = kit.run(onnx.load(tmp_path / "tuned.onnx"), x=data["x"])["y"]

    acdc.rewrite(model, grad="y", inference=True, **recipe, **flags).save(tmp_path / "step.onnx")
    step, start, inference = (
        onnx.load(tmp_path / f"step{part}.onnx") for part in ("", ".init", ".inference")
    )
    state = kit.run(start)
    for _ in range(3):
        outputs = kit.run(step, **data, **state)
        state = {name: outputs[f"{name}.next"] for name in state}
    fed = {
        value.name: (state | data)[value.name]
        for value in inference.graph.input
        if value.name != "target"
    }
    assert len(fed) > 3
    np.testing.assert_allclose(kit.run(inference, **fed)["y"], wanted, atol=1e-4)

    safetensors.numpy.save_file(state, tmp_path / "state.safetensors")
    merged = acdc.rewrite(model, load=tmp_path / "state.safetensors", head=flags.get("head"))
    np.testing.assert_allclose(kit.run(merged, x=data["x"])["y"], wanted, atol=1e-4)
    if "head" in flags:
        with pytest.raises(acdc.Error, match="Give the same --head"):
            acdc.rewrite(model, load=tmp_path / "state.safetensors")
