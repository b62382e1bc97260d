"""The loss finds the classes and the logits of a prediction."""

import io

import kit
import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import acdc

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 3, 3, 3)).astype(np.float32)
CLASSES = RANDOM.integers(0, 3, (2, 3, 3))
STORED = """<float[1] w = {1}, float[3, 3, 1, 1] k = {1, 0, 0, 0, 1, 0, 0, 0, 1},
    float[3, 3] m = {1, 0, 0, 0, 1, 0, 0, 0, 1}, int64[4] sizes = {0, 3, 3, 3}>"""


def model(body, opset=18):
    return kit.parse(f"g (float[N, 3, 3, 3] x) => (float[N, 3, 3, 3] y) {STORED} {{{body}}}", opset)


def expected_loss(logits, axis):
    moved = torch.tensor(logits).movedim(axis, 1)
    return functional.cross_entropy(moved, torch.tensor(CLASSES)).item()


@pytest.mark.parametrize(
    ("body", "axis"),
    [
        ("h = Mul(x, w)  y = Softmax<axis = 1>(h)", 1),
        ("h = Mul(x, w)  y = LogSoftmax<axis = -2>(h)", 2),
        ("h = Mul(x, w)  p = Softmax<axis = 1>(h)  y = Identity(p)", 1),
        ("h = Mul(x, w)  p = Softmax<axis = 2>(h)  y = Reshape(p, sizes)", 2),
        (
            "h = Mul(x, w)  t = Transpose<perm = [0, 2, 3, 1]>(h)  p = Softmax(t)"
            "  y = Transpose<perm = [0, 3, 1, 2]>(p)",
            1,
        ),
        ("h = Conv(x, k)  y = Mul(h, w)", 1),
        ("y = MatMul(x, m)", -1),
    ],
)
def test_the_model_tells_the_axis(body, axis):
    result = acdc.rewrite(model(body), grad="y", loss="cross-entropy", verify=True)
    assert result.report.class_axis == axis
    found = kit.run(result, x=X, target=CLASSES)["loss"]
    np.testing.assert_allclose(found, expected_loss(X, axis), 1e-5)


def test_where_it_does_not_a_flag_must():
    flags = {"grad": "y", "loss": "cross-entropy"}
    with pytest.raises(acdc.Error, match="Give --class-axis"):
        acdc.rewrite(model("y = Mul(x, w)"), **flags)
    result = acdc.rewrite(model("y = Mul(x, w)"), class_axis=2, **flags)
    found = kit.run(result, x=X, target=CLASSES)["loss"]
    np.testing.assert_allclose(found, expected_loss(X, 2), 1e-5)
    with pytest.raises(acdc.Error, match="Softmax along axis 1"):
        acdc.rewrite(model("h = Mul(x, w)  y = Softmax<axis = 1>(h)"), class_axis=-1, **flags)
    with pytest.raises(acdc.Error, match="no axis of 'y'"):
        acdc.rewrite(model("y = Mul(x, w)"), class_axis=4, **flags)


def test_the_targets_shape_tells_it_too(tmp_path):
    text = "g (float[N, A, B] x) => (float[N, A, B] y) <float[1] w = {1}> { y = Mul(x, w) }"
    x, target = RANDOM.standard_normal((4, 2, 5)), RANDOM.integers(0, 2, (4, 5))
    run = {"output": tmp_path / "out.onnx", "loss": "cross-entropy", "optimizer": "sgd"}
    history = acdc.train(kit.parse(text), {"x": x, "target": target}, **run)
    expected = functional.cross_entropy(torch.tensor(x), torch.tensor(target))
    np.testing.assert_allclose(history.losses[0], expected, 1e-5)
    with pytest.raises(acdc.Error, match="Give --class-axis"):
        acdc.train(kit.parse(text), {"x": x[..., :2], "target": target[:, :2]}, **run)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("last", [torch.nn.Identity(), torch.nn.Softmax(1)], ids=str)
def test_segmentation_trains_as_in_pytorch(last, opset, tmp_path):
    torch.manual_seed(0)
    net = torch.nn.Sequential(
        torch.nn.Conv2d(2, 4, 3, 2, 1), torch.nn.Upsample(scale_factor=2, mode="bilinear")
    )
    x, target, file = torch.randn(4, 2, 4, 4), torch.randint(4, (4, 4, 4)), io.BytesIO()
    axes = {"input_names": ["x"], "dynamic_axes": {"x": [0, 2, 3]}, "opset_version": opset}
    torch.onnx.export(torch.nn.Sequential(net, last), (x,), file, dynamo=False, **axes)
    data = {"x": x.numpy(), "target": target.numpy()}
    flags = {
        "loss": "cross-entropy",
        "optimizer": "sgd",
        "lr": 0.5,
        "epochs": 3,
        "validation": data,
    }
    history = acdc.train(onnx.load_from_string(file.getvalue()), data, tmp_path / "o.onnx", **flags)
    optimizer, losses = torch.optim.SGD(net.parameters(), 0.5), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := functional.cross_entropy(net(x), target)).backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(history.losses, losses, 1e-4)
    assert (
        history.epochs[-1].validation_accuracy
        == (net(x).argmax(1) == target).double().mean().item()
    )


@pytest.mark.parametrize(("loss", "width"), [("mse", 1), ("bce", 1), ("cross-entropy", 2)])
def test_a_squeeze_without_axes_before_the_loss(loss, width, tmp_path):
    text = f"""g (float[N, 1, 1] x) => (float[N] y)
        <float[1, {width}] w = {{{"0, " * (width - 1)}1}}>
        {{ h = MatMul(x, w)  y = Squeeze(h) }}"""
    assert acdc.rewrite(kit.parse(text), grad="y", loss=loss, verify=True)
    x, target = torch.tensor([1.0, 2, -3]), torch.tensor([0.0, 1, 1])
    data = {"x": x.view(3, 1, 1).numpy(), "target": target.numpy()}
    flags = {"loss": loss, "optimizer": "sgd", "lr": 0, "batch_size": 2, "validation": data}
    history = acdc.train(kit.parse(text), data, tmp_path / "out.onnx", **flags)  # the last is alone
    oracle = functional.mse_loss if loss == "mse" else functional.binary_cross_entropy_with_logits
    np.testing.assert_allclose(history.epochs[-1].loss, oracle(x, target), 1e-5)
    np.testing.assert_allclose(history.epochs[-1].validation_loss, oracle(x, target), 1e-5)
