"""Losses and optimizers as one ONNX step, against PyTorch."""

import kit
import node_cases
import numpy as np
import onnx
import pytest
import torch
from derivatives import draw
from torch.nn import functional

import acdc

WEIGHTS = {"w": draw(5, 7), "b": draw(7), "v": draw(7, 3)}
PYTORCH = {
    "sgd": torch.optim.SGD,
    "sgd:weight_decay=0.1": lambda p, **k: torch.optim.SGD(p, weight_decay=0.1, **k),
    "momentum": lambda p, **k: torch.optim.SGD(p, momentum=0.9, **k),
    "momentum:nesterov=true": lambda p, **k: torch.optim.SGD(p, momentum=0.9, nesterov=True, **k),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adamw:beta2=0.9, eps=0.01": lambda p, **k: torch.optim.AdamW(
        p, betas=(0.9, 0.9), eps=0.01, **k
    ),
    "adamax": torch.optim.Adamax,
    "adagrad": torch.optim.Adagrad,
    "adagrad:lr_decay=0.1": lambda p, **k: torch.optim.Adagrad(p, lr_decay=0.1, **k),
}


def network(last="y = Identity(z)"):
    model = kit.parse(f"""g (float[n, t, 5] x) => (float[n, t, 3] y) {{
        p = MatMul(x, w)  q = Add(p, b)  h = Tanh(q)  z = MatMul(h, v)  {last} }}""")
    for name, array in WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
    return model


def parameters():
    return {name: torch.tensor(np.float32(x), requires_grad=True) for name, x in WEIGHTS.items()}


def forward(x, w, b, v):
    return (torch.tensor(x) @ w + b).tanh() @ v


def batch(step):
    target = np.random.default_rng(step).integers(0, 3, (4, 6))
    target[0, : step % 5] = -100
    return {"x": np.float32(draw(4, 6, 5, seed=step)), "target": target}


def cross_entropy(y, target):
    return functional.cross_entropy(y.flatten(0, 1), torch.tensor(target).flatten())


