"""Forward plus backward over all weights, in multiples of onnxruntime's forward pass.

python benchmarks/training_step.py [MODEL...] [--batch N] [--peers NAME...] [--plot FILE]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import matplotlib.figure
import numpy as np
import onnx
import onnxruntime as ort
import peers
import torch
import zoo
from timing import median_seconds, open_session, share_of_products

import acdc

CONTENDERS = ["acdc", "PyTorch", "torch.compile", "onnx-ad"]


def first_float_value(source):
    """The model's input, or for token ids the embedding of the words."""
    graph = onnx.load(source, load_external_data=False).graph
    if graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
        return graph.input[0].name
    tables = {t.name: t.dims[0] for t in graph.initializer if len(t.dims) == 2}
    lookups = [n for n in graph.node if n.op_type == "Gather" and n.input[0] in tables]
    return max(lookups, key=lambda node: tables[node.input[0]]).output[0]


def attempted(name, make):
    """A peer that cannot take a model gets no figure."""
    try:
        (run := make())()
    except Exception as error:
        print(f"{name} fails: {' '.join(repr(error).split())[:160]}", file=sys.stderr)
        return None
    return run


def measure(name, folder, threads, rounds, batch, chosen):
    module, inputs, source = zoo.prepare(name, folder, batch)
    forward = open_session(source, threads)
    target = forward.get_outputs()[0].name
    seed = np.random.default_rng(0).standard_normal(forward.run(None, inputs)[0].shape, np.float32)
    seeded = inputs | {f"{target}_grad": seed}
    acdc.rewrite(source, grad=target, wrt=first_float_value(source)).save(folder / "input.onnx")
    (result := acdc.rewrite(source, grad=target)).save(folder / "step.onnx")
    step, saliency = (open_session(folder / f"{n}.onnx", threads) for n in ("step", "input"))
    stored = {t.name: t for t in onnx.load(source).graph.initializer}
    weights = {name: onnx.numpy_helper.to_array(stored[name]) for name in result.report.gradients}

    pairs = zoo.pair_weights(module, source)
    assert {name for ((name, _),) in pairs.values()} == set(weights), "the parameters differ"
    zoo.backward(module, inputs, seed)
    names = [output.name for output in step.get_outputs()]
    errors = zoo.gradient_errors(pairs, dict(zip(names, step.run(None, seeded), strict=True)))

    makers = {
        "PyTorch": lambda: peers.pytorch(module, inputs, seed),
        "torch.compile": lambda: peers.pytorch(module, inputs, seed, compiled=True),
        "onnx-ad": lambda: peers.onnx_ad(source, target, inputs, weights, seed, threads),
    }
    runs = {
        "forward": lambda: forward.run(None, inputs),
        "input": lambda: saliency.run(None, seeded),
        "acdc": lambda: step.run(None, seeded | weights),
    } | {peer: run for peer in chosen if (run := attempted(peer, makers[peer]))}
    seconds = dict(zip(runs, median_seconds(runs.values(), rounds), strict=True))
    ratios = {who: time / seconds["forward"] for who, time in seconds.items()}
    cells = [
        f"{ratios[who]:.1f}" if who in ratios else "fails" for who in ["acdc", *chosen, "input"]
    ]
    row = [zoo.title(name, inputs), f"{seconds['forward'] * 1e3:.1f}", *cells]
    row.append(f"{share_of_products(folder / 'step.onnx', threads, seeded | weights):.0%}")
    print(f"| {' | '.join(row)} | {max(errors.values()):.0e} |", flush=True)
    return ratios


def plot(results, path):
    figure = matplotlib.figure.Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    for index, who in enumerate(CONTENDERS):
        found = {at: ratios[who] for at, ratios in enumerate(results.values()) if who in ratios}
        places = np.array(list(found)) + (index - 1.5) * 0.2
        axes.bar_label(axes.bar(places, list(found.values()), 0.2, label=who), fmt="%.1f")
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("step time, in forward passes")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path)


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(zoo.CASES), help=", ".join(zoo.CASES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--batch", type=int, help="in the place of each model's own")
    parser.add_argument("--peers", nargs="+", default=CONTENDERS[1:], help="fewer take less memory")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args(words)
    threads = arguments.threads
    torch.set_num_threads(threads)
    print(f"onnxruntime {ort.__version__}, PyTorch {torch.__version__}, {threads} threads\n")
    columns = ["acdc", *arguments.peers, "acdc, input alone", "products", "error"]
    print(f"| model | forward, ms | {' | '.join(columns)} |")
    print("| --- " * (len(columns) + 2) + "|")
    with tempfile.TemporaryDirectory() as folder:
        results = {
            n: measure(n, Path(folder), threads, arguments.rounds, arguments.batch, arguments.peers)
            for n in arguments.models
        }
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
