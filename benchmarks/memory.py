"""Peak memory of a training step beside PyTorch's, and what --recompute trades for what.

python benchmarks/memory.py [MODEL...]

Each figure comes from a process of its own, and counts from just before the model is loaded.
onnxruntime's memory patterns and its reuse of buffers are off, as they are in acdc.Session, except
in the last column.
"""

import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from timing import median_seconds, open_session

THREADS, STEPS = 2, 2


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def onnxruntime_peak(path, feeds, memory_pattern=False):
    start, session = megabytes("VmRSS"), open_session(path, THREADS, memory_pattern)
    for _ in range(STEPS):
        session.run(None, feeds)
    return megabytes("VmHWM") - start


def pytorch_peak(name, inputs, seed):
    import torch
    import zoo

    torch.set_num_threads(THREADS)
    module = zoo.CASES[name].module()
    # Building the module imports much code, which is not counted. Its weights are.
    weights = sum(p.detach().clone().nbytes for p in module.parameters()) / 2**20
    start = megabytes("VmRSS") - weights
    for _ in range(STEPS):
        zoo.backward(module, inputs, seed)
    return megabytes("VmHWM") - start


def step_of(source, inputs, path, **flags):
    """Returns what to feed it, and the megabytes of its weights and their gradients."""
    import acdc

    ((target, y), *_) = acdc.Session(source).run(inputs).items()
    (result := acdc.rewrite(source, grad=target, **flags)).save(path)
    stored = result.model.graph.initializers
    fixed = 2 * sum(stored[name].const_value.nbytes for name in result.report.gradients) / 2**20
    return inputs | {f"{target}_grad": np.ones_like(y)}, fixed


def main(names=()):
    import zoo

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        print("| model | acdc, MB | PyTorch, MB | ratio | acdc with memory patterns, MB |")
        print("| --- " * 5 + "|")
        for name in names or zoo.CASES:
            _, inputs, source = zoo.prepare(name, folder)
            feeds, _ = step_of(source, inputs, folder / "step.onnx")
            ours = alone(onnxruntime_peak, folder / "step.onnx", feeds)
            theirs = alone(pytorch_peak, name, inputs, list(feeds.values())[-1])
            patterned = alone(onnxruntime_peak, folder / "step.onnx", feeds, True)
            cells = f"{ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} | {patterned:.0f}"
            print(f"| {zoo.title(name, inputs)} | {cells} |", flush=True)

        inputs = zoo.tokens(8, 128, True)
        source = zoo.export(zoo.twelve_layers(), inputs, folder / "deep.onnx", dynamo=True)
        paths, activations = [folder / "plain.onnx", folder / "recomputing.onnx"], []
        for recompute, path in enumerate(paths):
            feeds, fixed = step_of(source, inputs, path, recompute=bool(recompute))
            activations.append(alone(onnxruntime_peak, path, feeds) - fixed)
        sessions = [open_session(path, THREADS) for path in paths]
        seconds = median_seconds([lambda s=s: s.run(None, feeds) for s in sessions], rounds=5)
        print("\n| 12 layers of width 384, 8 x 128 | plain | --recompute | ratio |")
        print("| --- | --- | --- | --- |")
        for what, (a, b) in [("activations, MB", activations), ("ms", np.multiply(seconds, 1e3))]:
            print(f"| {what} | {a:.0f} | {b:.0f} | {b / a:.2f} |")


if __name__ == "__main__":
    main(sys.argv[1:])
