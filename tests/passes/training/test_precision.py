"""`--precision float16`, beside float32 and beside PyTorch's rule for the scale."""

import kit
import numpy as np
import pytest
import torch
from equivalence import with_weights
from onnx.reference import ReferenceEvaluator

import acdc

NETWORK = """g (float[N, 2, 6, 6] x) => (float[N, 3] y) {
    c = Conv(x, kernel, bias)  r = Tanh(c)  f = Flatten(r)  y = MatMul(f, w) }"""
X = np.random.default_rng(0).normal(size=(8, 2, 6, 6)).astype(np.float32)
BATCH = {"x": X / 4, "target": np.arange(8) % 3}


def step(**flags):
    model = with_weights(kit.parse(NETWORK), kernel=(4, 2, 3, 3), bias=4, w=(64, 3))
    return acdc.rewrite(model, grad="y", **{"loss": "cross-entropy", "optimizer": "adam"} | flags)


def rounded_steps(result, batch, count, **start):
    """On the reference evaluator. onnxruntime's CPU provider drops most casts to float16."""
    evaluator = ReferenceEvaluator(result.to_proto())
    state = acdc.Session(result).get_state() | {n: np.float32(x) for n, x in start.items()}
    for _ in range(count):
        outputs = dict(zip(evaluator.output_names, evaluator.run(None, batch | state), strict=True))
        state = {name: outputs[following] for name, following in result.report.state.items()}
        yield float(outputs["loss"]), state


def test_every_product_is_narrow_and_every_variable_wide():
    result = step(precision="float16")
    facts = acdc.Builder(result.model)
    products = [n for n in result.model.graph if n.op_type in ("Conv", "Gemm", "MatMul")]
    assert len(products) >= 5
    assert {facts(node.outputs[0]).dtype.name for node in products} == {"FLOAT16"}
    assert {x.dtype.name for x in acdc.Session(result).get_state().values()} == {"float32", "int64"}


@pytest.mark.parametrize("flags", [{}, {"accumulate": 2, "clip_norm": 1.0}, {"recompute": True}])
def test_the_losses_follow_those_of_float32(flags):
    session, narrow = (
        acdc.Session(step(lr=0.01, **flags)),
        step(precision="float16", lr=0.01, **flags),
    )
    wanted = [float(session.run(BATCH)["loss"]) for _ in range(20)]
    assert wanted[-1] < wanted[0] / 2
    found = [loss for loss, _ in rounded_steps(narrow, BATCH, 20, loss_scale=256)]
    assert found == pytest.approx(wanted, rel=0.02) and found != pytest.approx(wanted, rel=1e-5)


def test_an_overflow_changes_only_the_scale_which_moves_as_in_pytorch():
    session = acdc.Session(step(precision="float16", loss="mse"))
    scaler, w = torch.amp.GradScaler("cpu"), torch.zeros(1, requires_grad=True)
    for size in (0, np.inf, np.nan, *[0] * 2001):
        before = session.get_state()
        session.set_state({"w": before["w"] * 0})  # so that only these targets overflow
        session.run({"x": X[:1], "target": np.full((1, 3), size, np.float32)})
        w.grad = None
        scaler.scale(w.sum() * size).backward()
        scaler.step(torch.optim.SGD([w]))
        scaler.update()
        after = session.get_state()
        assert after["loss_scale"] == scaler.get_scale()
        assert after["step_count"] == before["step_count"] + (size == 0)
        assert np.isfinite(after["w.squares"]).all()
    assert scaler.get_scale() == 2**15


def test_the_scale_saves_gradients_that_float16_would_lose():
    def change(scale):
        batch = {"x": X, "target": np.full((8, 3), 1e-7, np.float32)}
        narrow = step(precision="float16", loss="mse")
        ((_, state),) = rounded_steps(narrow, batch, 1, loss_scale=scale, w=np.zeros((64, 3)))
        return np.abs(state["w.velocity"]).max()

    assert change(1.0) == 0 and change(2.0**16) > 1e-9


def test_it_needs_a_step():
    with pytest.raises(acdc.Error, match="--precision needs --optimizer"):
        step(precision="float16", optimizer=None)
