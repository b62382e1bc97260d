"""`acdc rewrite --simplify` beside onnxslim, on real exports.

python benchmarks/simplify.py FOLDER [NAME ...]
"""

import io
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import exports
import numpy as np
import onnx
import onnxslim
from timing import median_seconds, open_session

import acdc

ROUNDS = 9


def count(graph):
    """Constant nodes count too, and so do the nodes of subgraphs."""
    bodies = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    return len(graph.node) + sum(map(count, bodies))


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def slim(source, target, **settings):
    with redirect_stdout(io.StringIO()):
        onnxslim.slim(str(source), str(target), **settings)


def distance(outputs, expected):
    """The largest difference, as a share of the largest element."""
    pairs = zip(outputs, expected, strict=True)
    return max(np.abs(y - wanted).max() / np.abs(wanted).max() for y, wanted in pairs)


def compare(name, source, folder):
    ours, theirs, inputs = folder / "acdc.onnx", folder / "slim.onnx", exports.inputs_of(name)
    times = [
        seconds(lambda: slim(source, theirs)),
        seconds(lambda: acdc.rewrite(source, simplify=True).save(ours)),
    ]
    nodes = [count(onnx.load(path).graph) for path in (source, theirs, ours)]
    runs = [partial(open_session(path, threads=1).run, None, inputs) for path in (source, ours)]
    before, after = median_seconds(runs, ROUNDS, pause=0)
    cells = [
        name,
        exports.EXPORTS[name].exporter,
        *(f"{n:,}" for n in nodes),
        *(f"{t:.1f}" for t in times),
        f"{after / before:.2f}",
        f"{distance(runs[1](), runs[0]()):.0e}".replace("0e+00", "0"),
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main(folder, *names):
    print(
        "| export | by | nodes | onnxslim | acdc | onnxslim, s | acdc, s | run time | difference |"
    )
    print("| --- " * 9 + "|")
    acdc.default_pipeline()  # its imports
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or exports.FIRST:
            compare(name, exports.path_of(name, folder), Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
