"""Networks of many families, as both of PyTorch's exporters write them, against its autograd."""

import warnings

import kit
import numpy as np
import onnx
import pytest
import torch
from architectures import ARCHITECTURES
from torch_weights import Weights
from zoo import OneOutput

import acdc

EXPORTED = {"batch": 2, "length": 7, "other": 5, "height": 16, "width": 20, "samples": 90}
RUN = [
    {"batch": 3, "length": 10, "other": 4, "height": 21, "width": 14, "samples": 133},
    {"batch": 1, "length": 5, "other": 1, "height": 12, "width": 12, "samples": 64},
]
QUICK_IN_DYNAMO = {"fourieroperator", "gpt2", "resnet"}
CASES = [
    pytest.param(
        name,
        dynamo,
        id=f"{name}-{'dynamo' if dynamo else 'torchscript'}",
        marks=[pytest.mark.thorough] if dynamo and name not in QUICK_IN_DYNAMO else [],
    )
    for name in ARCHITECTURES
    for dynamo in (False, True)
    if dynamo or name != "fourieroperator"
]


def draw(inputs, sizes):
    return {name: x.draw([sizes.get(n, n) for n in x.shape]) for name, x in inputs.items()}


def export(module, inputs, dynamo, path):
    axes = {
        name: {axis: n for axis, n in enumerate(x.shape) if isinstance(n, str)}
        for name, x in inputs.items()
    }
    shapes = tuple(axes.values())
    shapes = (shapes,) if isinstance(module, OneOutput) else shapes
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            tuple(draw(inputs, EXPORTED).values()),
            path,
            input_names=list(inputs),
            output_names=["y"],
            dynamo=dynamo,
            verbose=False,
            **({"dynamic_shapes": shapes} if dynamo else {"dynamic_axes": axes}),
        )
    return onnx.load(path)


@pytest.mark.parametrize(("name", "dynamo"), CASES)
def test_gradients_match_pytorch(name, dynamo, tmp_path):
    torch.manual_seed(0)
    make, inputs = ARCHITECTURES[name]
    module = make().eval()
    weights = Weights(module)
    model = export(module, inputs, dynamo, tmp_path / "model.onnx")
    floats = [name for name, x in inputs.items() if x.draw is torch.randn]
    result = acdc.rewrite(model, grad="y", wrt=["*", *floats])
    onnx.checker.check_model(result.to_proto())
    session = kit.session(result, threads=2)
    for sizes in RUN:
        tensors = draw(inputs, sizes)
        feeds = {name: x.numpy() for name, x in tensors.items()}
        sources = dict(module.named_parameters()) | {n: tensors[n].requires_grad_() for n in floats}
        y = module(*tensors.values())
        seed = torch.randn_like(y) if y.ndim else torch.ones(())
        expected = torch.autograd.grad(y, sources, seed, materialize_grads=True)

        outputs = kit.outputs(session, feeds | ({"y_grad": seed.numpy()} if y.ndim else {}))
        np.testing.assert_allclose(outputs["y"], y.detach(), rtol=1e-3, atol=1e-4, strict=True)
        found = weights.gradients(model, outputs) | {n: outputs[f"{n}_grad"] for n in floats}
        # A bias before a norm or a softmax has only rounding errors for a gradient.
        rounding = 1e-6 * max(float(gradient.norm()) for gradient in expected.values())
        for source, gradient in expected.items():
            assert found[source].shape == gradient.shape, source
            error = np.linalg.norm(found[source] - gradient.numpy())
            assert error <= 1e-3 * float(gradient.norm()) + rounding, source
