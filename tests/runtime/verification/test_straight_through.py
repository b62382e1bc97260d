"""`--verify` on quantized models."""

import kit
import numpy as np
import onnx
import pytest
from autograd import normal

import acdc
from acdc.ir.build.builder import Builder

STORED = {
    "step": np.float32(0.5),
    "zero": np.int8(122),  # the larger inputs saturate
    "steps": kit.floats(0.3, 0.5, 0.7, 0.9),
    "blocks": np.abs(normal(3, 2)) + 0.2,
    "w": np.int8(normal(4, 5) * 20),
    "filters": np.uint8(normal(2, 3, 2) * 20 + 100),
    "middles": np.uint8(100),
    "shape": np.int64([1, 3, 4]),
}
DYNAMIC = "q, s, z = DynamicQuantizeLinear(x)"
SMOOTH = {
    "pair": "q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)",
    "channels": "q = QuantizeLinear(x, steps) d = DequantizeLinear(q, steps)",
    "blocks": """q = QuantizeLinear<block_size=2>(x, blocks)
        d = DequantizeLinear<block_size=2>(q, blocks)""",
    "product": f"{DYNAMIC} i = MatMulInteger(q, w, z) f = Cast<to=1>(i) d = Mul(f, s)",
    "convolution": f"""{DYNAMIC} r = Reshape(q, shape) i = ConvInteger(r, filters, z, middles)
        f = Cast<to=1>(i) d = Mul(f, s)""",
}


def verified(body, pipeline=None, x=None, **options):
    model = kit.parse(f"g (float[3, 4] x) => (y) {{ {body} y = Mul(d, d) }}", opset=21)
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in STORED.items() if n in used
    )
    inputs = {"x": normal(3, 4) * 3 if x is None else x}
    result = acdc.rewrite(model, verify=True, inputs=inputs, pipeline=pipeline, **options)
    return {check.output: check for check in result.report.checks}


def scaling(find, factor):
    """A pipeline that multiplies the first input of the node `find(graph)`, after the gradients."""

    def scale(model, context):
        op, node = Builder(model), find(model.graph)
        scaled = op(node.inputs[0]) * factor
        op.insert_before(node, scaled)
        node.replace_input_with(0, scaled.value)

    return acdc.default_pipeline().insert_after("gradients", scale)


@pytest.mark.parametrize("name", SMOOTH)
def test_a_straight_through_gradient_passes(name):
    checks = verified(SMOOTH[name], grad="y", wrt="x")
    assert {check.status for check in checks.values()} == {"passed"}
    assert "rounding errors held fixed" in checks["x_grad"].detail


def test_the_gradient_for_a_scale_passes():
    assert verified(SMOOTH["pair"], grad="y", wrt="step")["step_grad"].status == "passed"


@pytest.mark.parametrize("name", SMOOTH)
def test_a_wrong_straight_through_gradient_fails(name):
    def after_the_seed(graph):
        return graph.inputs[1].consumers()[0]

    with pytest.raises(acdc.VerificationError, match="'x_grad': failed"):
        verified(SMOOTH[name], scaling(after_the_seed, 1.2), grad="y", wrt="x")


def test_a_last_bit_may_tip_a_code_but_a_real_change_may_not():
    ties = np.full((3, 4), 0.25, np.float32)
    checks = verified(SMOOTH["pair"], scaling(lambda graph: graph[0], 1 + 1e-6), ties)
    assert checks["y"].status == "passed"
    with pytest.raises(acdc.VerificationError, match="'y': failed"):
        verified(SMOOTH["pair"], scaling(lambda graph: graph[0], 1.1), ties - 0.02)


@pytest.mark.parametrize(
    ("op_type", "body"),
    [
        ("DynamicQuantizeMatMul", "d = com.microsoft.DynamicQuantizeMatMul(x, w, step)"),
        ("Cast", "q = QuantizeLinear(x, step) i = Cast<to=6>(q) d = Cast<to=1>(i)"),
    ],
)
def test_a_staircase_is_not_checked(op_type, body):
    check = verified(body, grad="y", wrt="x")["x_grad"]
    assert check.status == "not checked"
    assert "staircase" in check.detail
    assert op_type in check.detail


def test_a_difference_after_hidden_rounding_fails():
    body = "d = com.microsoft.DynamicQuantizeMatMul(x, w, step)"
    with pytest.raises(acdc.VerificationError, match="'y': failed"):
        verified(body, scaling(lambda graph: graph[0], 1.1))


def test_codes_of_a_type_that_numpy_lacks():
    body = "q = QuantizeLinear<output_dtype = 21>(x, step)  d = DequantizeLinear(q, step)"
    assert verified(body)["y"].status == "passed"


def test_a_product_that_may_round_its_input():
    model = kit.parse("""g (float[3, 64] x) => (float[3, 8] y) { y = com.microsoft.MatMulNBits
        <K = 64, N = 8, bits = 4, block_size = 32, accuracy_level = 4>(x, w, scales) }""")
    stored = {"w": np.uint8(abs(normal(8, 2, 16)) * 60), "scales": abs(normal(16))}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in stored.items())
    assert acdc.rewrite(model, verify=True).report.checks[0].status == "passed"
