"""Straight-through gradients of quantized layers, against PyTorch and the float layers."""

import kit
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from autograd import agree, normal
from onnxruntime.quantization import quantize_dynamic

import acdc


def model_of(text, opset=18, **stored):
    model = kit.parse(text, opset)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in stored.items())
    return model


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def gradients(model, wrt="x", **feeds):
    """With a seed that is returned too. The forward result must be the original's."""
    result, y = acdc.rewrite(model, grad="y", wrt=wrt), kit.run(model, **feeds)["y"]
    onnx.checker.check_model(result.to_proto(), full_check=True)
    seed = normal(*y.shape).astype(y.dtype)
    outputs = kit.run(result, **feeds, y_grad=seed)
    np.testing.assert_allclose(outputs["y"], y, rtol=1e-5, atol=1e-5)
    return outputs | {"y_grad": seed}


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


def fake_quantized(x, scale, zero, low, high):
    steps = x / scale
    code = steps + (steps.round() - steps).detach() + zero
    return (
        torch.where((code < low) | (code > high), code.clamp(low, high).detach(), code) - zero
    ) * scale


@pytest.mark.parametrize("open_sizes", [True, False])
@pytest.mark.parametrize("domain", ["", "com.microsoft."])
def test_qdq_is_pytorchs_fake_quantize(domain, open_sizes):
    body = f"q = {domain}QuantizeLinear(x, s, z)  y = {domain}DequantizeLinear(q, s, z)"
    agree(
        body,
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.01, 60, 0, 255),
        open_sizes,
        "float s = {0.01}, uint8 z = {60}",
        opset=10,
        x=normal(5, 40),
    )


@pytest.mark.parametrize("open_sizes", [True, False])
@pytest.mark.parametrize("axis", [0, -1])
def test_scales_on_an_axis_learn_as_in_pytorch(axis, open_sizes):
    zeros = torch.tensor([-9.0, 0, 100])
    agree(
        f"q = QuantizeLinear<axis = {axis}>(x, s, z)  y = DequantizeLinear<axis = {axis}>(q, s, z)",
        lambda x, s: torch._fake_quantize_learnable_per_channel_affine(
            x, s, zeros, axis % 3, -128, 127
        ),
        open_sizes,
        "int8[3] z = {-9, 0, 100}",
        x=normal(3, 7, 3),
        s=kit.floats(0.011, 0.3, 0.02),
    )


@pytest.mark.parametrize("open_sizes", [True, False])
@pytest.mark.parametrize(("type", "low", "high"), [(22, -8, 7), (21, 0, 15), (3, -128, 127)])
def test_blocks_with_a_short_last_one(type, low, high, open_sizes):
    blocks = "axis = 1, block_size = 4"
    agree(
        f"q = QuantizeLinear<{blocks}, output_dtype = {type}>(x, s)"
        f"y = DequantizeLinear<{blocks}>(q, s)",
        lambda x, s: fake_quantized(x, s.repeat_interleave(4, 1)[:, :10], 0, low, high),
        open_sizes,
        opset=21,
        x=normal(2, 10, 4),
        s=np.abs(normal(2, 3, 4)) / 9 + 0.05,
    )


def test_float8_saturates_at_its_largest_number():
    text = """g (float[4] x) => (float[4] y) <float s = {0.01}> {
        q = QuantizeLinear<output_dtype = 17>(x, s)  y = DequantizeLinear(q, s) }"""
    found = gradients(model_of(text, 21), x=kit.floats(-5, -4, 0.3, 4.6))
    assert_close(found["x_grad"], found["y_grad"] * [0, 1, 1, 0])


def test_half_precision():
    text = """g (float16[4] x) => (float16[4] y) {
        q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s) }"""
    found = gradients(model_of(text, 21, s=np.float16(0.01)), x=np.float16([-1, 1, 2, 3]))
    assert found["x_grad"].dtype == np.float16
    assert_close(found["x_grad"], found["y_grad"] * [0, 1, 1, 0], 1e-3)


