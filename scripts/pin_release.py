"""Records the installed acdc's surface, and files that it writes, for tests/releases.

python scripts/pin_release.py tests/releases/COMMIT    # with that release and OpenCV installed
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import tokenizers
import transformers
from click.testing import CliRunner
from PIL import Image

import acdc
from acdc.cli.main import main

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests" / "support"))

CLASSIFIER = """<ir_version: 10, opset_import: ["": 18]>
classifier (float[batch, 2] x) => (float[batch, 2] logits)
<{type}[2, 2] w = {{0, 0, 0, 0}}, {type}[2] b = {{0, 0}}> {{
    projection = Constant<value = float[2, 2] {{0.5, -0.6, 0.8, 0.3}}>()
    projected = MatMul(x, projection)
    bent = Tanh(projected)
    hidden = Cast<to = {number}>(bent)
    scores = Gemm(hidden, w, b)
    logits = Cast<to = 1>(scores)
}}"""
HEADER = '<ir_version: 10, opset_import: ["": 18]>\n'
LANGUAGE_MODEL = """g (int64[batch, length] input_ids) => (float[batch, length, 6] logits)
<float[6, 2] table = {0}, float[2, 6] w = {0}> {
    embedded = Gather(table, input_ids)
    ["/lm_head/MatMul"] logits = MatMul(embedded, w)
}"""
IMAGE_MODEL = """g (float[batch, 3, 2, 2] pixel_values) => (float[batch, 2] logits)
<float[12, 2] w = {0}> {
    flat = Flatten(pixel_values)
    logits = MatMul(flat, w)
}"""
WIDE = """g (float[batch, 2] x) => (float[batch, 1] y) <float[2, 128] w = {0}> {
    product = MatMul(x, w)
    last = Constant<value_ints = [1]>()
    y = ReduceMax(product, last)
}"""
ORDERED = """<ir_version: 10, opset_import: ["": 18, "acdc": 1]>
g (float[2] x) => (float[2] y) <float[2] total = {0}> {
    zero = Constant<value = float {0}>()
    least = ReduceMin<keepdims = 0>(x)
    is_positive = Greater(least, zero)
    = acdc.Assert<message = "x is positive">(is_positive)
    = acdc.Assert<message = "it still is">(is_positive)
    y = acdc.AssignAdd(total, x)
}"""
FORMS = """g (float[1, 2, 4, 4] x, int64[1, 2] i)
=> (float[1, 2, 4, 4] y, float[1, 2, 4, 4] z, bool[1, 2] same, int64[1, 2, 4, 1] first,
    float[1, 2, 4, 4] cut)
<float[2, 2, 1, 1] w = {0}, float[1, 1, 4] b = {0}, int64[1] end = {-1}, int64[1] start = {-5}> {
    convolved = Conv<dilations = [2, 2]>(x, w)
    pooled, places = MaxPool<kernel_shape = [1, 1], dilations = [2, 2]>(convolved)
    shifted = Add(pooled, b)
    y = Softplus(shifted)
    z = Erf(shifted)
    is_set = Cast<to = 9>(i)
    same = Equal(is_set, is_set)
    first = ArgMax<axis = -1, select_last_index = 1>(x)
    cut = Slice(x, end, start, end, end)
}"""
PROBED = ("Add", "ArgMax", "Cast", "Conv", "Equal", "MaxPool", "Slice")
LISTED_TARGET = """[policy]
assume_finite = true
simplify = true
unpack_weights = true
shape = { x = [1, 2, 4, 4] }
deny = ["Equal:bool", "Conv:dilations:rank=4", "Softplus:after=Add", "Cast:to=bool"]

[runtime]
name = "board"
version = "2.1"
listed_in = "its manual"
kernels = "kernels.json"
deny = ["Add:leading-ones", "MaxPool:outputs=2", "Slice:backwards", "ArgMax:negative-axis"]
avoid = ["Erf:float"]
allow = ["ai.onnx::*"]
"""
KERNELS = {
    "onnxruntime": "1.32.0",
    "max_opset": 17,
    "kernels": {"Erf": [[13, None, {"T": "float"}]]},
}
CONFIG = """[policy]
deny = ["Tanh"]
allow = ["*"]
strip = ["Identity"]
unordered = ["acdc::Assert"]
max_opset = 17
require_declared_effects = true
static_shapes = false
max_rank = 4
types = ["float", "int64", "bool"]
target = "cpu"
approximate = true
break_qdq = true
attributes.Conv.group = { max = 1 }

[effects."my.domain::Log"]
writes = ["input:0"]

[[overrides]]
paths = ["float32.onnx"]
max_rank = 1

