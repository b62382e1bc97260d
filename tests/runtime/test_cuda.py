"""onnxruntime's CUDA provider over the stand-ins: its placement and refusals, but no numbers."""

import os

import effect_ops
import gpu_report
import kit
import language
import node_cases
import numpy as np
import onnxruntime as ort
import pytest
import steps
from cuda_traffic import traffic
from equivalence import made_up, with_weights
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from programs import Program
from webgpu_steps import fallbacks

import acdc
from acdc.ir import walk
from acdc.ir.files import load
from acdc.ir.shapes import Shapes
from acdc.runtime import providers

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


def test_kernels_that_compute_nothing_are_found_out(tmp_path, capsys):
    text = "g (float[n, 4] x) => (float[n, 3] y) { [first] h = MatMul(x, w) y = Tanh(h) }"
    model, data = with_weights(kit.parse(text), w=(4, 3)), {"x": np.eye(4), "target": np.eye(4, 3)}
    with pytest.raises(acdc.VerificationError, match="cuda gives another 'loss'"):
        acdc.train(model, data, tmp_path / "out.onnx", loss="mse", optimizer="sgd", provider="cuda")
    with pytest.raises(acdc.Error, match=r"cuda .*wrong"):
        acdc.rewrite(model, on="cuda", time_limit=20)
    assert gpu_report.main(["cuda", "mlp"]) == 1 and "| mlp | FAILS" in capsys.readouterr().out


def test_a_language_models_efficient_forms_add_no_wait(tmp_path, monkeypatch):
    monkeypatch.setattr("acdc.passes.gradients.efficient.scores.MANY_CLASSES", 32)
    language.llama(tmp_path)
    flags = {"loss": "cross-entropy", "shift": True, "optimizer": "adamw", "lora": "*_proj"}
    inputs = dict.fromkeys(
        ["input_ids", "attention_mask", "position_ids", "target"], np.ones((1, 7), int)
    )
    efficient, plain = (
        traffic(acdc.rewrite(tmp_path / "model.onnx", grad="logits", **flags, **more), inputs)
        for more in ({"target": "cuda"}, {"target": "cuda", "deny": "NonZero"})
    )
    assert efficient["waits"] <= plain["waits"] and efficient["downloaded bytes"] == 4


@pytest.mark.parametrize("seed", range(40))
def test_programs_with_effects_and_state_run(seed):
    """Without its Asserts, which see the numbers that the stand-ins do not compute."""
    result = acdc.rewrite(Program(seed).proto(), config=effect_ops.CONFIG, strip="Assert")
    session = acdc.Session(result, provider="cuda", custom_ops=[kit.EXTENSIONS])
    for _ in range(2):
        assert next(iter(session.run({"x": [2, 9]}).values())).shape == (2,)


def on_the_cpu(model):
    """The ops on floats that the provider leaves there."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = providers.start("cuda", model.SerializeToString(), options)
    values = walk.values((loaded := load.load(model)).graph)
    shapes = Shapes(loaded)
    makers = (v.producer() for v in values if (t := shapes[v].dtype) and t.is_floating_point())
    names = {node.name for node in makers if node and node.name}
    parts = session.get_provider_graph_assignment_info()
    left = (node for part in parts if "CPU" in part.ep_name for node in part.get_nodes())
    return session, [node.op_type for node in left if node.name in names]


@pytest.mark.parametrize(
    "node",
    [
        "GRU<hidden_size = 3>(x, w3, r3)",
        "LSTM<hidden_size = 3, clip = 0.5>(x, w4, r4)",
        'LSTM<hidden_size = 3>(x, w4, r4, "", "", "", "", p)',
        'LSTM<hidden_size = 3, activations = ["Sigmoid", "Relu", "Tanh"]>(x, w4, r4)',
        'RNN<hidden_size = 3, activations = ["Relu"]>(x, w1, r1)',
    ],
)
def test_a_recurrent_layer_that_cudnn_lacks_is_expanded(node):
    model = kit.parse(f"g (float[5, 1, 8] x) => (float[] y) {{ [layer] y = {node} }}")
    sizes = {f"{k}{n}": (1, 3 * n, 8 if k == "w" else 3) for k in "wr" for n in (1, 3, 4)}
    with_weights(model, p=(1, 9), **sizes)
    assert on_the_cpu(model)[1]
    assert not on_the_cpu(acdc.rewrite(model, target="cuda", verify=True).to_proto())[1]


def test_the_gradients_of_the_node_tests_run_on_the_device_or_are_refused():
    def check(case):
        targets, sources = node_cases.targets_of(case), node_cases.sources_of(case)
        flags = {"seed": "ones", "allow_unused": True, "target": "cuda"}
        try:
            model = acdc.rewrite(case.model, grad=targets, wrt=sources, **flags).to_proto()
        except acdc.PolicyError:
            refused.append(case.name)
            return
        session, left = on_the_cpu(model)
        assert not left, left
        session.run(None, case.feeds)

    cases = filter(node_cases.has_float_path, node_cases.runnable())
    cases = [case for case in cases if "_expanded" not in case.name]
    # A loop's count would be one of the numbers that are not computed.
    cases = [case for case in cases if not any(map(walk.bodies, load.load(case.model).graph))]
    if not os.environ.get("ACDC_ALL_CASES"):
        cases = list({case.op_type: case for case in reversed(cases)}.values())
    refused = []
    cases = [node_cases.with_constant_settings(one, node_cases.settings_of(one)) for one in cases]
    assert node_cases.failing(check, cases) == {}
    assert len(refused) < len(cases) / 10
