"""Real models in PyTorch and in ONNX, with their weights paired. The tests use them too."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class OneOutput(torch.nn.Module):
    """A transformers model as a function from positional inputs to one tensor."""

    def __init__(self, inner, output, names, **fixed):
        super().__init__()
        self.inner, self.output, self.names, self.fixed = inner, output, names, fixed

    def forward(self, *inputs):
        results = self.inner(**dict(zip(self.names, inputs, strict=True)), **self.fixed)
        return getattr(results, self.output)


def mlp():
    torch.manual_seed(0)
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    return torch.nn.Sequential(linear(784, 512), relu(), linear(512, 512), relu(), linear(512, 10))


def minilm():
    inner = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    inner.pooler = None
    names = ["input_ids", "attention_mask", "token_type_ids"]
    return OneOutput(inner, "last_hidden_state", names).eval()


def twelve_layers():
    torch.manual_seed(0)
    config = transformers.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=12)
    inner = transformers.BertModel(config, add_pooling_layer=False)
    for parameter in inner.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    return OneOutput(inner, "last_hidden_state", ["input_ids", "attention_mask", "token_type_ids"])


def published_minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def distilgpt2():
    inner = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return OneOutput(inner, "logits", ["input_ids", "attention_mask"], use_cache=False).eval()


def resnet18(fold_batch_norm=True):
    """With random weights and statistics, since the exporters merge equal initializers."""
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    inner = transformers.ResNetForImageClassification(config).eval()
    for layer in [module for module in inner.modules() if hasattr(module, "normalization")]:
        norm = layer.normalization
        for tensor, centre in [
            (norm.weight, 1),
            (norm.bias, 0),
            (norm.running_mean, 0),
            (norm.running_var, 1),
        ]:
            torch.nn.init.uniform_(tensor, centre - 0.2, centre + 0.2)
        if fold_batch_norm:  # as the exporters do, so that both sides have the same parameters
            layer.convolution = torch.nn.utils.fuse_conv_bn_eval(layer.convolution, norm)
            layer.normalization = torch.nn.Identity()
    return OneOutput(inner, "logits", ["pixel_values"]).eval().requires_grad_()


def features(*shape):
    return {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


def tokens(batch, length, types=False):
    """Random ids, some repeated, with the last row padded."""
    random = np.random.default_rng(0)
    ids = random.integers(1000, 20000, (batch, length))
    ids[:, ::4] = 1012
    mask = np.ones_like(ids)
    mask[-1, -(length // 4) :] = 0
    inputs = {"input_ids": ids, "attention_mask": mask}
    return inputs | {"token_type_ids": random.integers(0, 2, ids.shape)} if types else inputs


def export(module, inputs, path, dynamo=False, **settings):
    """With a dynamic batch size, and for tokens a dynamic length. The output is `y`."""
    axes = {
        name: {0: "batch", 1: "length"} if array.dtype == np.int64 else {0: "batch"}
        for name, array in inputs.items()
    }
    shapes = tuple(axes.values())
    if dynamo:
        settings["dynamic_shapes"] = (shapes,) if isinstance(module, OneOutput) else shapes
    else:
        settings["dynamic_axes"] = axes | {"y": shapes[0]}
    arguments = tuple(map(torch.from_numpy, inputs.values()))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            arguments,
            path,
            input_names=list(inputs),
            output_names=["y"],
            dynamo=dynamo,
            verbose=False,
            **settings,
        )
    return path


class Case(NamedTuple):
    title: str
    module: Callable
    inputs: dict


CASES = {
    "mlp": Case("MLP 784-512-512-10", mlp, features(128, 784)),
    "minilm": Case("MiniLM-L6 as published", minilm, tokens(8, 128, True)),
    "minilm-export": Case("MiniLM-L6 exported", minilm, tokens(8, 128, True)),
    "distilgpt2": Case("distilgpt2", distilgpt2, tokens(2, 128)),
    "resnet18": Case("ResNet-18", resnet18, features(8, 3, 224, 224)),
}


def prepare(name, folder, batch=None):
    """A case's module, its inputs, and its ONNX file."""
    module, inputs = CASES[name].module(), CASES[name].inputs
    is_published, path = name == "minilm", folder / f"{name}.onnx"
    source = Path(published_minilm()) if is_published else export(module, inputs, path, dynamo=True)
    return module, {n: x[np.arange(batch or len(x)) % len(x)] for n, x in inputs.items()}, source


def title(name, inputs):
    return f"{CASES[name].title}, {' x '.join(map(str, next(iter(inputs.values())).shape))}"


def pair_weights(module, path):
    """Each parameter's initializers, and whether it is transposed there.

    The exporters rename weights, and the older one stores a tied weight twice.
    """
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    pairs = {}
    for parameter in module.parameters():
        value = parameter.detach().numpy()
        pairs[parameter] = [
            (name, flipped)
            for name, array in stored.items()
            for flipped in {False, value.ndim == 2}
            if np.array_equal(array, value.T if flipped else value)
        ]
    return pairs


def backward(module, inputs, seed):
    """PyTorch's step: forward, and the gradient of every parameter."""
    module.zero_grad()
    output = module(*map(torch.from_numpy, inputs.values()))
    output.backward(torch.from_numpy(seed))
    return output.detach().numpy()


def gradient_errors(pairs, gradients):
    """For each weight, the distance of our gradient from PyTorch's, relative to its norm."""
    norms = {parameter: float(parameter.grad.norm()) for parameter in pairs}
    floor = 1e-2 * np.median(list(norms.values()))  # an attention key's bias gets only rounding
    errors = {}
    for parameter, copies in pairs.items():
        name, theirs = copies[0][0], parameter.grad.numpy()
        ours = sum(
            np.transpose(gradients[f"{n}_grad"], None if t else range(theirs.ndim))
            for n, t in copies
        )
        assert ours.shape == theirs.shape, name
        errors[name] = float(np.linalg.norm(ours - theirs)) / max(norms[parameter], floor)
    return errors
