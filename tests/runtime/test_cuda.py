"""onnxruntime's CUDA provider over the stand-ins: its placement and refusals, but no numbers."""

import kit
import numpy as np
import pytest
import steps
from cuda_traffic import traffic
from equivalence import made_up, with_weights
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from webgpu_steps import fallbacks

import acdc

pytestmark = pytest.mark.stand_in


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["mlp", "resnet18", "unet", "minilm"])
def test_a_step_copies_only_its_loss_to_the_host(name, tmp_path):
    counts = traffic(*steps.build(name, tmp_path, "cuda"))
    assert counts["downloaded bytes"] == 4 and counts["launches"] > 100


def test_an_assert_is_checked_on_the_host():
    """The stand-ins compute nothing, so the count of false elements is fed."""
    model = kit.parse("g (bool[2] ok) => (bool[2] y) { = acdc.Assert(ok) y = Not(ok) }")
    proto = acdc.rewrite(model, target="cuda").to_proto()
    check = next(node for node in proto.graph.node if node.name.startswith("Assert failed"))
    (cut,) = (node for node in proto.graph.node if check.input[0] in node.output)
    proto.graph.input.extend(kit.parse("g (int64[1] n) => () {}").graph.input)
    cut.input[1] = "n"
    session, ok = acdc.Session(proto, provider="cuda"), [True, True]
    session.run({"ok": ok, "n": [0]})
    with pytest.raises(acdc.RunError, match="Assert failed"):
        session.run({"ok": ok, "n": [1]})


@pytest.mark.parametrize("padding", ["pads = [1, 1, 0, 0]", 'auto_pad = "SAME_UPPER"'])
def test_the_target_knows_what_falls_back(padding):
    model = kit.parse(
        f"""g (float[1, 2, 4, 4] x) => (float[] y) {{
        [layer] y = ConvTranspose<strides = [2, 2], {padding}>(x, w) }}"""
    )
    inputs = made_up(with_weights(model, w=(2, 3, 3, 3)), {})
    assert fallbacks(acdc.rewrite(model), inputs, "cuda") == {"ConvTranspose": 1}
    assert not fallbacks(acdc.rewrite(model, target="cuda", verify=True), inputs, "cuda")


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        *(
            (
                "g (float[2, 2] x) => (float[] y) { y = DequantizeLinear<block_size = 16>(w, x) }",
                {"w": np.ones((2, 32), dtype)},
            )
            for dtype in (np.int8, np.uint8)
        ),
        (
            """g (float[4, 2] x) => (float[] y) {
            y, m2, v2 = BatchNormalization<training_mode = 1>(x, s, b, m, v) }""",
            dict.fromkeys("sbmv", 2),
        ),
    ],
)
def test_the_target_knows_what_fails(text, weights):
    model = with_weights(kit.parse(text, 21), **weights)
    with pytest.raises(acdc.RunError):
        acdc.Session(model, provider="cuda").run(made_up(model, {}))
    repaired = acdc.rewrite(model, target="cuda")
    assert acdc.Session(repaired, provider="cuda").run(made_up(model, {}))["y"].ndim == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["mlp", "unet"])
def test_mixed_precision_adds_one_byte_which_says_whether_to_update(name, tmp_path):
    counts = traffic(*steps.build(name, tmp_path, "cuda", precision="float16"))
    assert counts["downloaded bytes"] == 5


@pytest.mark.parametrize("bits", [4, 8])
def test_lora_trains_through_packed_weights(bits):
    text = "g (float[n, 64] x) => (float[n, 32] y) { [a] h = MatMul(x, w) [b] y = MatMul(h, v) }"
    model = with_weights(kit.parse(text, 21), w=(64, 64), v=(64, 32))
    (quantizer := MatMulNBitsQuantizer(model, bits=bits, block_size=32)).process()
    flags = {"grad": "y", "loss": "mse", "optimizer": "adam", "lora": "*", "target": "cuda"}
    inputs = {"x": np.ones((2, 64), np.float32), "target": np.ones((2, 32), np.float32)}
    assert traffic(acdc.rewrite(quantizer.model.model, **flags), inputs)["downloaded bytes"] == 4
