"""A result declares no shape against the proof, and relies on none beyond it."""

import io

import kit
import numpy as np
import onnx
import pytest
import torch

import acdc

SQUEEZED = """
    g (float[N, 1] x) => (float{} y) <float k = {{2}}> {{ s = Squeeze(x)  y = Sub(k, s) }}"""


def declared(result):
    graph = result.to_proto().graph
    return {
        value.name: [d.dim_param or d.dim_value or None for d in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.HasField("shape")
    }


@pytest.mark.parametrize("shape", ["", "[1]", "[N]"])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_gradient_is_right_whatever_rank_the_target_declares(shape, rows):
    model, x = kit.parse(SQUEEZED.format(shape)), np.ones((rows, 1), np.float32)
    assert kit.run(acdc.rewrite(model, grad="y", wrt="k", seed="ones"), x=x)["k_grad"] == rows
    session = acdc.Session(acdc.rewrite(model, grad="y", wrt="k"))
    assert session.run({"x": x, "y_grad": 2 * x.squeeze()})["k_grad"] == 2 * rows


def test_a_target_that_is_declared_a_scalar_needs_no_seed():
    result = acdc.rewrite(kit.parse(SQUEEZED.format("")), grad="y", wrt="k")
    assert kit.run(result, x=np.ones((3, 1), np.float32))["k_grad"] == 3


def test_fixed_sizes_reach_every_declaration():
    text = "g (float[N, 3] x) => (float[N, 3] y) <float[N, 3] h> { h = Abs(x)  y = Neg(h) }"
    found = declared(acdc.rewrite(kit.parse(text), shape={"x": [5, 3]}))
    assert found == {"x": [5, 3], "h": [5, 3], "y": [5, 3]}


@pytest.mark.parametrize(
    ("given", "wanted"),
    [("[1, 3]", ["N", 3]), ("[rows, 7]", ["rows", 3]), ("[3]", ["N", 3]), ("[M, ?]", ["N", 3])],
)
def test_an_output_keeps_what_is_harmless_and_loses_what_is_false(given, wanted):
    text = f"g (float[N, 3] x, float[M] z) => (float{given} y) <float[1, 3] h> "
    result = acdc.rewrite(kit.parse(text + "{ h = Abs(x)  y = Tanh(h) }"), grad="y", wrt="x")
    found = declared(result)
    assert (found["y"], found["h"], found["y_grad"]) == (wanted, ["N", 3], ["N", 3])


def test_a_plain_rewrite_leaves_declarations_alone():
    model = kit.parse("g (float[N] x) => (float[1] y) <float[7] h> { h = Abs(x)  y = Neg(h) }")
    assert declared(acdc.rewrite(model)) == {"x": ["N"], "h": [7], "y": [1]}


@pytest.mark.parametrize("deny", [(), "Identity"])
def test_onnxruntime_cannot_fold_a_size_that_depends_on_data(deny):
    text = """g (float[N] x) => (float[1] y) <float zero = {0}> {
        keep = Greater(x, zero)  chosen = Compress(x, keep)  y = Sin(chosen) }"""
    result = acdc.rewrite(kit.parse(text), grad="y", wrt="x", seed="ones", deny=deny)
    x = kit.floats(1, -1, 2, 3)
    np.testing.assert_allclose(kit.run(result, x=x)["x_grad"], np.cos(x) * (x > 0), 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(1, keepdim=True).squeeze().sin(),
        lambda x: x.tensor_split(2, 1)[1].sin(),
        lambda x: x[x > 0].sin(),
    ],
)
def test_pytorchs_exports_at_other_sizes(function):
    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    file, names = io.BytesIO(), {"input_names": ["x"], "output_names": ["y"]}
    axes = {"x": {0: "rows", 1: "columns"}}
    torch.onnx.export(Module(), torch.ones(1, 2), file, dynamo=False, dynamic_axes=axes, **names)
    result = acdc.rewrite(onnx.load_from_string(file.getvalue()), grad="y", wrt="x")
    x = torch.randn(3, 7, generator=torch.manual_seed(0), requires_grad=True)
    seed = torch.rand_like(y := function(x))
    found = kit.run(result, x=x.detach().numpy(), y_grad=seed.numpy())["x_grad"]
    np.testing.assert_allclose(found, torch.autograd.grad(y, x, seed)[0], 1e-4, 1e-6)


def test_an_unknown_rank_is_blamed_on_its_cause():
    text = """g (float[N, 1, 2] x) => (float[N, 2] y) {
        [flat] s = Squeeze(x)  a = Abs(s)  y = Einsum<equation = "...i->i..."> (a) }"""
    with pytest.raises(acdc.Error, match=r"Squeeze node 'flat' has no axes.*--shape"):
        acdc.rewrite(kit.parse(text), deny="Einsum")


def test_a_branch_that_is_certain_gives_its_rank():
    text = """g (float[N, 1, 1, T] x) => (float[N, 1, T] y)
        <float[1, 1, 1] w = {3}, int64[1] one = {1}> {
        sizes = Shape(x)  size = Gather(sizes, one)  is_one = Equal(size, one)
        h = If(is_one) <
            then_branch = a () => (float[] s) { s = Squeeze(x, one) },
            else_branch = b () => (float[] i) { i = Identity(x) }>
        y = Conv(h, w) }"""
    result = acdc.rewrite(kit.parse(text), grad="y", seed="ones")
    assert kit.run(result, x=np.ones((2, 1, 1, 4), np.float32))["w_grad"] == 8