@pytest.mark.parametrize(
    ("body", "move"),
    [
        ("t = Transpose(q)  m = Flatten(t)", lambda x: x.permute(2, 1, 0).flatten(1)),
        ("a, b = Split<axis = 1, num_outputs = 2>(q)  m = Identity(b)", lambda x: x[:, 2:]),
        ("m = Concat<axis = 0>(q, q)", lambda x: torch.cat([x, x])),
        ("m = Gather<axis = 2>(q, picks)", lambda x: x[..., [1, 1, 0]]),
        ("m = Pad(q, pads)", lambda x: torch.nn.functional.pad(x, (1, 2))),
        ("m = MaxPool<kernel_shape = [2]>(q)", lambda x: torch.max_pool1d(x, 2, 1)),
        ("w = Cast<to = 7>(q)  d = Add(w, w)  m = Cast<to = 6>(d)", lambda x: x + x),
    ],
)
def test_codes_are_followed_through_ordinary_ops(body, move):
    agree(
        f"q = QuantizeLinear(x, s)  {body}  y = DequantizeLinear(m, s)",
        lambda x: move(torch.fake_quantize_per_tensor_affine(x, 0.02, 0, 0, 255)),
        stored="float s = {0.02}, int64[3] picks = {1, 1, 0}, int64[6] pads = {0, 0, 1, 0, 0, 2}",
        x=normal(2, 4, 3),
    )


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("m = BitwiseXor(q, z)", "BitwiseXor"),
        ("i = Cast<to = 7>(q)  m = GatherElements(q, i)", "GatherElements"),
        (
            "m = If(c) <then_branch = a () => (uint8[2, 2] u) { u = QuantizeLinear(x, s, z) },"
            "else_branch = b () => (uint8[2, 2] v) { v = Identity(q) }>",
            "If",
        ),
    ],
)
def test_a_path_that_cannot_be_followed_is_refused(body, named):
    text = f"""g (float[2, 2] x, bool c) => (y) <float s = {{0.1}}, uint8 z = {{0}}> {{
        q = QuantizeLinear(x, s, z)  {body}  d = DequantizeLinear(m, s, z)  y = Add(d, x) }}"""
    with pytest.raises(acdc.Error, match=named):
        acdc.rewrite(kit.parse(text), grad="y", wrt="x")


DYNAMIC = "q, s, z = DynamicQuantizeLinear(x)"
RESCALED = "f = Cast<to = 1>(i)  both = Mul(s, ws)  y = Mul(f, both)"
DYNAMIC_LAYERS = {
    "MatMulInteger": f"{DYNAMIC}  i = MatMulInteger(q, w, z, wz)  {RESCALED}",
    "MatMulIntegerToFloat": f"""{DYNAMIC}
        y = com.microsoft.MatMulIntegerToFloat(q, w, s, ws, z, wz, b)""",
    "DynamicQuantizeMatMul": "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, b)",
}


def dynamic_layer(name, columns, dtype=np.uint8):
    stored = {
        "w": codes(dtype, 64, 48),
        "wz": codes(dtype, *columns) // 8,
        "ws": np.asarray(np.abs(normal(*columns)) / 500 + 0.001),
        "b": normal(48),
    }
    model = model_of(
        f"g (float[B, T, 64] x) => (float[B, T, 48] y) {{ {DYNAMIC_LAYERS[name]} }}", **stored
    )
    return model, (stored["w"].astype(np.float32) - stored["wz"]) * stored["ws"]


