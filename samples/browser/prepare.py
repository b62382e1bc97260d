"""Writes what index.html fine-tunes: a CNN that knows upright digits, and mirrored ones to learn.

python samples/browser/prepare.py
npm install --prefix samples/browser
python -m http.server --bind 127.0.0.1 --directory samples/browser
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
from sklearn.datasets import load_digits

import acdc

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "model"
folder.mkdir(exist_ok=True)
random = np.random.default_rng(0)
digits = load_digits()
images, labels = digits.images[:, None] / 16, digits.target

network = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["": 18]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] logits) {
    edges = Conv<pads = [1, 1, 1, 1]>(image, filters)
    active = Relu(edges)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
    features = Flatten(pooled)
    logits = Gemm(features, weight, bias)
}""")
for name, shape in {"filters": (16, 1, 3, 3), "weight": (256, 10), "bias": (10,)}.items():
    initial = np.float32(random.normal(0, 0.1, shape))
    network.graph.initializer.append(onnx.numpy_helper.from_array(initial, name))

recipe = {"loss": "cross-entropy", "optimizer": "adamw", "lr": 0.01}
upright = folder / "upright.onnx"
acdc.train(network, {"image": images, "target": labels}, upright, epochs=3, threads=1, **recipe)
acdc.rewrite(upright, grad="logits", target="webgpu", **recipe).save(folder / "step.onnx")

batches = [
    {
        "image": {"type": "float32", "dims": x.shape, "data": x.ravel().tolist()},
        "target": {"type": "int64", "dims": y.shape, "data": y.tolist()},
    }
    for rows in random.permutation(len(labels))[: 56 * 32].reshape(56, 32)
    for x, y in [(images[rows, ..., ::-1], labels[rows])]
]
(folder / "batches.json").write_text(json.dumps(batches))
