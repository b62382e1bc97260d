"""`train` builds its step and its validation with the pipeline that a plugin extends."""

import json

import kit
import numpy as np
import onnx
from click.testing import CliRunner

from acdc.cli.main import main

PLUGIN = """
import acdc

def doubled(model, context):
    op = acdc.Builder(model)
    for node in list(model.graph):
        if node.op_type == "Neg":
            op.replace(node, op(node.inputs[0]) * 2.0)

def extend_pipeline(pipeline):
    return pipeline.insert_before("gradients", doubled)
"""


def test_a_plugins_pass_shapes_the_step_and_the_validation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "g (float[n, 1] x) => (float[n, 1] y) <float[1] w = {3}> { h = Mul(x, w)  y = Neg(h) }"
    onnx.save(kit.parse(text), "model.onnx")
    np.savez("data.npz", x=np.ones((4, 1)), target=np.ones((4, 1)))
    (tmp_path / "plugin.py").write_text(PLUGIN)
    command = "train model.onnx --data data.npz --validation data.npz -o tuned.onnx --loss mse"
    flags = "--optimizer sgd --plugin plugin.py --format json"
    history = json.loads(CliRunner().invoke(main, f"{command} {flags}").output)
    assert history["losses"][0] == history["epochs"][0]["validation_loss"] == (2 * 3 - 1) ** 2
