"""A tied embedding that the export stores twice, beside transformers."""

import copy
import json
import shutil
from pathlib import Path

import language
import numpy as np
import onnx
import pytest
import torch

import acdc

IDS = np.random.default_rng(0).integers(3, 259, (2, 7))
DATA = {"input_ids": IDS, "attention_mask": 0 * IDS + 1, "labels": IDS}
SGD = {"loss": "cross-entropy", "shift": True, "optimizer": "sgd", "lr": 0.5}
TABLE, KEY = "transformer.wte.weight", "tie_word_embeddings"


@pytest.fixture
def model(gpt2):
    shutil.copytree(gpt2[0], "gpt2")
    assert len(embeddings("gpt2/model.onnx")) == 2
    return copy.deepcopy(gpt2[1])


def embeddings(path):
    return {t.name: t for t in onnx.load(path).graph.initializer if sorted(t.dims) == [16, 259]}


def declare(is_tied):
    config = json.loads((path := Path("gpt2/config.json")).read_text())
    config.pop(KEY, None)
    path.write_text(json.dumps(config | ({} if is_tied is None else {KEY: is_tied})))


def train(**flags):
    acdc.train("gpt2", DATA, "out/", epochs=3, threads=1, **SGD, **flags)
    return json.loads(Path("out/config.json").read_text()).get(KEY, True)


def assert_follows(model, weights, *paths):
    optimizer, ids = torch.optim.SGD(weights, SGD["lr"]), torch.tensor(IDS)
    for _ in range(3):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for path in paths:
        np.testing.assert_allclose(language.run(path, IDS), model(ids).logits.detach(), atol=1e-4)


@pytest.mark.parametrize("is_tied", [True, None, False])
def test_it_trains_as_its_config_declares(model, is_tied):
    declare(is_tied)
    if is_tied is False:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    assert train(checkpoint="run.npz") == (is_tied is not False)
    assert len(embeddings("out/model.onnx")) == 1 + (is_tied is False)
    declare(True)  # a state with both tensors keeps them apart all the same
    acdc.rewrite("gpt2/model.onnx", load="run.npz", verify=True).save("loaded.onnx")
    assert_follows(model, model.parameters(), "out/model.onnx", "loaded.onnx")


@pytest.mark.parametrize("name", [TABLE, "lm_head.weight", "*lm_head*", None])
def test_each_name_of_it_chooses_the_one_weight(model, name):
    assert train(wrt=name or [*embeddings("gpt2/model.onnx").keys() - {TABLE}])
    assert_follows(model, [model.lm_head.weight], "out/model.onnx")


def test_every_file_of_the_decoder_follows(model):
    paths = ["decoder_model.onnx", "decoder_with_past_model.onnx"]
    Path("gpt2/model.onnx").rename(f"gpt2/{paths[0]}")
    shutil.copy(f"gpt2/{paths[0]}", f"gpt2/{paths[1]}")
    assert train()
    assert_follows(model, model.parameters(), *(f"out/{path}" for path in paths))


def test_adapters_leave_it_alone(model):
    assert train(lora="*c_attn*")
    assert embeddings("out/model.onnx") == embeddings("gpt2/model.onnx")


def test_an_adapter_that_is_merged_into_the_output_layer_ends_the_tie(model):
    assert not train(lora="*lm_head*")
    assert embeddings("out/model.onnx")[TABLE] == embeddings("gpt2/model.onnx")[TABLE]


def test_beside_a_trained_table_that_adapter_is_a_branch_and_loads_again(model):
    assert train(lora="*lm_head*", wrt=TABLE, checkpoint="run.npz")
    assert list(embeddings("out/model.onnx")) == [TABLE]
    acdc.rewrite("gpt2/model.onnx", load="run.npz").save("loaded.onnx")
    np.testing.assert_allclose(*(language.run(p, IDS) for p in ("loaded.onnx", "out/model.onnx")))


def test_a_step_ties_only_equal_tensors_and_only_beside_the_config(model):
    def trained(source):
        report = acdc.rewrite(source, grad="logits", **SGD).report
        return embeddings("gpt2/model.onnx").keys() & report.trained

    assert trained("gpt2/model.onnx") == {TABLE}
    proto = onnx.load("gpt2/model.onnx")
    assert len(trained(proto)) == 2
    table = next(tensor for tensor in proto.graph.initializer if tensor.name == TABLE)
    table.raw_data = table.raw_data[:-4] + bytes(4)
    onnx.save(proto, "gpt2/model.onnx")
    assert len(trained("gpt2/model.onnx")) == 2
