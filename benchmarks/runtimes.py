"""Real exports on other runtimes: as they are, after onnxslim, with --target, and with --on.

python benchmarks/runtimes.py FOLDER RUNTIME [NAME ...] [--python PATH] [--ways target,on]

The verdicts are this script's own. For TensorRT, "right" means that it builds an engine.
 OpenCV 4 counts as the runtime opencv, where it is installed.
"""

import argparse
import hashlib
import sys
import tempfile
import time
from collections import Counter
from functools import cache
from pathlib import Path

import exports
import numpy as np
import onnx
from simplify import slim
from timing import open_session

import acdc
from acdc.passes.targets import shipped
from acdc.runtime.fitting import runners

FLAGS = {"approximate": True, "break_qdq": True, "assume_finite": True}
WAYS = ("as is", "onnxslim", "--target", "--on")
SECONDS = 120
TOLERANCE, IN_FLOAT16, FOR_QUANTIZED = 2e-3, 2e-2, 5e-2
"""Of the largest element. In a quantized model, a last bit tips a code to its neighbour."""
NPUS = ("qnn", "rknn")
VERDICTS = {}


@cache
def expected(path, name):
    session = open_session(path, threads=1)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, exports.inputs_of(name)), strict=True))


def verdict(runner, path, name, original):
    graph = onnx.load(path, load_external_data=False).graph
    given, wanted = exports.inputs_of(name), expected(original, name)
    inputs = {
        x.name: given[x.name].astype(
            onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type)
        )
        for x in graph.input
        if x.name in given
    }
    runner.close()
    try:
        found = runner.run(path, inputs, list(wanted), SECONDS)
    except runners.Fault:
        return "fails"
    if not runner.compares:
        return "right"
    tolerance = IN_FLOAT16 if runner.name in NPUS else TOLERANCE
    tolerance = FOR_QUANTIZED if exports.is_quantized(name) else tolerance
    for y, right in zip(found, wanted.values(), strict=False):
        right = right.astype(float)
        if y.size != right.size:
            return "wrong"
        if not np.abs(y.reshape(right.shape) - right).max() <= tolerance * np.abs(right).max():
            return "wrong"
    return "right" if len(found) == len(wanted) else "wrong"


def slimmed(original, shape):
    if not (path := original.with_suffix(".slim.onnx")).exists():
        sizes = [f"{name}:{','.join(map(str, sizes))}" for name, sizes in shape.items()]
        slim(original, path, input_shapes=sizes)
    return path


def tried(runner, name, original, way, folder, search):
    inputs = exports.inputs_of(name)
    shape = {key: x.shape for key, x in inputs.items() if x.shape}
    path, table = folder / "model.onnx", runner.name + runner.version[:1]
    table = table if table in shipped() else runner.name
    try:
        if way == "as is":
            path.write_bytes(original.read_bytes())
        elif way == "onnxslim":
            path.write_bytes(slimmed(original, shape).read_bytes())
        elif way == "--on":
            acdc.rewrite(original, shape=shape, inputs=inputs, **search, **FLAGS).save(path)
        elif table in shipped():
            acdc.rewrite(original, shape=shape, target=table, **FLAGS).save(path)
        else:
            return ""
    except acdc.Error as error:
        print(f"{name}, {runner.name}, {way}: {error!s:.900}", file=sys.stderr, flush=True)
        return "refused"
    key = runner.name, hashlib.sha256(path.read_bytes()).digest()  # --on often ends at the table
    if key not in VERDICTS:
        VERDICTS[key] = verdict(runner, path, name, original)
    return VERDICTS[key]


def main(folder, runtime, names, python, ways, time_limit):
    ways, counts = [way for way in WAYS if way.lstrip("-") in ways], Counter()
    search = {"on": runtime, "python": python, "time_limit": time_limit}
    print("| export |", " | ".join(ways), "| s |")
    with runners.chosen(runtime, None, python) as runner:
        for name in names or exports.EXPORTS:
            original, cells = exports.path_of(name, folder), []
            for way in ways:
                with tempfile.TemporaryDirectory() as scratch:
                    start = time.monotonic()
                    cells.append(tried(runner, name, original, way, Path(scratch), search))
            counts.update(zip(ways, cells, strict=True))
            seconds = f"{time.monotonic() - start:.0f}"
            print("|", " | ".join([name, *cells, seconds]), "|", flush=True)
    wrong = {way: f" ({n} wrong)" for way in ways if (n := counts[way, "wrong"])}
    cells = (f"{counts[way, 'right']}{wrong.get(way, '')}" for way in ways)
    print(f"| {runtime} {runner.version} |", " | ".join(cells), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("runtime")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--python", type=Path)
    parser.add_argument("--ways", default=",".join(WAYS))
    parser.add_argument("--time-limit", type=float, default=600)
    main(**vars(parser.parse_args()))
