"""Sizes that share a name may differ, as they may for onnxruntime."""

import io
import warnings

import kit
import numpy as np
import onnx
import pytest
import torch
import transformers

import acdc


def test_each_input_is_measured_itself():
    model = kit.parse("""g (float[n] a, float[n] b) => (int64[2] y) {
        p = Shape(a)  q = Shape(b)  y = Concat<axis = 0>(p, q) }""")
    found = kit.run(acdc.rewrite(model, simplify=True), a=kit.floats(1), b=kit.floats(1, 2, 3))
    assert found["y"].tolist() == [1, 3]


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("rows", [(1, 3), (3, 1), (3, 3)])
def test_a_gradient_sums_where_a_namesake_broadcasts(rows, split):
    model = kit.parse("""g (float[n, 2] a, float[n, 2] b) => (float[n, 2] y) {
        p = Sin(a)  q = Tanh(p)  r = Exp(q)  u = Cos(b)  v = Tanh(u)
        w = Mul(r, v)  y = Sin(w) }""")
    a, b = (torch.randn(n, 2, requires_grad=True) for n in rows)
    (y := (a.sin().tanh().exp() * b.cos().tanh()).sin()).backward(seed := torch.randn_like(y))
    result = acdc.rewrite(model, grad="y", wrt=["a", "b"], split=split)
    known = {"a": a.detach().numpy(), "b": b.detach().numpy(), "y_grad": seed.numpy()}
    for part in [result, result.backward] if split else [result]:
        session = kit.session(part)
        known |= kit.outputs(session, {x.name: known[x.name] for x in session.get_inputs()})
    for name, x in (("a", a), ("b", b)):
        np.testing.assert_allclose(known[f"{name}_grad"], x.grad.numpy(), 1e-4, 1e-6, strict=True)


def test_a_mask_costs_no_sum_where_the_next_product_rules_it_out():
    model = kit.parse("""g (float[n, 4] x, float[n] mask) => (float[n, 4] y) {
        t = Transpose(x)  s = MatMul(x, t)  m = Add(s, mask)  y = MatMul(m, x) }""")
    assert "ReduceSum" not in kit.op_types(acdc.rewrite(model, grad="y", wrt="x"))


@pytest.mark.parametrize("outputs", ["float[] y", "float[] y, float[?, ?, ?] h"])
@pytest.mark.parametrize(
    ("node", "reference"),
    [
        ("DFT(r, k)", lambda r, b: torch.view_as_real(torch.fft.fft(torch.view_as_complex(r), 3))),
        ('Einsum<equation = "ijk,ijk->ijk">(r, b)', torch.mul),
        ("PRelu(r, b)", lambda r, b: torch.where(r > 0, r, r * b)),
    ],
    ids=["DFT", "Einsum", "PRelu"],
)
def test_a_name_is_not_handed_on_to_another_size(node, reference, outputs):
    text = f"""g (float[1, n, 2] a, float[1, m, 2] b, int64 k) => ({outputs}) {{
        p = Sin(a)  q = Tanh(p)  r = Cos(q)  h = {node}  u = Sin(h)  v = Cos(u)  y = Sin(v) }}"""
    a, b = torch.randn(1, 1, 2, requires_grad=True), torch.randn(1, 3, 2)
    (y := reference(a.sin().tanh().cos(), b).sin().cos().sin()).sum().backward()
    result = acdc.rewrite(kit.parse(text, 20), grad="y", wrt="a", seed="ones")
    found = kit.run(result, a=a.detach().numpy(), b=b.numpy(), k=np.array(3))
    np.testing.assert_allclose(found["y"], y.detach().numpy(), 1e-4, 1e-5, strict=True)
    np.testing.assert_allclose(found["a_grad"], a.grad.numpy(), 1e-4, 1e-5, strict=True)


class Clip(torch.nn.Module):
    def __init__(self):
        super().__init__()
        tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        tower["num_attention_heads"] = 2
        config = transformers.CLIPConfig(
            text_config=tower | {"vocab_size": 20, "bos_token_id": 1, "eos_token_id": 2},
            vision_config=tower | {"image_size": 4, "patch_size": 2},
            projection_dim=6,
        )
        self.inner = transformers.CLIPModel(config)

    def forward(self, ids, pixels):
        return self.inner(input_ids=ids, pixel_values=pixels).logits_per_image


@pytest.mark.parametrize("dynamo", [False, kit.thorough(True)])
def test_a_clip_with_one_image_and_three_texts(dynamo):
    clip, file, axes = Clip().eval(), io.BytesIO(), {"ids": {0: "batch"}, "pixels": {0: "batch"}}
    example = torch.randint(20, (2, 5)), torch.randn(2, 3, 4, 4)
    settings = {"dynamic_shapes" if dynamo else "dynamic_axes": axes, "output_names": ["y"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(clip, example, file, dynamo=dynamo, input_names=list(axes), **settings)
    model = onnx.load_from_string(file.getvalue())
    ids, pixels = torch.randint(20, (3, 5)), torch.randn(1, 3, 4, 4, requires_grad=True)
    (y := clip(ids, pixels)).sum().backward()
    feeds = {"ids": ids.numpy(), "pixels": pixels.detach().numpy()}
    for flags in ({"simplify": True}, {"shape": {"ids": [3, 5], "pixels": [1, 3, 4, 4]}}):
        found = kit.run(acdc.rewrite(model, **flags), **feeds)["y"]
        np.testing.assert_allclose(found, y.detach().numpy(), 1e-4, 1e-4, strict=True)
    found = kit.run(acdc.rewrite(model, grad="y", wrt="pixels", seed="ones"), **feeds)
    np.testing.assert_allclose(found["pixels_grad"], pixels.grad, 1e-3, 1e-4)
