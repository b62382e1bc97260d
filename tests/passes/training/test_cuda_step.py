"""A training step needs no float op that the CUDA provider lacks. No GPU is needed to see that."""

import onnx
import pytest
import torch
from architectures import ARCHITECTURES
from click.testing import CliRunner
from equivalence import inferred
from torch import nn

import acdc
from acdc.cli.main import main

IDS = torch.ones(2, 5, dtype=torch.int64)
NETWORKS = {
    "mlp": (
        lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3)),
        (torch.randn(2, 4),),
    ),
    "cnn": (ARCHITECTURES["resnet"].make, (torch.randn(2, 3, 16, 16),)),
    "transformer": (ARCHITECTURES["bert"].make, (IDS, IDS.clone())),
}


def doubles(result):
    return sum(value.elem_type == onnx.TensorProto.DOUBLE for value in inferred(result))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("network", "settings"),
    [
        ("mlp", {"loss": "cross-entropy", "optimizer": "adamax", "clip_norm": 1, "accumulate": 2}),
        ("mlp", {"loss": "bce", "optimizer": "adagrad"}),
        ("mlp", {"loss": "mse", "optimizer": "momentum"}),
        ("cnn", {"loss": "cross-entropy", "optimizer": "adam"}),
        ("transformer", {"loss": "cross-entropy", "optimizer": "adamw"}),
        ("transformer", {"loss": "cross-entropy", "optimizer": "adamw", "lora": "*.query"}),
    ],
)
def test_cuda_has_a_kernel_for_each_op_of_the_step(network, settings, tmp_path):
    torch.manual_seed(0)
    make, inputs = NETWORKS[network]
    names, source = [f"x{index}" for index in range(len(inputs))], tmp_path / "model.onnx"
    torch.onnx.export(
        *(make(), inputs, source),
        input_names=names,
        output_names=["y"],
        dynamic_axes={name: {0: "batch"} for name in names},
        training=torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
        dynamo=False,
    )
    step = acdc.rewrite(source, grad="y", lr="input", **settings)
    step.save(path := tmp_path / "step.onnx")
    checked = CliRunner().invoke(main, ["check", str(path), "--target", "cuda"])
    assert checked.exit_code == 0, checked.output
    assert doubles(step) <= doubles(acdc.rewrite(source))
