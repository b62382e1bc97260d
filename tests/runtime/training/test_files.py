"""What `acdc train` copies, replaces and refuses to touch."""

import json
import os
import shutil
from pathlib import Path

import kit
import language
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import transformers
from click.testing import CliRunner

import acdc
from acdc.cli.main import main

RECORD = ".acdc-files.json"
X = np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)
DATA = {"x": X, "target": np.arange(8) % 2}
FLAGS = {"loss": "cross-entropy", "optimizer": "sgd", "lr": 0.01, "threads": 1, "keep_last": True}
SENTENCES = {
    "modules.json": json.dumps(
        [
            {"path": path, "type": f"sentence_transformers.models.{path[2:] or 'Transformer'}"}
            for path in ("", "1_Pooling", "2_Dense")
        ]
    ),
    "sentence_bert_config.json": "{}",
    "1_Pooling/config.json": '{"pooling_mode_mean_tokens": true}',
    "2_Dense/config.json": "{}",
    "2_Dense/model.safetensors": "dense",
}


def put(folder, files):
    for name, text in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def write_model(path, data=None, width=32):
    model = kit.parse(
        "g (float[n, 32] x) => (float[n, 16] y) { h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, v) }"
    )
    for name, shape in {"w": (32, width), "v": (width, 16)}.items():
        array = np.random.default_rng(1).normal(size=shape).astype(np.float32) / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=bool(data), location=data)


def export(folder="model", files=(), data=None):
    write_model(f"{folder}/model.onnx", data)
    put(folder, {"config.json": "{}", "tokenizer.json": "{}", **dict(files)})


def train(model="model", output="out/", **flags):
    return acdc.train(model, DATA, output, **FLAGS | flags)


def tree(folder="out"):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def names(folder="out"):
    return tree(folder).keys() - {RECORD, "model.onnx", "config.json", "tokenizer.json"}


def assert_refused(match, **flags):
    """Before the first step, and with every file as it was."""
    before = tree(".")
    with pytest.raises(acdc.Error, match=match):
        train(callback=pytest.fail, **flags)
    assert tree(".") == before


def predictions(path):
    return ort.InferenceSession(path).run(None, {"x": X})[0]


def test_only_what_belongs_to_the_model_is_copied():
    genai = {"model": {"speech": {"filename": "s/speech.onnx", "adapter_filename": "../outside"}}}
    own = {"README.md": "", "LICENSE": "", "genai_config.json": json.dumps(genai), **SENTENCES}
    others = {"id_rsa": "", "venv/lib/config.json": "", "vocab_notes.txt": "", "modeling_x.py": ""}
    export(files=own | others | {"model.safetensors": "", "../outside": ""})
    write_model("model/s/speech.onnx", "weights.bin")
    assert train().warnings[-2:] == [
        "Left out 'id_rsa', 'modeling_x.py', 'venv', 'vocab_notes.txt', as no part of the model.",
        "Left out 'model.safetensors', with the old weights.",
    ]
    assert names() == {*own, "s/speech.onnx", "s/weights.bin"}


def test_the_links_of_the_hubs_cache_become_files():
    export("blobs", data="model.onnx_data")
    Path("model/onnx").mkdir(parents=True)
    for file in Path("blobs").iterdir():
        Path("model", "onnx" * ("onnx" in file.name), file.name).symlink_to(file.resolve())
    train()
    shutil.rmtree("blobs")
    assert names() == {"onnx/model.onnx", "onnx/model.onnx_data"}
    assert tree()["tokenizer.json"] == b"{}" and predictions("out/onnx/model.onnx").any()


@pytest.mark.skipif(os.name == "nt", reason="it has no such modes")
@pytest.mark.parametrize("is_there", [False, True])
def test_no_mode_is_widened(is_there):
    export()
    if is_there:
        train()
    for name in ("model.onnx", "tokenizer.json"):
        Path("model", name).chmod(0o600)
    train()
    modes = {file.name: file.stat().st_mode & 0o777 for file in Path("out").iterdir()}
    assert modes["model.onnx"] == modes["tokenizer.json"] == 0o600
    assert modes["config.json"] == Path("model/config.json").stat().st_mode & 0o777


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "chat_template.jinja",
        "onnx/model_quantized.onnx",
        "model.safetensors",
        "model.onnx",
    ],
)
def test_a_users_file_that_would_be_lost_or_would_win_needs_overwrite(name):
    export(files={"README.md": "card"})
    put("out", {name: "mine", "notes.txt": "mine", "LICENSE": "mine"})
    assert_refused(f"'{name}'.*--overwrite")
    train(overwrite=True)
    assert names() == {"README.md", "notes.txt", "LICENSE"}
    assert [file for file, content in sorted(tree().items()) if content == b"mine"] == [
        "LICENSE",
        "notes.txt",
    ]


