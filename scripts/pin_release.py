"""Records the installed acdc's surface, and files that it writes, for tests/releases.

python scripts/pin_release.py tests/releases/COMMIT    # with that release installed
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
from click.testing import CliRunner

import acdc
from acdc.cli.main import main

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests" / "support"))

CLASSIFIER = """<ir_version: 10, opset_import: ["": 18]>
classifier (float[batch, 2] x) => (float[batch, 2] logits)
<float[2, 2] w = {{0, 0, 0, 0}}, float[2] b = {{0, 0}}> {{
    projection = Constant<value = float[2, 2] {{0.5, -0.6, 0.8, 0.3}}>()
    projected = MatMul(x, projection)
    bent = Tanh(projected)
    hidden = Cast<to = {}>(bent)
    scores = Gemm(hidden, w, b)
    logits = Cast<to = 1>(scores)
}}"""
CONFIG = """[policy]
deny = ["Tanh"]
allow = ["*"]
strip = ["Identity"]
unordered = ["acdc::Assert"]
max_opset = 17
require_declared_effects = true
static_shapes = false
max_rank = 4
types = ["float", "int64", "bool"]
target = "cpu"
approximate = true
break_qdq = true
attributes.Conv.group = { max = 1 }

[effects."my.domain::Log"]
writes = ["input:0"]

[[overrides]]
paths = ["float32.onnx"]
max_rank = 1

[[waivers]]
rule = "rank"
op = "Gemm"
reason = "It runs on the host."
"""
RUNS = {
    "float32": {"model": "float32.onnx"},
    "float16": {"model": "float16.onnx"},
    "glob": {"model": "float32.onnx", "wrt": "*"},
    "lora": {"model": "float32.onnx", "lora": "w", "rank": 1},
}
SETTINGS = {"loss": "cross-entropy", "optimizer": "adam", "lr": 0.05, "batch_size": 8}


def write_models(folder):
    for dtype, number in ((np.float32, 1), (np.float16, 10)):
        model = onnx.parser.parse_model(CLASSIFIER.format(number))
        for tensor in model.graph.initializer:
            array = np.random.default_rng(0).normal(size=tensor.dims).astype(dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
        onnx.save(model, folder / f"{dtype.__name__}.onnx")
    x = np.random.default_rng(0).normal(size=(16, 2)).astype(np.float32)
    np.savez(folder / "data.npz", x=x, target=(x[:, 0] > x[:, 1]).astype(np.int64))


def write_step(folder):
    """A step, its state after two runs, and the losses of the first four."""
    source = ROOT / "samples" / "regression.onnxtxt"
    acdc.rewrite(source, grad="loss", optimizer="adam", lr=0.1).save(folder / "step.onnx")
    session, losses = acdc.Session(folder / "step.onnx"), []
    for number in range(4):
        if number == 2:
            session.save_state(folder / "state.safetensors")
        losses.append(float(session.run({"x": [[1, 2, 3]], "target": [4]})["loss"]))
    return losses


def write_run(folder, name, model, **flags):
    """A checkpoint after two epochs, and what a run of four comes to."""
    files = folder / model, folder / "data.npz", folder / "scratch.onnx"
    flags |= SETTINGS
    acdc.train(*files, epochs=2, checkpoint=folder / f"{name}.checkpoint.safetensors", **flags)
    whole = acdc.train(*files, epochs=4, **flags)
    files[-1].unlink()
    return {"model": model, "flags": flags, "losses": whole.losses, "trained": whole.trained}


def write_config(folder):
    (folder / "acdc.toml").write_text(CONFIG, encoding="utf-8")
    command = ["check", str(folder / "float32.onnx"), "--config", str(folder / "acdc.toml")]
    (file,) = json.loads(CliRunner().invoke(main, [*command, "--format", "json"]).output)["files"]
    return [[found["rule"], found["node"], found["waived"]] for found in file["findings"]]


if __name__ == "__main__":
    from surface import surface

    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    write_models(folder)
    facts = surface() | {
        "step": write_step(folder),
        "runs": {name: write_run(folder, name, **run) for name, run in RUNS.items()},
        "findings": write_config(folder),
    }
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items())
    (folder / "facts.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
