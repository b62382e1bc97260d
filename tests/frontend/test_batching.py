"""`acdc.vmap`, beside `torch.vmap`."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

import acdc

X, W = (np.random.default_rng(0).normal(size=s).astype(np.float32) for s in ((5, 3), (3, 2)))


def score(w, x):
    return ((x @ w) * (x @ w)).sum() / abs(x).sum()


CASES = {
    "plain": lambda vmap, grad: vmap(score, (None, 0)),
    "of a gradient": lambda vmap, grad: vmap(grad(score), (None, 0)),
    "differentiated": lambda vmap, grad: grad(lambda w, x: vmap(score, (None, 0))(w, x).sum()),
    "nested": lambda vmap, grad: vmap(vmap(score, (None, 0)), (1, None)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_torchs_and_holds_no_loop(name, tmp_path):
    wanted = CASES[name](torch.vmap, torch.func.grad)(torch.tensor(W), torch.tensor(X))
    mapped = CASES[name](acdc.vmap, acdc.grad)
    np.testing.assert_allclose(mapped(W, X).numpy(), wanted, 1e-4, 1e-6, strict=True)
    acdc.function(lambda w, x: mapped(w, x)).save(tmp_path / "m.onnx", W, X)
    assert "Loop" not in {node.op_type for node in ir.load(tmp_path / "m.onnx").graph.all_nodes()}


def test_a_variable_gets_a_gradient_for_each_row():
    w = acdc.Variable(W)
    found = acdc.vmap(acdc.grad(lambda x: score(w, x), wrt=w))(X)
    wanted = torch.vmap(torch.func.grad(score), (None, 0))(torch.tensor(W), torch.tensor(X))
    np.testing.assert_allclose(found.numpy(), wanted, 1e-4, 1e-6)


def test_rows_that_differ_in_number_are_refused():
    with pytest.raises(acdc.Error, match=r"have \[3, 5\] rows"):
        acdc.vmap(lambda a, b: a.sum() + b.sum())(X, W)
