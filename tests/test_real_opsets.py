"""Transformers exported at opset 23, lowered to 13 without LayerNormalization and Einsum."""

import json

import kit
import numpy as np
import onnx
import pytest
import torch
import transformers
import zoo
from click.testing import CliRunner

from acdc.cli.main import main


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=20000,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    inner = transformers.LlamaForCausalLM(config)
    return zoo.OneOutput(inner, "logits", ["input_ids", "attention_mask"], use_cache=False)


@pytest.mark.parametrize(("make", "types"), [kit.thorough(zoo.minilm, True), (llama, False)])
@pytest.mark.slow
def test_an_export_at_opset_23_verifies_at_13(make, types, tmp_path):
    module, source, target = make(), tmp_path / "new.onnx", tmp_path / "old.onnx"
    zoo.export(
        module, zoo.tokens(2, 9, types), source, dynamo=True, opset_version=23, external_data=False
    )
    assert "Attention" in {node.op_type for node in onnx.load(source).graph.node}
    flags = [
        "--opset=13",
        "--deny=LayerNormalization",
        "--deny=Einsum",
        "--verify",
        "--format=json",
    ]
    run = CliRunner().invoke(main, ["rewrite", str(source), "-o", str(target), *flags])
    assert run.exit_code == 0, run.output
    assert [check["status"] for check in json.loads(run.stdout)["checks"]] == ["passed"]
    onnx.checker.check_model(target, full_check=True)
    model = onnx.load(target)
    assert ([entry.version for entry in model.opset_import], model.ir_version) == ([13], 7)
    assert not {"LayerNormalization", "Einsum"} & {node.op_type for node in model.graph.node}
    inputs = zoo.tokens(3, 16, types)
    with torch.no_grad():
        expected = module(*map(torch.from_numpy, inputs.values())).numpy()
    np.testing.assert_allclose(kit.run(model, **inputs)["y"], expected, rtol=1e-3, atol=1e-4)
