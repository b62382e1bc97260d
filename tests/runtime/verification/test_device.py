"""The run beside the CPU before a GPU is trusted. A second CPU provider stands in for the GPU."""

import kit
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from click.testing import CliRunner
from equivalence import with_weights

import acdc
from acdc.cli.main import main
from acdc.runtime import providers

RANDOM = np.random.default_rng(0)
DATA = {"x": RANDOM.normal(size=(8, 4)).astype(np.float32), "target": np.arange(8) % 3}
SETTINGS = {"loss": "cross-entropy", "optimizer": "adam", "provider": "webgpu", "keep_last": True}


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """From a part of a node's name to the op that the GPU computes in its place."""
    faults, start = {}, providers.start

    def faulty(provider, model, options, *others):
        if provider != "cpu":
            proto = (
                onnx.load(model) if not isinstance(model, bytes) else onnx.load_from_string(model)
            )
            for node in proto.graph.node:
                node.op_type = next((x for n, x in faults.items() if n == node.name), node.op_type)
            model = proto.SerializeToString()
        return start("cpu", model, options)

    hold = ort.OrtValue.ortvalue_from_numpy
    monkeypatch.setattr(ort.OrtValue, "ortvalue_from_numpy", lambda x, device: hold(x))
    monkeypatch.setattr(ort.IOBinding, "bind_output", _on_the_cpu(ort.IOBinding.bind_output))
    monkeypatch.setattr(providers, "require", lambda provider: None)
    monkeypatch.setattr(providers, "start", faulty)
    monkeypatch.chdir(tmp_path)
    return faults


def _on_the_cpu(bind):
    return lambda binding, name, device: bind(binding, name)


def model(middle="[bend] r = Tanh(h)"):
    text = f"""g (float[n, 4] x) => (float[n, 3] y) <float half = {{0.5}}, bool yes = {{1}}> {{
        h = MatMul(x, w) {middle} y = MatMul(r, v) }}"""
    return with_weights(kit.parse(text), w=(4, 5), v=(5, 3))


@pytest.mark.parametrize("middle", ["r = Tanh(h)", "r = Dropout(h, half, yes)"])
@pytest.mark.parametrize(
    "flags", [{}, {"precision": "float16"}, {"wrt": "v", "epochs": 2}], ids=str
)
def test_a_provider_that_is_right_passes(planted, middle, flags):
    history = acdc.train(model(middle), DATA, "out.onnx", **SETTINGS, **flags)
    outputs = 1 + len(history.trained)
    assert f"agrees with the CPU on all {outputs} outputs" in history.plan.lines()["Provider"]


@pytest.mark.parametrize(("node", "op"), [("bend", "Softsign"), ("bend/grad/Sub", "Add")])
def test_a_fault_in_either_pass_stops_the_run_and_is_named(planted, node, op, tmp_path):
    planted[node] = op
    with pytest.raises(acdc.VerificationError, match=f"part at .*'{node}'"):
        acdc.train(model(), DATA, "out.onnx", **SETTINGS)
    assert not list(tmp_path.iterdir())
    assert acdc.train(model(), DATA, "out.onnx", trust_provider=True, **SETTINGS).files


def test_run_checks_its_own_inputs(planted):
    onnx.save(model(), "m.onnx")
    np.save("x.npy", DATA["x"])

    def run(*more):
        words = ["run", "m.onnx", "--input", "x=x.npy", "--provider", "cuda", *more]
        return CliRunner().invoke(main, words)

    assert "cuda agrees with the CPU" in run().stderr
    planted["bend"] = "Softsign"
    assert (run().exit_code, run().stdout, run("--trust-provider").exit_code) == (1, "", 0)
    assert "'bend'" in run().stderr


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ("y = Conv(x, w)", True),
        ("c = Conv(x, w) y = MatMul(c, wide)", False),
        ("h = Cast<to = 10>(x) f = Cast<to = 10>(w) c = Conv(h, f) y = MatMul(x, tall)", True),
    ],
)
def test_tf32_is_for_convolutions(nodes, wanted):
    text = f"""g (float[1, 2, 8, 8] x, float[2, 2, 3, 3] w, float[6, 99] wide, float[8, 99] tall)
        => (y) {{ {nodes} }}"""
    assert providers.wants_tf32(kit.loaded(text)) == wanted
