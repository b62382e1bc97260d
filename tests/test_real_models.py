"""Weight gradients of real models against PyTorch's, each at two sizes."""

import subprocess
import sys

import kit
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import zoo
from autograd import normal
from huggingface_hub import hf_hub_download
from onnxruntime.transformers import fusion_options, optimizer
from transformers import AutoTokenizer

import acdc

EMBEDDED = "/embeddings/LayerNorm/Add_1_output_0"

HOST = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
results = session.run(None, dict(numpy.load(sys.argv[2])))
numpy.savez(sys.argv[3], **{o.name: r for o, r in zip(session.get_outputs(), results)})
assert "acdc" not in sys.modules
"""

MODELS = {
    "mlp": (zoo.mlp, [zoo.features(3, 784), zoo.features(1, 784)]),
    "minilm": (zoo.minilm, [zoo.tokens(2, 9, True), zoo.tokens(3, 16, True)]),
    "distilgpt2": (zoo.distilgpt2, [zoo.tokens(2, 9), zoo.tokens(1, 16)]),
    "resnet18": (zoo.resnet18, [zoo.features(2, 3, 64, 64), zoo.features(3, 3, 64, 64)]),
}


def assert_matches(module, source, target, run, batches):
    pairs = zoo.pair_weights(module, source)
    for inputs in batches:
        with torch.no_grad():
            shape = module(*map(torch.from_numpy, inputs.values())).shape
        seed = np.random.default_rng(1).standard_normal(shape, np.float32)
        expected = zoo.backward(module, inputs, seed)
        outputs = run(inputs | {f"{target}_grad": seed})
        np.testing.assert_allclose(outputs[target], expected, rtol=1e-3, atol=1e-3)
        errors = zoo.gradient_errors(pairs, outputs)
        assert len(outputs) == 1 + sum(map(len, pairs.values()))
        assert {name: error for name, error in errors.items() if not error < 2e-3} == {}


def test_published_minilm_runs_in_a_process_without_acdc(tmp_path):
    source, step = zoo.published_minilm(), tmp_path / "step.onnx"
    command = ["-m", "acdc.cli", "rewrite", source, "--grad", "last_hidden_state", "-o", step]
    subprocess.run([sys.executable, *command], check=True, cwd=tmp_path)
    onnx.checker.check_model(step, full_check=True)

    def run(feeds):
        np.savez(tmp_path / "in.npz", **feeds)
        subprocess.run(
            [sys.executable, "-c", HOST, step, "in.npz", "out.npz"], check=True, cwd=tmp_path
        )
        return dict(np.load(tmp_path / "out.npz"))

    batches = [zoo.tokens(2, 9, True), zoo.tokens(8, 128, True)]
    assert_matches(zoo.minilm(), source, "last_hidden_state", run, batches)


def test_published_minilm_needs_no_change():
    source, inputs = zoo.published_minilm(), zoo.tokens(2, 9, True)
    original, result = onnx.load(source), acdc.rewrite(source).to_proto()
    assert result.graph.node == original.graph.node
    assert [(opset.domain, opset.version) for opset in result.opset_import] == [("", 11)]
    assert result.ir_version == original.ir_version
    before, after = (
        ort.InferenceSession(m.SerializeToString()).run(None, inputs) for m in (original, result)
    )
    assert before[0].tobytes() == after[0].tobytes()


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        ("mlp", False),
        ("mlp", True),
        ("resnet18", False),
        kit.thorough("resnet18", True),
        kit.thorough("minilm", False),
        kit.thorough("minilm", True),
        kit.thorough("distilgpt2", False),
        kit.thorough("distilgpt2", True),
    ],
)
@pytest.mark.slow
def test_exports_match_pytorch(name, dynamo, tmp_path):
    make, batches = MODELS[name]
    module = make()
    source = zoo.export(module, batches[0], tmp_path / "model.onnx", dynamo)
    assert_matches(module, source, "y", acdc.Session(acdc.rewrite(source, grad="y")).run, batches)


def test_resnet_with_its_batch_norms_unfolded_matches_pytorch(tmp_path):
    module, batches = zoo.resnet18(fold_batch_norm=False), MODELS["resnet18"][1]
    source = zoo.export(module, batches[0], tmp_path / "model.onnx", do_constant_folding=False)
    result = acdc.rewrite(source, grad="y")
    assert len(result.report.skipped_weights) == 40
    assert_matches(module, source, "y", acdc.Session(result).run, batches)


def sentences():
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["The cat sat on the mat.", "Gradients pass straight through the rounding of a layer."]
    feeds = dict(tokenizer(texts, padding=True, return_tensors="np"))
    # Nobody reads the padding's outputs, and quantization changes them beyond recognition.
    seed = normal(*feeds["input_ids"].shape, 384) * np.float32(feeds["attention_mask"][..., None])
    return feeds | {"last_hidden_state_grad": seed}


def embedding_gradient(source, embedded=EMBEDDED, **options):
    result = acdc.rewrite(source, grad="last_hidden_state", wrt=embedded, **options)
    return result, kit.run(result, **sentences())[f"{embedded}_grad"].ravel()


@pytest.fixture(scope="module")
def exact():
    return embedding_gradient(zoo.published_minilm())[1]


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_published_quantized_minilm_verifies_and_is_close_to_the_float_model(exact):
    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    result, gradient = embedding_gradient(source, verify=True, inputs=sentences())
    assert kit.op_types(result).count("MatMulInteger") == 36
    assert [check.status for check in result.report.checks] == ["passed"] * 3
    # The gradient is about as close as the quantized forward pass is.
    assert gradient @ exact / (np.linalg.norm(gradient) * np.linalg.norm(exact)) > 0.96
    assert relative_error(gradient, exact) < 0.3
    result = acdc.rewrite(source, grad="last_hidden_state")
    assert len(result.report.gradients) == 62  # the biases and the norms
    assert all(np.isfinite(x).all() for x in kit.run(result, **sentences()).values())


@pytest.mark.parametrize("attention", ["Attention", "MultiHeadAttention"])
def test_minilm_keeps_its_gradient_after_the_transformer_optimizer(attention, exact):
    options = fusion_options.FusionOptions("bert")
    options.use_multi_head_attention = attention == "MultiHeadAttention"
    fused = optimizer.optimize_model(zoo.published_minilm(), "bert", 12, 384, options, opt_level=0)
    assert len(fused.get_nodes_by_op_type(attention)) == 6
    (embedding,) = fused.get_nodes_by_op_type("EmbedLayerNormalization")
    assert relative_error(embedding_gradient(fused.model, embedding.output[0])[1], exact) < 1e-4


def test_minilm_keeps_its_gradient_as_a_session_saves_it(exact, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = saved = str(tmp_path / "optimized.onnx")
    ort.InferenceSession(zoo.published_minilm(), options)
    assert {"FusedMatMul", "LayerNormalization"} <= {n.op_type for n in onnx.load(saved).graph.node}
    assert relative_error(embedding_gradient(saved)[1], exact) < 1e-4
