"""AdamW steps of real models at their real sizes, each with a small batch."""

import numpy as np
import torch
import transformers
import zoo
from torch import nn

import acdc


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()

        def block(before, after):
            first, second = (nn.Conv2d(n, after, 3, padding=1) for n in (before, after))
            return nn.Sequential(first, nn.GroupNorm(8, after), nn.ReLU(), second, nn.ReLU())

        narrower = widths[-2::-1]
        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in narrower)
        self.up = nn.ModuleList(block(2 * n, n) for n in narrower)
        self.head = nn.Conv2d(widths[0], 4, 1)

    def forward(self, x):
        skips = []
        for layer in self.down:
            skips.append(x := layer(torch.max_pool2d(x, 2) if skips else x))
        for widen, layer, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = layer(torch.cat([widen(x), skip], 1))
        return self.head(x)


def smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    inner = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    return zoo.OneOutput(inner, "logits", ["input_ids", "attention_mask"], use_cache=False)


def classes(count, *shape):
    return np.random.default_rng(0).integers(0, count, shape)


LORA = {"shift": True, "lora": [f"*.{name}_proj" for name in "qkvo"]}
STEPS = {
    "mlp": (zoo.mlp, zoo.features(8, 784), classes(10, 8), {}),
    "resnet18": (zoo.resnet18, zoo.features(2, 3, 64, 64), classes(1000, 2), {}),
    "unet": (UNet, zoo.features(2, 3, 32, 32), classes(4, 2, 32, 32), {}),
    "minilm": (zoo.minilm, zoo.tokens(2, 16, True), zoo.features(2, 16, 384)["x"], {"loss": "mse"}),
    "smollm2": (smollm2, zoo.tokens(2, 8), zoo.tokens(2, 8)["input_ids"], LORA),
}


def build(name, folder, target=None, **others):
    """The step, and its inputs."""
    make, inputs, wanted, flags = STEPS[name]
    if not (path := folder / f"{name}.onnx").exists():
        torch.manual_seed(0)
        zoo.export(make(), inputs, path, dynamo=name == "smollm2")
    flags = {"loss": "cross-entropy", "optimizer": "adamw", "lr": 1e-4} | flags | others
    return acdc.rewrite(path, grad="y", target=target, **flags), inputs | {"target": wanted}
