"""Derivatives that are made of a batch of backward passes, beside `torch.func`."""

import kit
import numpy as np
import pytest
import torch
from equivalence import with_weights

import acdc
from acdc.passes.gradients import derivatives

RANDOM = np.random.default_rng(0)
W, V, TABLE = (RANDOM.normal(size=s).astype(np.float32) for s in ((2, 1, 3), (8, 3), (5, 6)))
IDS, LABELS = RANDOM.integers(0, 5, (4, 1)), np.array([0, 2, 1, 2])


def network(batch):
    text = f"""g (int64[{batch}, 1] ids) => (float[{batch}, 3] y) {{
        e = Gather(table, ids)  c = Conv(e, w)  t = Tanh(c)  f = Flatten(t)  y = MatMul(f, v) }}"""
    return with_weights(kit.parse(text), w=W, v=V, table=TABLE)


def logits(weights, ids):
    return torch.conv1d(weights["table"][ids], weights["w"]).tanh().flatten(1) @ weights["v"]


WEIGHTS = {"w": torch.tensor(W), "v": torch.tensor(V), "table": torch.tensor(TABLE)}


@pytest.mark.parametrize(
    ("batch", "budget", "loops"), [(4, 1 << 22, 0), (4, 200, 1), ("N", 200, 1)]
)
def test_a_jacobian_is_one_pass_in_chunks(batch, budget, loops, monkeypatch):
    monkeypatch.setattr(derivatives, "_ELEMENTS_AT_ONCE", budget)
    result = acdc.rewrite(network(batch), grad="y", wrt=["v", "table"], derivative="jacobian")
    assert sum(node.op_type == "Loop" for node in result.model.graph.all_nodes()) == loops
    found, wanted = kit.run(result, ids=IDS), torch.func.jacrev(logits)(WEIGHTS, torch.tensor(IDS))
    for name in ("v", "table"):
        np.testing.assert_allclose(found[f"{name}_jacobian"], wanted[name], 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize("batch", [4, "N"])
def test_each_example_gets_its_own_gradient(batch):
    def loss(weights, ids, label):
        return torch.nn.functional.cross_entropy(logits(weights, ids[None]), label[None])

    rows = torch.tensor(IDS), torch.tensor(LABELS)
    gradients, losses = torch.vmap(torch.func.grad_and_value(loss), (None, 0, 0))(WEIGHTS, *rows)
    flags = {"loss": "cross-entropy", "per_example": True, "verify": True}
    found = kit.run(acdc.rewrite(network(batch), grad="y", **flags), ids=IDS, target=LABELS)
    np.testing.assert_allclose(found["loss"], losses, 1e-5, strict=True)
    for name, wanted in gradients.items():
        np.testing.assert_allclose(found[f"{name}_grad"], wanted, 1e-4, 1e-5, strict=True)
