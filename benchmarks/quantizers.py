"""Quantized models at their tasks, on unseen examples: acdc beside onnxruntime and NNCF.

git clone --depth 1 https://github.com/EliSchwartz/imagenet-sample-images FOLDER/photos
git clone --depth 1 https://github.com/pytorch/examples FOLDER/examples
python benchmarks/quantizers.py FOLDER [NAME ...] [--type int8|float16|int4] [--ways WAY ...]

Whisper's examples need espeak-ng. FOLDER/quantization keeps the examples, and the peers' files and
agreements. A cell is the agreement with the float model, then the time and the size as shares of
its own. Times are of one row on one thread, and are measured anew in each run.
"""

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import quantization_tasks as tasks
from quantization_peers import PEERS
from timing import open_session

import acdc

FLOORS = {"yolov8": 0.95, "ocr-detector": 0.95, "resnet50": 0.96, "flan-t5-encoder": 0.99}


class Cell(NamedTuple):
    path: Path
    agreement: float
    note: str = ""
    seconds: float = np.nan
    """That acdc took."""
    time: float = np.nan
    size: float = np.nan

    def __str__(self):
        figures = f"{self.agreement:.4f}, {self.time:.2f}, {self.size:.2f}"
        return figures.replace("nan", "not finite") + (self.note and f" ({self.note})")


def judged(home, path, kind):
    return tasks.agreement(home, tasks.in_real_float16(path) if kind == "float16" else path)


def by_acdc(home, kind):
    path, start = home / f"acdc-{kind}.onnx", time.perf_counter()
    acdc.rewrite(home / "model.onnx", quantize=kind, data=home / "calibration.npz").save(path)
    seconds = time.perf_counter() - start
    return Cell(path, judged(home, path, kind), f"{seconds:.0f} s", seconds)


def by_peer(home, kind, way):
    """With the setting that agrees best on the first test rows."""
    (folder := home / "peers").mkdir(exist_ok=True)
    path, record = folder / f"{way}.onnx", folder / f"{way}.result.json"
    if not record.exists():
        quantize, settings = PEERS[kind][way]
        files = {setting: folder / f"{way}.{index}.onnx" for index, setting in enumerate(settings)}
        for setting, file in files.items():
            quantize(home, file, setting)
        best = max(files, key=lambda s: _closeness(home, files[s])) if len(files) > 1 else ""
        files.pop(best).replace(path)
        for file in files.values():
            file.unlink()
        record.write_text(json.dumps([judged(home, path, kind), best]))
    return Cell(path, *json.loads(record.read_text()))


def _closeness(home, path):
    """Too few rows to count equal answers, so the squared error stands in for those measures."""
    task = tasks.TASKS[home.name]
    is_count = task.measure in (tasks.same_class, tasks.equal_lines)
    measure = (lambda x, y, _: (-np.square(x - y).sum(), 1)) if is_count else task.measure
    found = tasks.mean(measure, home, open_session(path, 1), task.test_rows // 12)
    return np.nan_to_num(found, nan=-np.inf)


def size_of(path):
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def least_seconds(paths, row):
    """The files take turns, for at least four rounds and three seconds of the thread's own time."""
    sessions, rounds = [open_session(path, 1) for path in paths], []
    while len(rounds) < 4 or np.sum(rounds) < 3:
        rounds.append([])
        for session in sessions:
            start = time.thread_time()
            session.run(None, row)
            rounds[-1].append(time.thread_time() - start)
    return np.min(rounds, 0)


def compare(home, kind, ways):
    """By way, for those that did not fail."""
    cells, original = {}, home / "model.onnx"
    for way in ways:
        try:
            cells[way] = by_acdc(home, kind) if way == "acdc" else by_peer(home, kind, way)
        except Exception as error:
            print(f"{home.name}, {way}: {error!r:.500}", file=sys.stderr)
    paths = [original, *(cell.path for cell in cells.values())]
    base, *times = least_seconds(paths, tasks.rows_of(home / "test.npz")[0])
    return {
        way: cell._replace(time=seconds / base, size=size_of(cell.path) / size_of(original))
        for (way, cell), seconds in zip(cells.items(), times, strict=True)
    }


def conditions(name, kind, ours, peers):
    """Each is a quantity, its value, and its bounds."""
    if kind == "float16":
        return [("agreement", ours.agreement, 0.99, np.inf), ("size", ours.size, 0, 0.65)]
    if kind == "int4":
        limit = min([0.095, *(peer.agreement / 2 for peer in peers)])
        found = [("KL", ours.agreement, 0, limit), ("MB", size_of(ours.path) / 1e6, 0, 100)]
        return [*found, ("seconds", ours.seconds, 0, 900)]
    # A peer that left nearly all weights in floats is faster only by chance.
    faster = [peer for peer in peers if peer.time < 1 and peer.size < 0.9]
    floor = max([FLOORS.get(name, 0), *(peer.agreement for peer in faster)])
    return [
        ("agreement", ours.agreement, floor, np.inf),
        ("time", ours.time, 0, 1.25 * min((peer.time for peer in peers), default=1)),
        ("size", ours.size, 0, 0.4),
        ("seconds", ours.seconds, 0, 300),
    ]


def verdict(name, kind, cells):
    if "acdc" not in cells:
        return "acdc fails"
    peers = [cell for way, cell in cells.items() if way != "acdc"]
    return "; ".join(
        f"{what} {'holds' if low <= x <= high else 'MISSES'} ({x:.4g} for {low or high:.4g})"
        for what, x, low, high in conditions(name, kind, cells["acdc"], peers)
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=", ".join(tasks.TASKS))
    parser.add_argument("--type", choices=PEERS, default="int8")
    parser.add_argument("--ways", nargs="+", default=["peers", "acdc"], help="acdc, peers, a peer")
    parser.add_argument("--photos", type=Path, help="the first clone, if it is not in FOLDER")
    parser.add_argument("--examples", type=Path, help="the second clone, likewise")
    options = parser.parse_args()
    folder, kind = options.folder, options.type
    known = [name for name in tasks.TASKS if (name == "smollm2") == (kind == "int4")]
    ways = [way for word in options.ways for way in (PEERS[kind] if word == "peers" else [word])]
    if unknown := [*set(options.names) - set(known), *set(ways) - {"acdc", *PEERS[kind]}]:
        parser.error(f"{kind} has no {unknown[0]}: it has {', '.join([*known, *PEERS[kind]])}")
    text = (options.examples or folder / "examples") / "word_language_model/data/wikitext-2"

    print(f"| model: measure | {' | '.join(ways)} |\n|{' --- |' * (1 + len(ways))}")
    verdicts = []
    for name in options.names or known:
        with contextlib.redirect_stdout(sys.stderr):
            home = tasks.prepare(name, folder, options.photos or folder / "photos", text)
            cells = compare(home, kind, ways)
        measure = tasks.TASKS[name].measure.__name__.replace("_", " ")
        row = " | ".join(str(cells.get(way, "fails")) for way in ways)
        print(f"| {name}: {measure} | {row} |", flush=True)
        verdicts.append(f"- {name}: {verdict(name, kind, cells)}")
    if "acdc" in ways:
        print("", *verdicts, sep="\n")


if __name__ == "__main__":
    main()