def test_a_bare_model_leaves_the_settings_of_a_project_alone():
    write_model("bare/a.onnx"), write_model("bare/b.onnx")
    put("out", {"config.json": '{"port": 80}', "vocab.txt": ""})
    train("bare/a.onnx", head=2, overwrite=True), train("bare/b.onnx"), train("bare/a.onnx")
    assert tree().keys() == {RECORD, "a.onnx", "b.onnx", "config.json", "vocab.txt"}


def test_a_second_run_leaves_nothing_of_the_first():
    export("first", {"chat_template.jinja": "", "README.md": "", **SENTENCES}, "model.onnx_data")
    train("first")
    put("out", {"notes.txt": ""})
    export()
    assert "Removed '1_Pooling/config.json'" in train().warnings[-1]
    assert names() == {"notes.txt"} and not Path("out/1_Pooling").exists()


@pytest.mark.parametrize("name", ["README.md", "model.onnx", "model.onnx_data"])
def test_a_file_that_changed_since_is_the_users(name):
    export(files={"README.md": "card"}, data="model.onnx_data")
    train()
    with Path("out", name).open("ab") as file:
        file.write(b"\x32\x01!")  # in a model, a doc string
    assert_refused(f"'{name}'.*--overwrite")


def test_a_file_that_comes_during_the_run_is_kept():
    export(files={"README.md": "card"})
    train(callback=lambda facts: put("out", {"README.md": "mine"}))
    assert (tree()["README.md"], tree()["README.md.kept"]) == (b"card", b"mine")


def test_a_record_removes_nothing_outside_of_its_folder():
    export(), train()
    shutil.copy("out/config.json", "mine.json")
    record = json.loads(tree()[RECORD])
    record["sha256"]["../mine.json"] = record["sha256"]["config.json"]
    put("out", {RECORD: json.dumps(record)})
    train()
    assert Path("mine.json").exists()


def test_a_folder_without_a_record_is_known_by_its_contents():
    export(files={"id_rsa": "key", "README.md": "card"}, data="model.onnx_data")
    Path("out").mkdir()
    acdc.rewrite("model/model.onnx", head=2, classes=["a", "b"]).save("out/model.onnx")
    labels = {"id2label": {0: "a", 1: "b"}, "label2id": {"a": 0, "b": 1}}
    put("out", {"config.json": json.dumps(labels), "id_rsa": "key", "notes.txt": "mine"})
    put("out", {"README.md": "mine"})
    assert_refused(r"remove 'README\.md', which")
    put("out", {"README.md": "card"})
    train()
    assert names() == {"README.md", "model.onnx_data", "notes.txt"}
    assert tree()["config.json"] == b"{}"


def test_without_a_record_only_a_model_like_the_source_is_replaced():
    write_model("model.onnx"), write_model("out/model.onnx", width=24)
    assert_refused("'model.onnx'.*--overwrite", model=onnx.load("model.onnx"))
    write_model("out/model.onnx")
    train(onnx.load("model.onnx"))
    assert (predictions("out/model.onnx") != predictions("model.onnx")).any()


@pytest.mark.parametrize("output", ["model/tuned/", "model/tuned.onnx"])
@pytest.mark.parametrize("form", ["acdc", "onnxruntime"])
def test_a_run_can_be_repeated_inside_the_models_folder(output, form):
    export()
    flags = {name: f"model/{name}" for name in ("metrics", "plot", "adapters", "checkpoint")}
    train(output=output, lora="w", adapter_format=form, **flags)
    first = tree("model").keys()
    train(output=output, lora="w", adapter_format=form, **flags)
    assert tree("model").keys() == first


@pytest.mark.parametrize("flag", ["metrics", "plot", "adapters", "checkpoint"])
def test_no_flag_lands_on_an_input(flag):
    export(files={"notes.txt": "mine"}), export("teacher", data="weights")
    put(".", {"words/vocab.txt": "a", "acdc.toml": "", "mine.txt": "mine"})
    flags = {"lora": "w", "config": "acdc.toml"}
    others = {"teacher": "teacher/model.onnx", "processor": "words", "overwrite": True}
    for name in (
        "model/config.json",
        "model/notes.txt",
        "teacher/weights",
        "words/vocab.txt",
        "acdc.toml",
    ):
        assert_refused(f"{name}.*Choose another name\\.", **{flag: name}, **flags, **others)
    assert_refused("mine.txt.*--overwrite", **{flag: "mine.txt"}, **flags)


def test_out_lands_on_no_other_model_of_an_input():
    export(), export("teacher"), write_model("model/vision.onnx", width=24)
    assert_refused("another model", output="model/vision.onnx")
    for output in ("teacher/model.onnx", "teacher/"):
        assert_refused("already", output=output, teacher="teacher/model.onnx", overwrite=True)


def test_metrics_land_on_no_plugin_and_on_no_file_of_the_result():
    export(), put(".", {"mine.py": "x = 1"}), Path("out").mkdir()
    assert_refused("already", metrics="out/config.json", overwrite=True)
    np.savez("data.npz", **DATA)
    words = "train model --data data.npz -o out/ --optimizer sgd --loss cross-entropy --overwrite"
    result = CliRunner().invoke(main, f"{words} --plugin mine.py --metrics mine.py")
    assert "already" in result.stderr and Path("mine.py").read_text() == "x = 1"


