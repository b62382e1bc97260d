"""Results load though onnxruntime's optimizer has faults."""

import kit
import numpy as np
import pytest
import torch
from equivalence import with_weights

import acdc


@pytest.mark.parametrize("deny", [(), "Sum"])
def test_the_second_derivative_of_a_strided_convolution(deny):
    text = """g (float[1, 1, 6, 6] x) => (float[1, 1, 2, 2] y)
        <float[1, 1, 3, 3] k = {0.1, 0.2, 0.3, -0.4, 0.5, 0.6, 0.7, -0.8, 0.9}> {
        h = Conv<strides = [2, 2]>(x, k)  y = Tanh(h) }"""
    result = acdc.rewrite(kit.parse(text), grad="y", derivative="hvp", seed="ones", deny=deny)
    torch.manual_seed(0)
    x, k, tangent = torch.randn(1, 1, 6, 6), torch.randn(1, 1, 3, 3) / 3, torch.randn(1, 1, 3, 3)
    _, expected = torch.autograd.functional.hvp(
        lambda k: torch.conv2d(x, k, stride=2).tanh().sum(), k, tangent
    )
    found = kit.run(result, x=x.numpy(), k=k.numpy(), k_tangent=tangent.numpy())["k_hvp"]
    np.testing.assert_allclose(found, expected, 1e-3, 1e-5)


@pytest.mark.parametrize(
    "moved",
    [
        "y = Transpose(d)",
        "c = Identity(d)  m = Mul(c, one)  y = Transpose(m)",
        "t = Transpose(d)  r = Reshape(t, sizes)  c = QuantizeLinear(r, s, z)  "
        "y = DequantizeLinear(c, s, z)",
    ],
)
def test_signed_codes_that_are_only_moved(moved):
    text = f"""g (int8[1, 2] q) => (float[2, 1] y)
        <float s = {{0.25}}, int8 z = {{1}}, float one = {{1}}, int64[2] sizes = {{2, 1}}> {{
        d = DequantizeLinear(q, s, z)  {moved} }}"""
    result = acdc.rewrite(kit.parse(text, 20), opset=21)
    assert kit.run(result, q=np.int8([[-3, 9]]))["y"].tolist() == [[-1], [2]]
    assert acdc.rewrite(result.to_proto()).to_proto() == result.to_proto()


def test_a_recomputed_op_that_takes_a_computed_shape():
    text = """g (float[N, 1, H] x) => (float[N, 1, 4] y) <int64[1] length = {4}> {
        outer = Shape<end = 2>(x)  sizes = Concat<axis = 0>(outer, length)
        r = Resize<mode = "linear">(x, "", "", sizes)
        a = Sin(r)  b = Sin(a)  c = Sin(b)  d = Sin(c)  y = Sin(d) }"""
    x = np.float32([[[1, 2, 3]]])
    plain, again = (
        acdc.rewrite(kit.parse(text), grad="y", wrt="x", seed="ones", recompute=recompute)
        for recompute in (False, True)
    )
    assert kit.op_types(again).count("Resize") > kit.op_types(plain).count("Resize")
    np.testing.assert_allclose(kit.run(again, x=x)["x_grad"], kit.run(plain, x=x)["x_grad"])


def test_recomputing_waits_for_no_weights_gradient():
    text = """g (float[N, 2] x) => (float[N, 2] y)
        <float[2, 2] u = {1, -2, 3, 4}, float[2, 2] v = {2, 1, 0, 3}> {
        h = MatMul(x, u)  a = Relu(h)  y = MatMul(a, v) }"""
    feeds = {"x": np.float32([[1, 2]]), "v.lora_B": np.ones((2, 8), np.float32)}
    plain, again = (
        kit.run(
            acdc.rewrite(kit.parse(text), grad="y", seed="ones", lora="*", recompute=x), **feeds
        )
        for x in (False, True)
    )
    np.testing.assert_equal(again, plain)


def test_packed_weights_whose_scales_are_trained():
    text = """g (float[3, 64] x) => (float[3, 8] y) {
        y = com.microsoft.MatMulNBits<K = 64, N = 8, bits = 4, block_size = 32,
        accuracy_level = 4>(x, w, s) }"""
    codes, x = np.full((8, 2, 16), 0x99, np.uint8), np.ones((3, 64), np.float32)
    model = with_weights(kit.parse(text), w=codes, s=np.full((8, 2), 0.5, np.float32))
    found = kit.run(acdc.rewrite(model, grad="y", wrt="s", seed="ones"), x=x)
    assert (found["y"] == 32).all() and (found["s_grad"] == 96).all()
