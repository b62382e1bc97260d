"""Published models, their examples, and how far another model agrees with each at its task."""

import copy
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from exporting import exported, pretrained
from exports import MINILM, TOKENS, inputs_of, path_of
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array
from quantization_data import Examples
from scipy.special import log_softmax
from timing import open_session

HALF, FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
SMOL, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# A measure takes one row's output, the float model's, and the row. It gives a sum and its weight.


def same_class(found, expected, row):
    return found.argmax() == expected.argmax(), 1


def overlap(found, expected, row):
    return np.minimum(found, expected).sum(), np.maximum(found, expected).sum()


def overlap_of_scores(found, expected, row):
    return overlap(found[4:], expected[4:], row)


def equal_lines(found, expected, row):
    ours, theirs = ([c for c, _ in groupby(x.argmax(-1)) if c] for x in (found, expected))
    return ours == theirs, 1


def cosine(found, expected, row):
    lengths = np.linalg.norm(found, axis=-1) * np.linalg.norm(expected, axis=-1)
    cosines = (found * expected).sum(-1) / np.maximum(lengths, 1e-30)
    counts = row["attention_mask"][0] if "attention_mask" in row else np.ones(len(found))
    return cosines @ counts, counts.sum()


def divergence(found, expected, row):
    ours, theirs = log_softmax(found, -1), log_softmax(expected, -1)
    return (np.exp(theirs) * (theirs - ours)).sum(), len(found)


class Task(NamedTuple):
    measure: Callable
    examples: Callable
    """Takes an `Examples`, and a number of rows."""
    test_rows: int = 96
    calibration_rows: int = 128


def _texts(repository, *more):
    return partial(Examples.texts, repository=repository, more=more)


TASKS = {
    "resnet50": Task(same_class, Examples.crops, 300),
    "orientation": Task(same_class, Examples.turned_pages, 300),
    "yolov8": Task(overlap_of_scores, Examples.people),
    "ocr-reader": Task(equal_lines, Examples.lines),
    "ocr-detector": Task(overlap, Examples.pages),
    "dinov2": Task(cosine, Examples.crops),
    "minilm": Task(cosine, _texts(MINILM, "token_type_ids")),
    "distilbert": Task(same_class, _texts(SENTIMENT), 300),
    "flan-t5-encoder": Task(cosine, _texts("google/flan-t5-small")),
    "whisper-encoder": Task(cosine, partial(Examples.speech, repository=WHISPER), 24, 32),
    "smollm2": Task(divergence, partial(Examples.passages, repository=SMOL), 16),
}


def prepare(name, folder, photos, text):
    """Gives the task's folder, with model.onnx, calibration.npz and test.npz in it."""
    task, home = TASKS[name], Path(folder, "quantization", name)
    home.mkdir(parents=True, exist_ok=True)
    if not (model := home / "model.onnx").exists():
        if name == "smollm2":
            _export_smollm2(home)
        else:
            model.hardlink_to(path_of(name, folder))
    for part, rows in [("calibration", task.calibration_rows), ("test", task.test_rows)]:
        if not (path := home / f"{part}.npz").exists():
            np.savez(path, **task.examples(Examples(photos, text, model, part == "test"), rows))
    if name == "smollm2" and not (path := home / "calibration.txt").exists():
        from transformers import AutoTokenizer

        tokens = np.load(home / "calibration.npz")["input_ids"]
        path.write_text("\n".join(AutoTokenizer.from_pretrained(SMOL).batch_decode(tokens)) + "\n")
    return home


def _export_smollm2(home):
    """As a folder for onnxruntime-genai, and as a plain file with no cache."""
    if not (home / "genai/genai_config.json").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", SMOL]
        places = ["-o", home / "genai", "-c", home / "downloads"]
        form = ["-p", "fp32", "-e", "cpu", "--extra_options", "hf_token=false"]
        subprocess.run([*builder, *places, *form], check=True)
    settings = {"use_cache": False, "dtype": "float32"}
    make = pretrained("AutoModelForCausalLM", SMOL, TOKENS, "logits", **settings)
    with warnings.catch_warnings(action="ignore"):
        exported(make, dynamo=True)(home / "model.onnx", inputs_of("llama"))


def rows_of(path):
    """Each as a batch of one."""
    arrays = dict(np.load(path))
    return [
        dict(zip(arrays, (x[None] for x in row), strict=True))
        for row in zip(*arrays.values(), strict=True)
    ]


def answer(session, row):
    return session.run([session.get_outputs()[0].name], row)[0][0]


def agreement(home, model):
    """Of a file or a session with the float model, on the test rows. NaN if it is not finite."""
    session = model if hasattr(model, "run") else open_session(model, 1)
    return mean(TASKS[Path(home).name].measure, home, session)


def mean(measure, home, session, count=None):
    """Of a measure, over the first test rows."""
    rows, sums = rows_of(Path(home, "test.npz")), np.zeros(2)
    if not (answers := Path(home, "expected.npy")).exists():
        original = open_session(Path(home, "model.onnx"), 1)
        found = [answer(original, row) for row in rows]
        np.save(part := answers.with_name(f"{os.getpid()}.npy"), found)
        part.replace(answers)
    for row, expected in zip(rows[:count], np.load(answers, "r"), strict=False):
        if not np.isfinite(found := answer(session, row)).all():
            return np.nan
        sums += measure(np.float64(found), np.float64(expected), row)
    return float(sums[0] / sums[1])


def in_real_float16(path):
    """A session that rounds and overflows, where onnxruntime's own would compute in float32.

    It runs a float32 copy, in which each value that was float16 is cast to that type and back.
    Sums within one node stay wide, as they do on most GPUs.
    """
    model = onnx.load(path)
    graph, outputs = model.graph, len(model.graph.output)
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        raise NotImplementedError(f"{path} has subgraphs")
    inner = {name for node in graph.node for name in node.output if name}
    graph.output.extend(onnx.ValueInfoProto(name=n) for n in inner - {v.name for v in graph.output})
    halves = {v.name for v in _unoptimized(model).get_outputs() if v.type == "tensor(float16)"}
    del graph.output[outputs:], graph.value_info[:]

    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for attribute in attributes)]:
        if tensor.data_type == HALF:
            tensor.CopyFrom(from_array(np.float32(to_array(tensor)), tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == HALF:
            attribute.i = FLOAT
    nodes = []
    for node in map(copy.copy, graph.node):
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in halves:
                node.output[index] = f"{name}/wide"
                nodes.append(make_node("Cast", [f"{name}/wide"], [f"{name}/half"], to=HALF))
                nodes.append(make_node("Cast", [f"{name}/half"], [name], to=FLOAT))
    del graph.node[:]
    graph.node.extend(nodes)
    return _unoptimized(model)


def _unoptimized(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