[[waivers]]
rule = "rank"
op = "Gemm"
reason = "It runs on the host."
"""
RUNS = {
    "float32": {"model": "float32.onnx"},
    "float16": {"model": "float16.onnx"},
    "glob": {"model": "float32.onnx", "wrt": "*"},
    "lora": {"model": "float32.onnx", "lora": "w", "rank": 1},
    "table": {
        "model": "float32.onnx",
        "data": "table.csv",
        "head": "auto",
        "validation": 0.25,
        "keep_best": True,
    },
    "texts": {"model": "language", "data": "texts.jsonl", "lora": "lm_head", "rank": 1},
    "images": {"model": "vision", "data": "images"},
}
SETTINGS = {"loss": "cross-entropy", "optimizer": "adam", "lr": 0.05, "batch_size": 8}


def with_random_weights(text):
    model = onnx.parser.parse_model(text)
    for tensor in model.graph.initializer:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if dtype.kind == "f":
            array = np.random.default_rng(0).normal(size=tensor.dims).astype(dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    return model


def write_json(path, content):
    path.write_text(json.dumps(content), encoding="utf-8")


def write_models(folder):
    for name, type, number in (("float32", "float", 1), ("float16", "float16", 10)):
        onnx.save(
            with_random_weights(CLASSIFIER.format(type=type, number=number)),
            folder / f"{name}.onnx",
        )
    x = np.random.default_rng(0).normal(size=(16, 2)).astype(np.float32)
    np.savez(folder / "data.npz", x=x, target=(x[:, 0] > x[:, 1]).astype(np.int64))
    rows = (f"{a:.2f},{b:.2f},{'left' if a > b else 'right'}\n" for a, b in x)
    (folder / "table.csv").write_text("a,b,label\n" + "".join(rows), encoding="utf-8")


def write_language_model(folder):
    (own := folder / "language").mkdir()
    onnx.save(with_random_weights(HEADER + LANGUAGE_MODEL), own / "model.onnx")
    words = ["<pad>", "</s>", "a", "b", "c", "d"]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    ends = {"pad_token": "<pad>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **ends).save_pretrained(own)
    random = np.random.default_rng(0)
    texts = (" ".join(random.choice(words[2:], 2 + n % 3)) for n in range(16))
    lines = (json.dumps({"text": text}) + "\n" for text in texts)
    (folder / "texts.jsonl").write_text("".join(lines), encoding="utf-8")


def write_image_model(folder):
    (own := folder / "vision").mkdir()
    onnx.save(with_random_weights(HEADER + IMAGE_MODEL), own / "model.onnx")
    write_json(own / "config.json", {"id2label": {"0": "dark", "1": "light"}})
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 2, "width": 2}}
    write_json(own / "preprocessor_config.json", processor)
    random = np.random.default_rng(0)
    for name, least in (("dark", 0), ("light", 128)):
        (of_class := folder / "images" / name).mkdir(parents=True)
        for number in range(2):
            pixels = random.integers(least, least + 128, (2, 2, 3), np.uint8)
            Image.fromarray(pixels).save(of_class / f"{number}.png")


def outputs_of(model, feeds):
    return {name: y.tolist() for name, y in acdc.Session(model).run(feeds).items()}


def write_rewritten(folder):
    """Each kind of model that a rewrite writes, with inputs and their outputs."""
    x, classifier = [[1.0, 2.0]], folder / "float32.onnx"
    apart = folder / "scratch.onnx"
    onnx.save(with_random_weights(HEADER + WIDE), apart, save_as_external_data=True, location="x")
    acdc.rewrite(apart, grad="y", seed="ones", wrt="x").save(folder / "apart.onnx")
    apart.unlink()
    (folder / "x").unlink()
    acdc.rewrite(with_random_weights(ORDERED)).save(folder / "ordered.onnx")
    acdc.rewrite(classifier, head=2, classes=["left", "right"]).save(folder / "head.onnx")
    acdc.rewrite(classifier, grad="logits", split=True).save(folder / "split.onnx")
    step = {"grad": "logits", "loss": "cross-entropy", "optimizer": "sgd", "lr": 0.5, "wrt": "w"}
    acdc.rewrite(classifier, inference=True, **step).save(folder / "device.onnx")
    acdc.rewrite(classifier, embed_state=True, **step).save(folder / "embedded.onnx")
    kept = outputs_of(folder / "split.onnx", {"x": x}) | {"x": x, "logits_grad": [[1.0, -1.0]]}
    needed = onnx.load(folder / "split.backward.onnx").graph.input
    feeds = {
        "apart.onnx": {"x": x},
        "ordered.onnx": {"x": x[0]},
        "head.onnx": {"x": x},
        "split.onnx": {"x": x},
        "split.backward.onnx": {v.name: kept[v.name] for v in needed if v.name in kept},
        "device.onnx": {"x": x, "target": [1]},
        "device.inference.onnx": {"x": x, "w": [[1.0, 0.5], [-1.0, 2.0]]},
        "embedded.onnx": {"x": x, "target": [1]},
    }
    return {name: [given, outputs_of(folder / name, given)] for name, given in feeds.items()}


def write_trained(folder):
    """All that `--load` takes, with the model that it belongs to and that model's outputs."""
    language, tokens = "language/model.onnx", {"input_ids": [[2, 3, 4]]}
    files = folder / "language", folder / "texts.jsonl", folder / "scratch.onnx"
    flags = SETTINGS | {"lora": "lm_head", "rank": 1, "lora_alpha": 3}
    acdc.train(*files, adapters=folder / "adapters.safetensors", **flags)
    acdc.train(*files, adapters=folder / "peft", adapter_format="peft", **flags)
    files[-1].unlink()
    session = acdc.Session(folder / "device.onnx")
    session.run({"x": [[1, 2]], "target": [1]})
    session.save_state(folder / "device.state.safetensors")
    cases = {
        "adapters.safetensors": (language, {}, tokens),
        "peft": (language, {}, tokens),
        "texts.checkpoint.safetensors": (language, {}, tokens),
        "device.state.safetensors": ("float32.onnx", {}, {"x": [[1, 2]]}),
        "table.checkpoint.safetensors": ("float32.onnx", {"head": 2}, {"x": [[1, 2]]}),
    }
    return {
        name: [*case, outputs_of(acdc.rewrite(folder / model, load=folder / name, **flags), feeds)]
        for name, case in cases.items()
        for model, flags, feeds in [case]
    }


