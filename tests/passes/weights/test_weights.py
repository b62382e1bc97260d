"""Weights are found wherever a file keeps them, under the names that their author knows."""

import json

import kit
import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from onnxruntime.quantization import quantize_dynamic

import acdc
from acdc.cli.main import main

HELD = """g (float[N, 2] x) => (float[N, 2] y) {
    w = Constant<value = float[2, 2] {1, 2, 3, 4}>()
    b = Constant<value = float[2] {0, 1}>()
    "gain.w_0" = Constant<value = float[1] {2}>()
    half = Constant<value = float[2] {0.5, 0.5}>()
    h = MatMul(x, w)  a = Add(h, b)  s = Mul(a, "gain.w_0")  y = Mul(s, half) }"""


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        first = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 6, bias=False))
        self.blocks = torch.nn.Sequential(first, torch.nn.Linear(6, 7))

    def forward(self, x):
        return self.blocks(x)


@pytest.fixture(scope="module", params=[False, True], ids=["traced", "dynamo"])
def net(request, tmp_path_factory):
    torch.manual_seed(0)
    path, names = tmp_path_factory.mktemp("net") / "net.onnx", {"output_names": ["y"]}
    torch.onnx.export(Net().eval(), (torch.ones(2, 3, 4),), path, dynamo=request.param, **names)
    return path


def sizes(result, names):
    return sorted(result.model.graph.initializers[name].const_value.size for name in names)


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [
        ("blocks.0.*", [5, 20, 30]),
        ("*.weight", [20, 30, 42]),
        ("blocks.0.1.weight", [30]),
        ("blocks.1", [7, 42]),
    ],
)
def test_every_flag_takes_pytorchs_names(net, pattern, wanted):
    result = acdc.rewrite(net, grad="y", wrt=pattern)
    assert sizes(result, result.report.gradients) == wanted
    assert acdc.load(net).weights(pattern).keys() == result.report.gradients.keys()
    command = ["show", str(net), "--weights", "--values", pattern, "--format", "json"]
    rows = json.loads(CliRunner().invoke(main, command).output)
    assert {row["name"] for row in rows} == result.report.gradients.keys()
    adapters = acdc.rewrite(net, grad="y", lora=pattern).report.adapters
    assert len(adapters) == 2 * sum(size > 7 for size in wanted)


def test_a_loaded_model_finds_a_weight_by_either_name(net):
    variables = acdc.load(net).variables
    weight = variables["blocks.1.weight"]
    assert weight.shape == (6, 7) and variables[weight.name] is weight
    with pytest.raises(KeyError, match=r"Did you mean 'blocks\.1\.weight'"):
        variables["blocks.1.wieght"]


@pytest.mark.parametrize("flag", ["wrt", "lora"])
def test_a_miss_lists_the_nearest_names(net, flag):
    with pytest.raises(acdc.Error, match=r"Did you mean 'blocks\.1\.weight'"):
        acdc.rewrite(net, grad="y", **{flag: "block.1.weigh*"})


def test_a_matrix_is_named_after_its_bias_where_nodes_have_no_names(net):
    model = onnx.load(net)
    for node in model.graph.node:
        node.ClearField("name")
        node.ClearField("metadata_props")
    result = acdc.rewrite(model, grad="y", wrt="blocks.1.*")
    assert sizes(result, result.report.gradients) == [7, 42]


def test_quantized_weights_are_said_to_be_frozen(net, tmp_path):
    model = onnx.load(net)
    del model.graph.value_info[:]
    quantize_dynamic(model, path := tmp_path / "quantized.onnx")
    report = acdc.rewrite(path, grad="y").report
    assert list(report.skipped_weights.values()).count("a quantized weight") == 3
    assert any("Left frozen" in line and "float model" in line for line in report.warnings)
    with pytest.raises(acdc.Error, match="Quantized weights cannot be trained"):
        acdc.rewrite(path, grad="y", wrt="*_quantized")


def test_weights_in_constant_nodes_get_gradients():
    result = acdc.rewrite(kit.parse(HELD), grad="y", seed="ones", verify=True)
    assert list(result.report.gradients) == ["w", "b", "gain.w_0"]
    assert result.report.skipped_weights == {"half": "a Constant node"}
    assert kit.run(result, x=np.float32([[1, 2]]))["w_grad"].tolist() == [[1, 1], [2, 2]]


def test_they_are_trained_where_they_are(tmp_path):
    data, path = {"x": np.eye(2), "target": np.zeros((2, 2))}, tmp_path / "tuned.onnx"
    flags = {"loss": "mse", "optimizer": "sgd", "lr": 1, "keep_last": True}
    acdc.train(kit.parse(HELD), data, path, wrt=["w", "half"], **flags)
    tuned = onnx.load(path)
    assert not tuned.graph.initializer
    w, b, _, half = (onnx.numpy_helper.to_array(n.attribute[0].t) for n in tuned.graph.node[:4])
    assert (w.tolist(), b.tolist()) == ([[0.5, 0.5], [1.5, 1.5]], [0, 1])
    assert half.tolist() == [-9.5, -33.5]


def test_pytorchs_constants_are_no_weights_and_the_summary_says_so():
    model = kit.parse(HELD)
    model.producer_name = "pytorch"
    with pytest.raises(acdc.Error, match=r"Left frozen: 'w'.*exact name"):
        acdc.rewrite(model, grad="y")


def test_a_loaded_model_keeps_its_node_names(net, tmp_path):
    loaded = acdc.load(net)
    signature = [acdc.Spec([2, 3, 4], np.float32)]
    acdc.function(lambda x: loaded(x) + 1, signature=signature).save(tmp_path / "again.onnx")
    before, after = (
        {n.name for n in onnx.load(p).graph.node} for p in (net, tmp_path / "again.onnx")
    )
    assert before <= after
