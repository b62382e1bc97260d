"""`acdc rewrite` on an exporter's folder."""

import json
from pathlib import Path

import kit
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from equivalence import with_weights

import acdc
from acdc.cli.main import main

ENCODER = "g (float[b, frames, 32] sound) => (float[b, frames, 32] h) { h = MatMul(sound, w) }"
DECODER = """g (float[b, s, 32] x, float[1] gain) => (float[b, s, 32] y) {
    z = Mul(x, gain) y = Softplus(z) }"""
NAMES = ["onnx/decoder_model.onnx", "onnx/encoder_model.onnx"]


@pytest.fixture(autouse=True)
def export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m/onnx").mkdir(parents=True)
    for name in ("config.json", "tokenizer.json", "secret.json"):
        Path("m", name).write_text("{}")
    encoder = with_weights(kit.parse(ENCODER), w=(32, 32))
    onnx.save(encoder, "m/onnx/encoder_model_quantized.onnx")
    apart = {"save_as_external_data": True, "location": "encoder_model.onnx_data"}
    onnx.save(encoder, "m/onnx/encoder_model.onnx", **apart)
    onnx.save(kit.parse(DECODER), "m/onnx/decoder_model.onnx")


def rewrite(words):
    return CliRunner().invoke(main, ["rewrite", *words.split()])


def held(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def test_each_model_keeps_its_name_and_the_other_files_come_along():
    facts = json.loads(rewrite("m --deny Softplus --verify --format json").stdout)
    files = {*NAMES, "onnx/encoder_model.onnx_data", "config.json", "tokenizer.json"}
    assert held("m.acdc").keys() == files | {".acdc-files.json"}
    assert set(map(Path, facts["files"])) == {Path("m.acdc", name) for name in files}
    assert [model["checks"][0]["status"] for model in facts["models"].values()] == ["passed"] * 2
    assert facts["models"][NAMES[0]]["decomposed"] == {"Softplus": 1}
    assert "encoder_model_quantized.onnx" in facts["warnings"][1]
    assert all(acdc.compare(f"m/{name}", f"m.acdc/{name}").agree for name in NAMES)


def test_a_name_goes_to_the_models_that_have_it():
    given = {"sound": np.ones((2, 5, 32), np.float32)}
    result = acdc.rewrite("m", shape=["batch=2", "frames=5"], pin="gain=3", inputs=given, verify=1)
    shapes = [part.report.fixed_shapes for part in result.parts.values()]
    assert shapes == [{"x": [2, -1, 32]}, {"sound": [2, 5, 32]}]
    result.save("out")
    assert [value.name for value in onnx.load(f"out/{NAMES[0]}").graph.input] == ["x"]
    with pytest.raises(AttributeError, match="one of its parts"):
        result.to_proto()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shape frame=5", "none of the models has. Did you mean 'frames'"),
        ("--pin b=1", "none of the models has"),
        ("--cache-length 8", "no model here does"),
        ("--grad y", "--grad is for a file"),
        ("--outputs z", "--outputs is for one model"),
        ("-o m", "own folder"),
        ("-o out.onnx", "-o must name one"),
    ],
)
def test_what_cannot_be_meant_is_refused(flags, message):
    done = rewrite(f"m {flags}")
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert [path.name for path in Path().iterdir()] == ["m"]


def test_out_stays_as_it_was_if_the_last_model_fails():
    assert "2 models and 2 other files" in rewrite("m -o out").stdout
    before = held("out")
    done = rewrite("m -o out --pin gain=3 --allow Mul --allow Softplus --allow Constant")
    assert (done.exit_code, held("out")) == (1, before)
    assert "encoder_model.onnx: " in done.stderr


def test_only_acdcs_own_files_are_replaced_without_overwrite():
    assert [rewrite(f"m -o out {flag}").exit_code for flag in ("", "--pin gain=3")] == [0, 0]
    Path("out/config.json").write_text('{"mine": 1}')
    assert "--overwrite" in rewrite("m -o out").stderr
    with pytest.raises(acdc.Error, match=r"config\.json"):
        acdc.rewrite("m").save("out")
    assert rewrite("m -o out --overwrite").exit_code == 0
    assert held("out")["config.json"] == b"{}"


def test_a_folder_among_several_models_gets_a_folder():
    Path("out").mkdir()
    assert rewrite(f"m m/{NAMES[0]} -o out").exit_code == 0
    assert {"decoder_model.onnx", f"m/{NAMES[1]}"} <= held("out").keys()


def test_the_one_model_of_a_folder_may_get_state():
    Path("one").mkdir()
    text = "g (float[2] x, float[2] h) => (float[2] y) { y = Add(x, h) }"
    onnx.save(kit.parse(text), "one/model.onnx")
    files = acdc.rewrite("one", state="h=y").save("out")
    assert files == [Path("out/model.init.onnx"), Path("out/model.onnx")]
    assert kit.run(onnx.load(files[0]))["h"].tolist() == [0, 0]