@pytest.mark.parametrize("columns", [(), (48,)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("name", DYNAMIC_LAYERS)
def test_a_dynamically_quantized_layer_has_the_float_layers_gradient(name, dtype, columns):
    model, weights = dynamic_layer(name, columns, dtype)
    found = gradients(model, x=normal(2, 3, 64))
    assert_close(found["x_grad"], found["y_grad"] @ weights.T)
    assert "ReduceMax" not in kit.op_types(acdc.rewrite(model, grad="y", wrt="x"))


def test_a_dynamic_scale_that_is_used_by_itself_has_its_gradient():
    text = f"""g (float[4] x) => (float[4] y) {{
        {DYNAMIC}  d = DequantizeLinear(q, s, z)  y = Add(d, s) }}"""
    found = gradients(model_of(text), x=kit.floats(-1, 0.5, 3, 1))
    seed = found["y_grad"]
    assert_close(found["x_grad"], seed + seed.sum() * kit.floats(-1, 0, 1, 0) / 255)


def test_conv_integer():
    w = codes(np.uint8, 6, 2, 3, 3)
    text = f"""g (float[B, 4, H, W] x) => (float[B, 6, Y, X] y) {{
        {DYNAMIC}  i = ConvInteger<group = 2, strides = [2, 1], pads = [1, 1, 1, 1]>(q, w, z, wz)
        {RESCALED} }}"""
    found = gradients(
        model_of(text, w=w, ws=np.float32(0.01), wz=np.uint8(120)), x=normal(2, 4, 6, 5)
    )
    filters, seed = torch.tensor((np.float32(w) - 120) * 0.01), torch.tensor(found["y_grad"])
    expected = torch.nn.grad.conv2d_input((2, 4, 6, 5), filters, seed, (2, 1), 1, groups=2)
    assert_close(found["x_grad"], expected.numpy())


def n_bits_layer(bits, block, width, zeros, dtype=np.float32, rows=48):
    blocks = -(-width // block)
    stored = {
        "w": codes(np.uint8, rows, blocks, block * bits // 8),
        "s": (normal(rows, blocks) / 2**bits).astype(dtype),
        "b": normal(rows).astype(dtype),
    }
    if zeros == "packed":
        stored["z"] = codes(np.uint8, rows, -(-blocks * bits // 8))
    elif zeros == "float":
        stored["z"] = (normal(rows, blocks) + 2).astype(dtype)
    type = "float" if dtype == np.float32 else "float16"
    text = f"""g ({type}[B, T, {width}] x) => ({type}[B, T, {rows}] y) {{
        y = com.microsoft.MatMulNBits<bits = {bits}, block_size = {block}, K = {width}, N = {rows}>
            (x, w, s, {"z" if zeros else '""'}, "", b) }}"""
    return model_of(text, **stored), stored


@pytest.mark.parametrize(
    ("bits", "block", "width", "zeros", "dtype"),
    [
        *((bits, 32, 96, zeros, np.float32) for bits in (2, 4, 8) for zeros in (None, "packed")),
        (4, 16, 40, "packed", np.float32),
        (4, 16, 40, "float", np.float32),
        (4, 128, 128, "packed", np.float16),
    ],
)
def test_matmul_n_bits(bits, block, width, zeros, dtype):
    model, stored = n_bits_layer(bits, block, width, zeros, dtype)
    tolerance = 1e-4 if dtype == np.float32 else 1e-2
    weights = kit.run(model, x=np.eye(width, dtype=dtype)[None])["y"][0] - stored["b"]
    x = normal(2, 3, width).astype(dtype)
    found = gradients(model, ["x", "b"], x=x)
    assert_close(found["x_grad"], found["y_grad"] @ weights.T, tolerance)
    assert_close(found["b_grad"], found["y_grad"].sum((0, 1)), tolerance)
    standard = acdc.rewrite(model, deny="com.microsoft::MatMulNBits")
    assert_close(kit.run(standard, x=x)["y"], found["y"], tolerance)


def test_the_scales_and_float_zero_points_of_matmul_n_bits_have_true_gradients():
    model, stored = n_bits_layer(4, 16, 40, "float")
    found = gradients(model, ["s", "z"], x=(x := normal(2, 3, 40)))
    opened = kit.session(acdc.rewrite(model, grad="y", wrt=["s", "z"]))
    for name in "sz":  # the result is linear in each
        step = normal(*stored[name].shape)
        moved = kit.outputs(opened, {"x": x, "y_grad": found["y_grad"], name: stored[name] + step})
        change = np.vdot(moved["y"] - found["y"], found["y_grad"])
        np.testing.assert_allclose(np.vdot(found[f"{name}_grad"], step), change, rtol=1e-3)


def qdq_layer():
    text = """g (float[B, T, 64] x) => (float[B, T, 48] y) {
        d = DequantizeLinear(w, s)  y = MatMul(x, d) }"""
    return model_of(text, w=codes(np.int8, 64, 48), s=np.abs(normal(48)))


@pytest.mark.parametrize(
    "make",
    [
        qdq_layer,
        lambda: dynamic_layer("MatMulInteger", (48,))[0],
        lambda: dynamic_layer("DynamicQuantizeMatMul", ())[0],
        lambda: n_bits_layer(4, 32, 64, "packed")[0],
        lambda: n_bits_layer(4, 32, 64, "float")[0],
        lambda: n_bits_layer(8, 32, 64, None)[0],
    ],
)
def test_onnxruntime_keeps_the_weights_packed(make, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 3
    result = acdc.rewrite(make(), grad="y", wrt="x")
    ort.InferenceSession(result.to_proto().SerializeToString(), options)
    loaded = onnx.load(options.optimized_model_filepath).graph.initializer
    assert 0 < max(onnx.numpy_helper.to_array(tensor).nbytes for tensor in loaded) <= 64 * 48


def test_a_quantized_embedding_is_a_source_of_values():
    text = """g (int64[B, T] ids) => (y) {
        x = com.microsoft.GatherBlockQuantized<block_size = 16>(table, ids, s)
        y = MatMul(x, w) }"""
    w = normal(32, 5)
    model = model_of(text, table=codes(np.uint8, 9, 16), s=normal(9, 2), w=w)
    result = acdc.rewrite(model, grad="y", wrt="x")
    found = kit.run(result, ids=np.int64([[3, 8]]), y_grad=(seed := normal(1, 2, 5)))
    assert_close(found["x_grad"], seed @ w.T)
    assert list(acdc.rewrite(model, grad="y").report.gradients) == ["w"]


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantized_lstm_has_the_gradient_of_its_float_one(tmp_path, per_channel):
    text = """g (float[5, 2, 4] x) => (float[5, 2, 2, 3] y) {
        y = LSTM<hidden_size = 3, direction = "bidirectional">(x, w, r, b) }"""
    model = model_of(text, w=normal(2, 12, 4) / 2, r=normal(2, 12, 3) / 2, b=normal(2, 24) / 2)
    quantize_dynamic(model, tmp_path / "q.onnx", per_channel=per_channel)
    quantized = onnx.load(tmp_path / "q.onnx")
    assert quantized.graph.node[0].op_type == "DynamicQuantizeLSTM"
    got, wanted = (
        kit.run(acdc.rewrite(one, grad="y", wrt="x", seed="ones"), x=normal(5, 2, 4))["x_grad"]
        for one in (quantized, model)
    )
    np.testing.assert_allclose(got, wanted, atol=0.02 * abs(wanted).max())


@pytest.mark.parametrize(
    ("body", "layer"),
    [
        ("m = QLinearMatMul(q, s, z, q, s, z, s, z)", lambda x: x @ x),
        ("m = com.microsoft.QLinearSigmoid(q, s, z, s, z)", torch.sigmoid),
        ("m = com.microsoft.QLinearMul(q, s, z, q, s, z, s, z)", lambda x: x * x),
        ("m = BitwiseNot(q)", lambda x: -x),
    ],
)
def test_a_layer_on_codes_has_the_gradient_of_the_float_layer(body, layer):
    text = f"""g (float[3, 3] x) => (float[3, 3] y) <float s = {{0.0625}}, uint8 z = {{128}}> {{
        q = QuantizeLinear(x, s, z)  {body}  y = DequantizeLinear(m, s, z) }}"""
    x = torch.tensor(np.round(normal(3, 3) * 8).astype(np.float32) / 16, requires_grad=True)
    found = gradients(kit.parse(text), x=x.detach().numpy())
    layer(x).backward(torch.from_numpy(found["y_grad"]))
    assert_close(found["x_grad"], x.grad.numpy())
