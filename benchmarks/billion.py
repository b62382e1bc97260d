"""A LoRA step of Llamas in 4 bits with random weights, in the form of onnxruntime-genai's exports.

python benchmarks/billion.py [LAYERS...]

With 22 layers it has TinyLlama's sizes. Start, step and peak should grow no faster than the model.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from language_model import TUNING, timed
from memory import THREADS, alone

WIDTH, HIDDEN, HEADS, GROUPS, WORDS, TOKENS, BLOCK = 2048, 5632, 32, 4, 32000, 256, 32
HEAD = WIDTH // HEADS
RANDOM = np.random.default_rng(0)


class Llama:
    def __init__(self, layers):
        self.lines, self.weights, self.parameters = [], {}, WORDS * WIDTH
        self.weights["words"] = RANDOM.standard_normal((WORDS, WIDTH), np.float32)
        angles = np.outer(np.arange(TOKENS), 1e4 ** -np.linspace(0, 1, HEAD // 2))
        self.weights |= {"cos": np.float32(np.cos(angles)), "sin": np.float32(np.sin(angles))}
        x = self.node("Gather", "words", "input_ids")
        for number in range(layers):
            x = self.node("Add", x, self.attention(self.norm(x), number))
            x = self.node("Add", x, self.feed_forward(self.norm(x), number))
        scores = self.product(self.norm(x), "lm_head", WIDTH, WORDS)
        self.lines.append(f"logits = Identity({scores})")

    def node(self, op, *inputs, outputs=1):
        names = [f"v{len(self.lines)}_{number}" for number in range(outputs)]
        self.lines.append(f"{', '.join(names)} = {op}({', '.join(inputs)})")
        return names[0]

    def norm(self, x):
        self.weights[scale := f"norm{len(self.lines)}"] = np.ones(WIDTH, np.float32)
        return self.node("SimplifiedLayerNormalization<axis = -1, epsilon = 1e-5>", x, scale)

    def product(self, x, name, k, n):
        self.parameters += k * n
        self.weights[name] = RANDOM.integers(0, 256, (n, k // BLOCK, BLOCK // 2), np.uint8)
        self.weights[f"{name}_scales"] = np.full((n, k // BLOCK), k**-0.5 / 20, np.float32)
        settings = f"K = {k}, N = {n}, bits = 4, block_size = {BLOCK}, accuracy_level = 4"
        return self.node(f"com.microsoft.MatMulNBits<{settings}>", x, name, f"{name}_scales")

    def attention(self, x, number):
        sizes = {"q": WIDTH, "k": GROUPS * HEAD, "v": GROUPS * HEAD}
        parts = [self.product(x, f"attn{number}_{part}", WIDTH, n) for part, n in sizes.items()]
        op = f"GroupQueryAttention<num_heads = {HEADS}, kv_num_heads = {GROUPS}, do_rotary = 1>"
        others = ["past", "past", "last", "longest", "cos", "sin"]
        mixed = self.node(f"com.microsoft.{op}", *parts, *others, outputs=3)
        return self.product(mixed, f"attn{number}_o", WIDTH, WIDTH)

    def feed_forward(self, x, number):
        gate, up = (self.product(x, f"{name}{number}", WIDTH, HIDDEN) for name in ("gate", "up"))
        gated = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.product(gated, f"down{number}", HIDDEN, WIDTH)

    def save(self, path):
        model = onnx.parser.parse_model(
            f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
            llama (int64[B, T] input_ids, float[B, {GROUPS}, P, {HEAD}] past, int32[B] last,
                int32 longest) => (float[B, T, {WORDS}] logits) {{ {" ".join(self.lines)} }}"""
        )
        tensors = (onnx.numpy_helper.from_array(x, name) for name, x in self.weights.items())
        model.graph.initializer.extend(tensors)
        onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")


def written(layers, path):
    (model := Llama(layers)).save(path)
    return model.parameters


def trained(path):
    start = time.perf_counter()
    import acdc

    step = acdc.rewrite(path, grad="logits", lora="attn*", outputs="loss", **TUNING)
    session, ids = acdc.Session(step, threads=THREADS), RANDOM.integers(0, WORDS, (1, TOKENS))
    feeds = {"input_ids": ids, "target": ids, "last": [TOKENS - 1], "longest": TOKENS}
    feeds["past"] = np.zeros((1, GROUPS, 0, HEAD), np.float32)
    return timed(start, lambda: session.run(feeds, ["loss"]), 2)


if __name__ == "__main__":
    print("| layers | parameters | files, MB | start, s | step, s | peak, MB |")
    print("| --- " * 6 + "|")
    for layers in map(int, sys.argv[1:] or (11, 22, 44)):
        with tempfile.TemporaryDirectory() as folder:
            parameters = alone(written, layers, path := Path(folder, "model.onnx"))
            size = sum(file.stat().st_size for file in path.parent.iterdir()) / 2**20
            start, step, peak = alone(trained, path)
        cells = f"{parameters / 1e9:.2f} billion | {size:.0f} | {start:.1f} | {step:.1f}"
        print(f"| {layers} | {cells} | {peak:.0f} |", flush=True)
