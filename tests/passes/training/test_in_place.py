"""A step writes its weights and slots over themselves, and gives what it would with two buffers."""

import kit
import numpy as np
import pytest
import torch
from equivalence import with_weights

import acdc
from acdc.ir.effects.in_place import safe_variables

RANDOM = np.random.default_rng(0)
WIDTH, WORDS = 128, 600
FLAGS = {"grad": "y", "loss": "mse", "lr": 0.05}


def network(tied):
    last = "t = Transpose(e) z = MatMul(d, t) y = MatMul(z, e)" if tied else "y = Identity(d)"
    text = f"""g (int64[n, 3] ids) => (float[n, 3, {WIDTH}] y) {{
        a = Gather(e, ids) b = MatMul(a, u) c = Tanh(b) d = MatMul(c, v) {last} }}"""
    shapes = {"e": (WORDS, WIDTH), "u": (WIDTH, WIDTH), "v": (WIDTH, WIDTH)}
    weights = {name: np.float32(RANDOM.normal(size=shape) / 12) for name, shape in shapes.items()}
    return with_weights(kit.parse(text), **weights), weights


def batch():
    ids = RANDOM.integers(-4, 4, (2, 3))  # some repeat, and some count from the end
    return {"ids": ids, "target": np.float32(RANDOM.normal(size=(2, 3, WIDTH)))}


@pytest.mark.parametrize(
    "flags",
    [
        {"optimizer": "sgd"},
        {"optimizer": "momentum:weight_decay=0.1"},
        {"optimizer": "adamw"},
        {"optimizer": "adam:weight_decay=0.1", "clip_norm": 0.1},
        {"optimizer": "adamw", "accumulate": 2},
        {"optimizer": "adamw", "recompute": True},
    ],
    ids=str,
)
def test_one_buffer_for_each_variable_gives_the_numbers_of_two(flags, monkeypatch):
    step = acdc.rewrite(network(tied=True)[0], **FLAGS, **flags)
    in_place = acdc.Session(step)
    assert safe_variables(step.model) >= {n for n, x in in_place.get_state().items() if x.ndim}
    monkeypatch.setattr("acdc.runtime.session.safe_variables", lambda model: set())
    apart = acdc.Session(step)
    for feeds in (batch() for _ in range(4)):
        assert in_place.run(feeds)["loss"] == apart.run(feeds)["loss"]
    np.testing.assert_equal(in_place.get_state(), apart.get_state())


@pytest.mark.parametrize("flags", [{"target": "cuda"}, {"deny": "Slice"}], ids=str)
def test_no_edge_is_added_where_it_would_cost_or_break_the_policy(flags):
    step = acdc.rewrite(network(tied=False)[0], optimizer="adamw", **FLAGS, **flags)
    assert not step.report.control_edges and "u" not in safe_variables(step.model)


@pytest.mark.parametrize(
    ("optimizer", "kind", "scatters"),
    [
        ("sgd", torch.optim.SGD, 1),
        ("adagrad", torch.optim.Adagrad, 2),
        ("adam", torch.optim.Adam, 0),
    ],
)
def test_only_the_used_rows_of_an_embedding_are_updated_where_others_stay(
    optimizer, kind, scatters
):
    model, weights = network(tied=False)
    step = acdc.rewrite(model, optimizer=optimizer, **FLAGS)
    assert kit.op_types(step).count("ScatterND") == scatters and "e" in safe_variables(step.model)
    e, u, v = (torch.tensor(x, requires_grad=True) for x in weights.values())
    session, theirs = acdc.Session(step), kind([e, u, v], lr=FLAGS["lr"])
    for feeds in (batch() for _ in range(3)):
        session.run(feeds)
        theirs.zero_grad()
        (
            (torch.tanh(e[feeds["ids"]] @ u) @ v - torch.tensor(feeds["target"])) ** 2
        ).mean().backward()
        theirs.step()
    np.testing.assert_allclose(session.get_state()["e"], e.detach(), atol=2e-4)
