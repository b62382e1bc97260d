"""Exports that are frozen at a batch of 1, made dynamic with `--shape batch=N`.

python benchmarks/batching.py FOLDER [NAME ...]

Those with a dynamic batch are frozen by onnxslim, which folds their sizes into constants as an
exporter would, and are the peers in time. The script checks each row itself.
"""

import sys
import time
from pathlib import Path

import exports
import numpy as np
import onnx
import onnxslim
from timing import open_session

import acdc

ROWS, ROUNDS = 4, 7
OF_CHUNKS = "streaming-vad"
"""Its first axis is time, so it has no batch."""


def frozen(name, folder):
    """The path, and whether the export itself has a dynamic batch."""
    source, inputs = exports.path_of(name, folder), exports.inputs_of(name)
    first = onnx.load(source).graph.input[0].type.tensor_type.shape.dim[0]
    if first.dim_value == 1:
        return source, False
    if not (path := Path(folder, f"{name}.frozen.onnx")).exists():
        shapes = [f"{key}:{','.join(map(str, x.shape))}" for key, x in inputs.items() if x.ndim]
        onnx.save(onnxslim.slim(str(source), input_shapes=shapes), path)
    return path, True


def rows_of(name):
    """Each has other numbers, and its own padding."""
    random, first = np.random.default_rng(0), exports.inputs_of(name)

    def varied(key, x, row):
        if "mask" in key:
            return x * (np.arange(x.shape[1]) < x.shape[1] // (row + 1))
        if x.dtype.kind == "f":
            return np.roll(x, 7 * row, -1) * np.float32(1 - row / 8)
        return random.permuted(x, axis=-1) if x.ndim else x

    return [{key: varied(key, x, row) for key, x in first.items()} for row in range(ROWS)]


def nodes(model):
    return sum(node.op_type != "Constant" for node in model.graph.all_nodes())


def measure(name, folder):
    (path, has_peer), rows = frozen(name, folder), rows_of(name)
    result = acdc.rewrite(path, shape="batch=N")
    _, axes, places, looped = result.report.batching
    joined = {key: np.concatenate([row[key] for row in rows], axis) for key, axis in axes.items()}
    sessions = [open_session(result.to_proto().SerializeToString(), threads=1)]
    one, batch, error = open_session(str(path), threads=1), rows[0] | joined, 0
    names = [output.name for output in one.get_outputs()]
    alone = [one.run(None, row) for row in rows]
    for key, y, *parts in zip(names, sessions[0].run(names, batch), *alone, strict=True):
        wanted = np.stack(parts) if places[key] is None else np.concatenate(parts, places[key])
        error = max(error, np.abs(y - wanted).max() / (np.abs(wanted).max() or 1))
    growth = nodes(result.model) / nodes(acdc.rewrite(path).model)
    line = f"{name}: error {error:.0e}, nodes {growth:.2f}, looped {dict(looped)}"
    if not has_peer:
        return line
    sessions.append(open_session(str(exports.path_of(name, folder)), threads=1))
    ratios = []
    for _ in range(ROUNDS):
        ours, theirs = (seconds(session, batch) for session in sessions)
        ratios.append(ours / theirs)
    return f"{line}, time {np.median(ratios):.2f}"


def seconds(session, batch):
    start = time.process_time()
    session.run(None, batch)
    return time.process_time() - start


if __name__ == "__main__":
    for name in sys.argv[2:] or (name for name in exports.EXPORTS if name != OF_CHUNKS):
        try:
            print(measure(name, sys.argv[1]), flush=True)
        except acdc.Error as error:
            print(f"{name}: {error}", flush=True)
