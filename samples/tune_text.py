"""MiniLM learns from two CSV files: to classify texts, and to find the right one for a query.

pip install ".[data]"
python samples/tune_text.py

The texts are the first lines of docstrings in Python's standard library.
"""

import csv
import importlib
import inspect
import random
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import tokenizers

TOPICS = {
    "files": "shutil tempfile glob zipfile tarfile pathlib os.path fileinput",
    "maths": "math cmath statistics random fractions decimal",
    "network": "socket ssl ftplib smtplib imaplib http.client urllib.request ipaddress",
    "threads": "threading queue concurrent.futures multiprocessing.pool asyncio.tasks",
}
CLASSIFY = "--data topics.csv -o classifier/ --head auto --lr 0.01 --epochs 8 --validation 0.2"
RETRIEVE = "--data pairs.csv -o retriever/ --lr 0.00005 --epochs 2"


def documented(modules):
    """Each function's and method's name in words, and what its docstring says first."""
    found = {}
    for module in map(importlib.import_module, modules.split()):
        own = [
            x
            for _, x in inspect.getmembers(module)
            if getattr(x, "__module__", "") == module.__name__
        ]
        members = [m for x in own if inspect.isclass(x) for m in vars(x).values()]
        for function in filter(inspect.isroutine, own + members):
            line = (inspect.getdoc(function) or "").partition("\n")[0]
            name = getattr(function, "__qualname__", "_")
            if len(line.split()) > 3 and not name.rpartition(".")[2].startswith("_"):
                found[line] = f"{module.__name__} {name}".replace("_", " ").replace(".", " ")
    return [(name, line) for line, name in found.items()]


def write(path, header, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def train(model, flags):
    command = [sys.executable, "-m", "acdc.cli", "train", model, "--optimizer", "adamw"]
    subprocess.run(command + flags.split(), check=True)


def share_found(folder, pairs):
    """How often a query's own text is the nearest. This needs nothing of acdc."""
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.enable_padding()
    session = onnxruntime.InferenceSession(f"{folder}/onnx/model.onnx")

    def embedded(texts):
        encoded = tokenizer.encode_batch(list(texts))
        ids, mask = np.array([(e.ids, e.attention_mask) for e in encoded]).swapaxes(0, 1)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        sums = (session.run(None, feeds)[0] * mask[..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    queries, texts = map(embedded, zip(*pairs, strict=True))
    return np.mean((queries @ texts.T).argmax(1) == np.arange(len(pairs)))


if __name__ == "__main__":
    model = huggingface_hub.snapshot_download("Xenova/all-MiniLM-L6-v2", ignore_patterns="*model_*")
    found = {topic: documented(modules) for topic, modules in TOPICS.items()}
    write("topics.csv", ["Text", "Category"], [(s, t) for t in found for _, s in found[t]])
    train(model, CLASSIFY)

    pairs = [pair for listed in found.values() for pair in listed]
    random.Random(0).shuffle(pairs)
    write("pairs.csv", ["query", "passage"], pairs[200:])
    train(model, RETRIEVE)
    before, after = (share_found(folder, pairs[:200]) for folder in (model, "retriever"))
    print(
        f"Of 200 unseen queries, the right text came first for {before:.0%}, and now {after:.0%}."
    )