def follow(make_optimizer, schedule=None, **flags):
    result = acdc.rewrite(network(), grad="y", loss="cross-entropy", **flags)
    onnx.checker.check_model(result.to_proto())
    session, weights, every = acdc.Session(result), parameters(), flags.get("accumulate", 1)
    optimizer = make_optimizer(weights.values())
    for step in range(1, 51):
        feeds = batch(step)
        loss = cross_entropy(forward(feeds["x"], **weights), feeds["target"])
        (loss / every).backward()
        if schedule:
            feeds["learning_rate"] = optimizer.param_groups[0]["lr"] = schedule(step)
        if step % every == 0:
            torch.nn.utils.clip_grad_norm_(weights.values(), flags.get("clip_norm", 1e9))
            optimizer.step()
            optimizer.zero_grad()
        assert session.run(feeds)["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for name, weight in weights.items():
        assert np.abs(weight.detach().numpy() - WEIGHTS[name]).max() > 1e-3
        np.testing.assert_allclose(session.get_state()[name], weight.detach(), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("name", PYTORCH)
@pytest.mark.parametrize("lr", [{}, {"lr": 0.03}], ids=["default", "given"])
def test_fifty_steps_follow_pytorch(name, lr):
    follow(lambda weights: PYTORCH[name](weights, **lr), optimizer=name, **lr)


def test_a_fed_learning_rate_with_clipping_and_accumulation():
    flags = {"optimizer": "adamw", "lr": "input", "clip_norm": 0.3, "accumulate": 3}
    follow(torch.optim.AdamW, lambda step: 0.1 / step, **flags)


@pytest.mark.parametrize(
    ("flags", "last", "reference"),
    [
        ({"loss": "mse"}, "y = Sigmoid(z)", lambda z, t: functional.mse_loss(z.sigmoid(), t)),
        ({"loss": "bce"}, "y = Identity(z)", functional.binary_cross_entropy_with_logits),
        ({"loss": "bce"}, "y = Sigmoid(z)", functional.binary_cross_entropy_with_logits),
        ({"loss": "cross-entropy"}, "y = Softmax(z)", lambda z, t: cross_entropy(z, t.numpy())),
        (
            {"loss": "cross-entropy", "shift": True},
            "y = Identity(z)",
            lambda z, t: cross_entropy(z[:, :-1], t[:, 1:].numpy()),
        ),
    ],
)
def test_losses_and_their_gradients(flags, last, reference):
    feeds, weights = batch(3), parameters()
    if flags["loss"] != "cross-entropy":
        feeds["target"] = np.random.default_rng(0).random((4, 6, 3), np.float32)
    outputs = kit.run(acdc.rewrite(network(last), grad="y", verify=True, **flags), **feeds)
    (loss := reference(forward(feeds["x"], **weights), torch.tensor(feeds["target"]))).backward()
    assert outputs["loss"] == pytest.approx(loss.item(), rel=1e-5)
    np.testing.assert_allclose(outputs["w_grad"], weights["w"].grad, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_fails_the_run(label):
    session = acdc.Session(acdc.rewrite(network(), grad="y", loss="cross-entropy"))
    with pytest.raises(acdc.RunError):
        session.run(batch(0) | {"target": np.full((4, 6), label)})


def test_the_step_and_init_files_loop_on_stock_onnxruntime(tmp_path):
    flags = {"loss": "cross-entropy", "optimizer": "adam", "lr": 0.05, "verify": True}
    (result := acdc.rewrite(network(), grad="y", **flags)).save(tmp_path / "step.onnx")
    step, state = kit.session(result), kit.run(onnx.load(tmp_path / "step.init.onnx"))
    session = acdc.Session(tmp_path / "step.onnx")
    for _ in range(3):
        outputs = kit.outputs(step, batch(0) | state)
        state = {name: outputs[f"{name}.next"] for name in state}
        assert outputs["loss"] == session.run(batch(0))["loss"]
    assert state["step_count"] == 3
    assert "Identity" not in [v.producer().op_type for v in result.model.graph.outputs[1:]]


def test_the_standards_optimizer_ops_are_lowered():
    cases = [
        c for c in node_cases.every() if c.name.startswith(("test_ada", "test_mom", "test_nes"))
    ]
    assert len(cases) >= 7
    for case in cases:
        ((inputs, expected),) = case.data_sets
        feeds = dict(zip(kit.names(case.model.graph.input), map(np.asarray, inputs), strict=True))
        outputs = kit.run(acdc.rewrite(case.model), **feeds)
        for actual, wanted in zip(outputs.values(), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-3, err_msg=case.name)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"optimizer": "adamm"}, "Did you mean 'adam"),
        ({"optimizer": "adam:beta=0.5"}, "Did you mean 'beta"),
        ({"optimizer": "adam:beta1=1"}, "beta1 must be"),
        ({"optimizer": "sgd", "lr": "fast"}, "--lr must be a number"),
        ({"optimizer": "sgd", "wrt": "x"}, "'x' is no initializer"),
        ({"lr": 0.1}, "--lr needs --optimizer"),
        ({"loss": "mse", "shift": True}, "--shift is for"),
    ],
)
def test_wrong_settings_are_refused(flags, message):
    with pytest.raises(acdc.Error, match=message):
        acdc.rewrite(network(), grad="y", **flags)


def test_float16_weights_move_by_steps_below_their_precision():
    text = "g (float16[N, 5] x) => (float16[N, 7] y) { y = MatMul(x, w) }"
    model, start = kit.parse(text), WEIGHTS["w"].astype(np.float16)
    model.graph.initializer.append(onnx.numpy_helper.from_array(start, "w"))
    session = acdc.Session(acdc.rewrite(model, grad="y", loss="mse", optimizer="adamw", lr=2e-5))
    x, target = draw(9, 5).astype(np.float16), draw(9, 7).astype(np.float16)
    master = torch.tensor(start, dtype=torch.float32, requires_grad=True)
    optimizer = torch.optim.AdamW([master], lr=2e-5)
    for _ in range(200):
        session.run({"x": x, "target": target})
        optimizer.zero_grad()
        functional.mse_loss(
            torch.tensor(x).float() @ master, torch.tensor(target).float()
        ).backward()
        optimizer.step()
    state = session.get_state()
    assert (state["w"] != start).all()
    np.testing.assert_allclose(state["w"] + state["w.remainder"], master.detach(), atol=2e-5)
