"""No command replaces or removes a data file that is not OUT's own."""

import json
import shutil
from pathlib import Path

import kit
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from click.testing import CliRunner
from onnx import numpy_helper

import acdc
from acdc.cli.main import main

SIZE = 256
ONES = np.ones((1, SIZE), np.float32)
SCALING = f"""g (float[n, {SIZE}] x) => (float[n, {SIZE}] y) <float[1] b = {{0}}> {{
    p = Mul(x, w)  y = Add(p, b) }}"""
TRAINING = {"loss": "mse", "optimizer": "sgd", "lr": 0.0001}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, factor, location=None):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    model = kit.parse(SCALING)
    model.graph.initializer.append(numpy_helper.from_array(ONES[0] * factor, "w"))
    location = location or f"{path.name}.data"
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def factor_of(path):
    return round(float(ort.InferenceSession(path).run(["y"], {"x": ONES})[0].mean()), 2)


def listing(folder="."):
    return sorted(file.name for file in Path(folder).glob("[!.]*") if file.is_file())


def train(model, output, **flags):
    acdc.train(model, {"x": ONES, "target": ONES}, output, wrt="b", **TRAINING, **flags)


WRITERS = {
    "rewrite": lambda source, path: acdc.rewrite(source).save(path),
    "train": train,
    "train, to a folder": lambda source, path: train(source, f"{path.parent}/"),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("kept", ["model_v1.onnx", "model.onnx.bak"])
@pytest.mark.parametrize("keep", [shutil.move, shutil.copy])
def test_a_model_that_was_renamed_or_copied_keeps_its_weights(writer, kept, keep):
    keep(path := write("out/model.onnx", 2), Path("out", kept))
    for factor in (3, 4):
        WRITERS[writer](write(f"new{factor}/model.onnx", factor), path)
        assert (factor_of(Path("out", kept)), factor_of(path)) == (2, factor)
    assert listing("out") == sorted([kept, "model.onnx", "model.onnx.data", "model.onnx.data2"])


@pytest.mark.parametrize("writer", WRITERS)
def test_a_data_file_of_its_own_is_replaced(writer):
    path = write("out/model.onnx", 2)
    Path("out/latest.onnx").symlink_to(path.name)
    WRITERS[writer](write("new/model.onnx", 3), path)
    assert factor_of(path) == 3
    assert listing("out") == ["latest.onnx", "model.onnx", "model.onnx.data"]


def test_a_data_file_whose_model_is_elsewhere_stays():
    (path := write("out/model.onnx", 2)).rename("away.onnx")
    acdc.rewrite(write("new/model.onnx", 3)).save(path)
    assert (factor_of(Path("away.onnx").rename("out/back.onnx")), factor_of(path)) == (2, 3)


def test_fix_spares_the_weights_of_a_renamed_model():
    write("model.onnx", 2).rename("model_v1.onnx")
    model = kit.parse(SCALING.replace("p = Mul(x, w)", "w = Neg(v)  p = Mul(x, w)"))
    model.graph.initializer.append(numpy_helper.from_array(ONES[0] * -3, "v"))
    model.graph.initializer.append(numpy_helper.from_array(ONES[0] * 0, "zeros"))
    model.graph.node.insert(2, onnx.helper.make_node("Max", ["x", "zeros"], ["z"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("z", 1, ["n", SIZE]))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    words = ["check", "model.onnx", "--fix", "--deny", "Neg", "--simplify", "--format", "json"]
    (file,) = json.loads(CliRunner().invoke(main, words).stdout)["files"]
    assert file["fixed"]["files"] == ["model.onnx.data2", "model.onnx"]
    assert (factor_of("model_v1.onnx"), factor_of("model.onnx")) == (2, 3)


def test_a_companion_spares_the_weights_of_a_renamed_one():
    step = {"grad": "y", **TRAINING}
    acdc.rewrite(write("a/model.onnx", 2), **step).save("step.onnx")
    for part in ("", ".init"):
        shutil.copy(f"step{part}.onnx", f"first{part}.onnx")
    acdc.rewrite(write("b/model.onnx", 3), **step).save("step.onnx")
    states = [acdc.Session(name).get_state()["w"][0] for name in ("first.onnx", "step.onnx")]
    assert states == [2, 3]
    acdc.rewrite("b/model.onnx").save("step.onnx")  # it needs no init model
    assert [name for name in listing() if "step.init" in name] == ["step.init.onnx.data"]
    assert acdc.Session("first.onnx").get_state()["w"][0] == 2


def test_out_cannot_be_the_data_file_of_another_model():
    write("other.onnx", 2, "weights.bin")
    with pytest.raises(acdc.Error, match=r"holds the weights of 'other\.onnx'"):
        acdc.rewrite(write("new/model.onnx", 3)).save("weights.bin")
    assert factor_of("other.onnx") == 2


def test_train_copies_no_file_over_the_weights_of_a_renamed_model():
    write("source/model.onnx", 3), write("source/vision.onnx", 4)
    Path("source/config.json").write_text("{}")
    write("out/vision.onnx", 2).rename("out/vision_v1.onnx")
    with pytest.raises(acdc.Error, match=r"holds the weights of 'out/vision_v1\.onnx'"):
        train("source", "out/")
    assert listing("out") == ["vision.onnx.data", "vision_v1.onnx"]
    Path("out/vision_v1.onnx").rename("out/vision.onnx")
    train("source", "out/", overwrite=True)
    assert factor_of("out/vision.onnx") == 4