@pytest.mark.parametrize("way", ["resume", "overwrite"])
@pytest.mark.parametrize("checkpoint", [None, "saved"])
def test_forgetting_resume_destroys_no_checkpoint(way, checkpoint):
    def interrupt(facts):
        if facts["epoch"] == 2:
            raise KeyboardInterrupt

    export()
    flags = {"epochs": 2, "checkpoint": checkpoint}
    with pytest.raises(KeyboardInterrupt):
        train(callback=interrupt, **flags)
    assert_refused("did not finish.*--resume.*--overwrite", **flags)
    assert train(**flags, **{way: True}).resumed_at == (1 if way == "resume" else None)
    assert train(**flags).resumed_at is None  # that run did finish


def test_a_failure_in_the_last_move_leaves_out_as_it_was(monkeypatch):
    export(files=SENTENCES), put("out", {"chat_template.jinja": "old", "config.json": "old"})
    before, replace = sorted(Path("out").rglob("*")), Path.replace

    def fail(file, target):
        if target == Path("out/tokenizer.json"):
            raise OSError("the disk is full")
        return replace(file, target)

    monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises(acdc.Error, match="the disk is full"):
        train(overwrite=True, plot="out/loss.svg")
    assert sorted(Path("out").rglob("*")) == before and set(tree().values()) == {b"old"}


@pytest.mark.parametrize("name", ["model.onnx_data", "model.onnx.data"])
def test_a_data_file_keeps_its_name_unless_another_model_reads_it(name):
    export(data=name)
    train(), train()
    assert names() == {name}
    before = predictions(shutil.copy("out/model.onnx", "out/first.onnx"))
    assert f"could not keep the name '{name}'" in train(lr=0.1).warnings[-1]
    assert (predictions("out/first.onnx") == before).all()
    assert (predictions("out/model.onnx") != before).any()


def test_weights_in_several_data_files_stay_in_theirs():
    export()
    train(output="whole.onnx")
    model = onnx.load("model/model.onnx")
    for tensor, name in zip(model.graph.initializer, ("_data", "_data_1"), strict=True):
        onnx.external_data_helper.set_external_data(tensor, f"model.onnx{name}")
    onnx.save(model, "model/model.onnx")
    train()
    assert [len(tree()[name]) for name in sorted(names())] == [32 * 32 * 4, 32 * 16 * 4]
    assert (predictions("out/model.onnx") == predictions("whole.onnx")).all()


def test_a_head_leaves_no_old_labels_and_no_modules():
    old = {"problem_type": "regression", "id2label": {"0": "old"}, "num_labels": 1, "dim": 16}
    export(files={"config.json": json.dumps(old), **SENTENCES})
    assert "no sentence-transformers model" in train(head=2).warnings[-1]
    config = json.loads(tree()["config.json"])
    assert config.get("problem_type") != "regression" and config["dim"] == 16
    assert list(config["label2id"]) == ["LABEL_0", "LABEL_1"] and "num_labels" not in config
    assert not names()


def test_no_old_labels_stay_where_the_source_has_no_config():
    write_model("model/model.onnx"), put("out", {"config.json": '{"id2label": {"0": "old"}}'})
    assert_refused("'config.json'.*--overwrite", head=2)
    train(head=2, overwrite=True)
    assert tree().keys() == {RECORD, "model.onnx"}


def test_the_pooling_that_was_trained_is_declared(bert):
    shutil.copytree(bert[0], "model")
    put(
        "model", SENTENCES | {"modules.json": json.dumps(json.loads(SENTENCES["modules.json"])[:2])}
    )
    put(".", {"pairs.csv": "anchor,positive\none,two\nred,blue\n"})
    acdc.train("model", "pairs.csv", "out/", optimizer="sgd", pooling="cls", keep_last=True)
    flags = json.loads(tree()["1_Pooling/config.json"])
    assert [key for key, is_on in flags.items() if is_on] == ["pooling_mode_cls_token"]


def test_the_tokenizer_of_processor_replaces_the_models_own(bert):
    shutil.copytree(bert[0], "model"), put("model", {"chat_template.jinja": "old"})
    language.tokenizer(mask_token="<other>").save_pretrained("words")
    put(".", {"words/notes.txt": "", "data.csv": "text,label\none,a\nred,b\n"})
    flags = {"optimizer": "sgd", "head": "auto", "processor": "words", "keep_last": True}
    acdc.train("model", "data.csv", "out/", **flags)
    assert names() == {"tokenizer_config.json"}
    assert transformers.AutoTokenizer.from_pretrained("out").mask_token == "<other>"
    config = json.loads(tree()["config.json"])
    assert config["id2label"] == {"0": "a", "1": "b"}
    assert config["problem_type"] == "single_label_classification"