def write_step(folder):
    """A step, its state after two runs, and the losses of the first four."""
    source = ROOT / "samples" / "regression.onnxtxt"
    acdc.rewrite(source, grad="loss", optimizer="adam", lr=0.1).save(folder / "step.onnx")
    session, losses = acdc.Session(folder / "step.onnx"), []
    for number in range(4):
        if number == 2:
            session.save_state(folder / "state.safetensors")
        losses.append(float(session.run({"x": [[1, 2, 3]], "target": [4]})["loss"]))
    return losses


def write_run(folder, name, model, data="data.npz", **flags):
    """A checkpoint after two epochs, and what a run of four comes to."""
    files = folder / model, folder / data, folder / "scratch.onnx"
    flags |= SETTINGS
    checkpoint = folder / f"{name}.checkpoint.safetensors"
    half = acdc.train(*files, epochs=2, checkpoint=checkpoint, **flags)
    whole = acdc.train(*files, epochs=4, **flags)
    files[-1].unlink()
    run = {"model": model, "data": data, "flags": flags, "resumed_at": len(half.losses)}
    return run | {"losses": whole.losses, "trained": whole.trained}


def findings(model, *flags):
    command = ["check", *map(str, (model, *flags)), "--format", "json"]
    (file,) = json.loads(CliRunner().invoke(main, command).output)["files"]
    return [[found["rule"], found["node"], found["waived"]] for found in file["findings"]]


def write_config(folder):
    (folder / "acdc.toml").write_text(CONFIG, encoding="utf-8")
    return findings(folder / "float32.onnx", "--config", folder / "acdc.toml")


def write_targets(folder):
    """One that `acdc probe` measured and one from a maker's list, with the findings of each."""
    onnx.save(with_random_weights(HEADER + FORMS), model := folder / "forms.onnx")
    only = [word for op in PROBED for word in ("--op", op)]
    main(["probe", "opencv", *only, "-o", str(folder / "measured.toml")], standalone_mode=False)
    (folder / "listed.toml").write_text(LISTED_TARGET, encoding="utf-8")
    write_json(folder / "kernels.json", KERNELS)
    names = "measured.toml", "listed.toml"
    return {name: findings(model, "--target", folder / name) for name in names}


if __name__ == "__main__":
    from surface import surface

    (folder := Path(sys.argv[1])).mkdir()
    write_models(folder)
    write_language_model(folder)
    write_image_model(folder)
    facts = surface() | {
        "step": write_step(folder),
        "runs": {name: write_run(folder, name, **run) for name, run in RUNS.items()},
        "findings": write_config(folder),
        "rewritten": write_rewritten(folder),
        "trained": write_trained(folder),
        "targets": write_targets(folder),
    }
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items())
    (folder / "facts.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
