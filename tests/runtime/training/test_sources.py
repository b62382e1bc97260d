"""Tables of numbers, folders of images and iterables, and who watches a run."""

import json
from pathlib import Path

import kit
import numpy as np
import onnx
import pytest
import skl2onnx
import torch
import transformers
from equivalence import with_weights
from onnxruntime.quantization import quantize_dynamic
from PIL import Image
from sklearn.neural_network import MLPClassifier

import acdc

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(12, 3)).round(2).astype(np.float32)
LABELS = np.arange(12) % 2
SGD = {"optimizer": "sgd", "lr": 0.1, "threads": 1}
CLASSIFY = {"loss": "cross-entropy", **SGD}


def linear(classes=2):
    text = f"g (float[N, 3] x) => (float[N, {classes}] y) {{ y = Gemm(x, w, b) }}"
    return with_weights(kit.parse(text), w=(3, classes), b=classes)


def stored(model):
    proto = onnx.load(model) if isinstance(model, str) else model
    return {t.name: onnx.numpy_helper.to_array(t) for t in proto.graph.initializer}


def table(header="a,b,c,label", labels=LABELS):
    rows = (",".join([*map(str, x), str(y)]) for x, y in zip(X, labels, strict=True))
    return "\n".join([header, *rows])


def on_file(text, model=None, **flags):
    Path("data.csv").write_text(text, encoding="utf-8")
    return acdc.train(model or linear(), "data.csv", "out.onnx", **SGD | flags)


def test_a_table_trains_as_its_arrays_do():
    flags = {"batch_size": 5, "epochs": 2, "validation": 0.25}
    wanted = acdc.train(
        linear(), {"x": X, "target": LABELS}, "out.onnx", **CLASSIFY, **flags
    ).epochs
    assert on_file(table(), **flags).epochs == wanted
    assert on_file(table().replace(",", ";").replace(".", ","), **flags).epochs == wanted
    assert on_file(table("x,y,z,Kind", LABELS / 1), column="label=kind", **flags).epochs == wanted
    swapped = on_file(table(), column={"features": "c,B,a"}, **flags)
    assert swapped.columns["x"] == "c,b,a" and swapped.epochs != wanted


def test_a_file_for_validation_may_order_its_columns_otherwise():
    lines = (",".join(line.split(",")[::-1]) for line in table().splitlines())
    Path("other.csv").write_text("\n".join(lines), encoding="utf-8")
    same, other = (on_file(table(), validation=name) for name in ("data.csv", "other.csv"))
    assert other.epochs == same.epochs


def test_a_label_is_one_class_however_its_accent_is_stored():
    labels = ["caf\xe9", "cafe\u0301", "tea"] * 4
    assert on_file(table(labels=labels), head="auto").classes == ["caf\xe9", "tea"]


def test_a_number_is_predicted_with_mse():
    with pytest.raises(acdc.Error, match="give --loss mse"):
        on_file(table(labels=X[:, 0]))
    w = stored(model := linear(1))
    with pytest.raises(acdc.Error, match="one number for each row"):
        on_file(table(labels=LABELS * 70), model)
    loss = np.mean((X @ w["w"] + w["b"] - X[:, :1]) ** 2)
    assert on_file(table(labels=X[:, 0]), model, loss="mse").losses == pytest.approx([loss])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c,label\n1,2,3,0\n\n1,two,3,1", "line 4: 'b' must be a plain number, not 'two'"),
        ("a,b,c,label\n1,2,3,0\n1,,3,1", "line 3: 'b' is empty"),
        ("a,b,c,label\n1,2,3,0\n1,2,1", "line 3 has 3 cells"),
        ('a,b,c,label\n"1,234",2,3,0', "line 2: '1,234' in 'a' is ambiguous"),
        ("a;b;c;label\n1,5;2;3;0\n1.25;2;3;1", "line 2: 'a' has numbers such as '1.25'"),
        ("a,b,c,label\n1,2,3,0\n1,2,3,2", "line 3: the label '2' is none of the model's"),
        ("a,b,c,label\n1,2,3,cat", "line 2: the label 'cat' .* `--head auto`"),
        ('a,b,c,label\n1,2,3,0\n"1,2,3,0\n1,2,3,0', "line 3: its quotes"),
        ("a,b,c,note,label\n1,2,3,fine,0", "--column features="),
        ("1,2,3,0\n4,5,6,1", "no column seems to be the label"),
        ("a,b,class,target\n1,2,1,0", "could each be the label"),
        ("a,b,c,label\n", "it has no rows"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(text, message):
    with pytest.raises(acdc.Error, match=f"data.csv: .*{message}"):
        on_file(text)
    assert not Path("out.onnx").exists()


def test_weights_of_rows_and_balanced_classes():
    labels, weights, w = (np.arange(12) < 3).astype(int), np.arange(12) / 20, stored(linear())
    text = table(
        "a,b,c,label,sample_weight", [f"{y},{r}" for y, r in zip(labels, weights, strict=True)]
    )
    logs = torch.tensor(X @ w["w"] + w["b"]).log_softmax(1).numpy()[np.arange(12), labels]
    wanted = np.average(-logs, weights=weights / np.where(labels, 3, 9))
    history = on_file(text, class_weights="balanced", validation="data.csv", batch_size=12)
    assert [history.losses[0], history.epochs[0].validation_loss] == pytest.approx([wanted] * 2)
    assert not history.warnings


def test_a_model_that_picks_its_own_labels_takes_no_head():
    fitted = MLPClassifier((2,), random_state=0).partial_fit(X, LABELS, classes=[0, 1])
    with pytest.raises(acdc.Error, match="picks its own labels"):
        on_file(table(), skl2onnx.to_onnx(fitted, X[:1]), head="auto")


def test_a_head_replaces_a_layer_of_integers():
    onnx.save(linear(5), "float.onnx")
    quantize_dynamic("float.onnx", "int8.onnx")
    assert on_file(table(), "int8.onnx", head=2).losses == on_file(table(), head=2).losses
    on_file(table(), "int8.onnx", head=2)
    assert set(stored("out.onnx")) == {"head.weight", "head.bias"}


def image_model():
    Path("model").mkdir()
    transformers.ViTImageProcessorPil(size={"height": 4, "width": 4}).save_pretrained("model")
    text = "g (float[N, 3, 4, 4] x) => (float[N, 7] y) { f = Flatten(x) y = Gemm(f, w, b) }"
    onnx.save(with_weights(kit.parse(text), w=(48, 7), b=7), "model/model.onnx")
    return "model"


def test_images_count_as_a_viewer_shows_them():
    grey = RANDOM.integers(0, 256, (4, 6, 4), np.uint8)
    grey[3, :2] = 255
    for root in ("clean", "odd"):
        for name in ("cat/young", "dog"):
            Path(root, name).mkdir(parents=True)
    names = ["cat/a.png", "cat/young/b.PNG", "dog/c.png", "dog/d.png"]
    for name, pixels in zip(names, grey, strict=True):
        Image.fromarray(pixels).convert("RGB").save(f"clean/{name}")
    (turned := Image.Exif())[0x0112] = 6
    Image.fromarray(grey[0]).save(f"odd/{names[0]}")
    Image.fromarray(np.rot90(grey[1])).save(f"odd/{names[1]}", exif=turned)
    Image.fromarray(grey[2].astype(np.uint16) * 257).save(f"odd/{names[2]}")
    hidden = np.stack([grey[3], np.full((6, 4), 255, np.uint8)], -1)
    hidden[:2] = 0
    Image.fromarray(hidden).save(f"odd/{names[3]}")
    for junk in (".DS_Store", "cat/._a.png", "dog/Thumbs.db", "dog/notes.txt", "loose.jpg"):
        Path("odd", junk).write_text("junk")
    model = image_model()
    clean, odd = (
        acdc.train(model, d, "out/", head="auto", epochs=2, **SGD) for d in ("clean", "odd")
    )
    assert (odd.losses, odd.classes) == (clean.losses, ["cat", "dog"])
    assert odd.warnings == [
        "odd: Skipped 1 images that are in no class's folder.",
        "odd: Skipped 1 files of the type '.txt'.",
    ]
    assert {n: x.shape for n, x in stored("out/model.onnx").items()} == {
        "head.weight": (2, 48),
        "head.bias": (2,),
    }
    Path("odd/dog/e.jpg").write_text("no image")
    with pytest.raises(acdc.Error, match=r"odd: cannot read 'dog/e\.jpg'"):
        acdc.train(model, "odd", "out/", head="auto", **SGD)
    Path("parts").mkdir()
    Path("clean").rename("parts/train")
    with pytest.raises(acdc.Error, match="parts of the data, not classes"):
        acdc.train(model, "parts", "out/", head="auto", **SGD)


def batches():
    for rows in (slice(0, 5), slice(5, 6), slice(6, 12)):
        yield {
            "x": X[rows],
            "y": X[rows, :2].astype(np.float64),
            "names": ["a"],
            "scale": [1.0, 2.0],
        }


def smooth(outputs, batch):
    error = (outputs["y"] - batch["y"]) * batch["scale"]
    return (error * error).reshape(error.shape[0] * 2).sum() / (error.shape[0] + 0.5)


@pytest.mark.parametrize("form", [lambda: list(batches()), batches])
def test_any_iterable_and_any_loss_follow_pytorch(form):
    history = acdc.train(
        linear(), form(), "out.onnx", loss=smooth, epochs=2, validation=form(), **SGD
    )
    w = {name: torch.tensor(x, requires_grad=True) for name, x in stored(linear()).items()}
    optimizer = torch.optim.SGD(w.values(), 0.1)

    def loss_of(batch):
        given = {name: torch.tensor(x) for name, x in batch.items() if name != "names"}
        return smooth({"y": given["x"] @ w["w"] + w["b"]}, given)

    for batch, found in zip([*batches(), *batches()], history.losses, strict=True):
        (loss := loss_of(batch)).backward()
        assert found == pytest.approx(loss.item(), rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    held_out = np.average([loss_of(batch).item() for batch in batches()], weights=[5, 1, 6])
    assert history.epochs[-1].validation_loss == pytest.approx(held_out, rel=1e-4)
    np.testing.assert_allclose(stored("out.onnx")["w"], w["w"].detach(), atol=1e-5)


def test_a_data_loader_resumes():
    loader = torch.utils.data.DataLoader(
        [{"x": x, "labels": y} for x, y in zip(X, LABELS, strict=True)], 5
    )
    flags = {"epochs": 2, "schedule": "cosine", **CLASSIFY}
    whole = acdc.train(linear(), loader, "whole.onnx", **flags)
    flags["checkpoint"] = "saved.safetensors"
    acdc.train(
        linear(), loader, "out.onnx", callback=lambda at: at["step"] == 4 and "stop", **flags
    )
    assert acdc.train(linear(), loader, "out.onnx", resume=True, **flags).epochs == whole.epochs


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        ([(X, LABELS)], {}, "batch 1 is a tuple"),
        ([], {}, "no batch"),
        (
            [{"x": X, "target": LABELS}, {"x": X, "target": LABELS + 1}],
            {},
            "batch 2: 'target' holds 2",
        ),
        (iter([{"x": X, "target": LABELS}]), {"schedule": "cosine"}, "no len"),
        ([{"x": X}], {"loss": lambda y, batch: batch["wanted"]}, "asks for 'wanted'"),
        ([{"x": X}], {"loss": lambda y, batch: y["y"]}, r"End it with \.mean"),
    ],
)
def test_a_wrong_iterable_or_loss_is_refused(data, flags, message):
    with pytest.raises(acdc.Error, match=message):
        acdc.train(linear(), data, "out.onnx", **CLASSIFY | flags)


def overfitted(name, **flags):
    """The held-out labels are partly wrong, so their loss falls and then rises."""
    labels = (X[:, 0] > 0).astype(int)
    held_out = {"x": X, "target": labels ^ (np.arange(12) < 2)}
    flags = CLASSIFY | {"lr": 2.0, "epochs": 30, "validation": held_out} | flags
    return acdc.train(linear(), {"x": X, "target": labels}, name, **flags)


def test_the_best_epoch_is_kept_unless_the_last_is_asked_for():
    last = overfitted("last.onnx", keep_last=True)
    best = last.best.number
    assert 1 < best < 25 and f"after epoch {best}" in last.warnings[0]
    overfitted("wanted.onnx", epochs=best)
    assert overfitted("kept.onnx").kept_epoch == best
    assert len(overfitted("early.onnx", patience=2).epochs) == 1 + best + 2
    saved = {"keep_best": True, "checkpoint": "saved.safetensors"}
    overfitted("resumed.onnx", epochs=best + 1, **saved)
    overfitted("resumed.onnx", resume=True, **saved)
    for name in ("kept.onnx", "early.onnx", "resumed.onnx"):
        np.testing.assert_equal(stored(name), stored("wanted.onnx"))


def test_metrics_are_on_disk_during_the_run_and_a_resume_repeats_none():
    def watch(facts):
        assert json.loads(Path("m.jsonl").read_text().splitlines()[-1]) == facts
        if facts["step"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        overfitted("out.onnx", metrics="m.jsonl", callback=watch, epochs=4)
    history = overfitted("out.onnx", metrics="m.jsonl", resume=True, epochs=4)
    told = list(map(json.loads, Path("m.jsonl").read_text().splitlines()))
    assert [line["loss"] for line in told if "loss" in line] == history.losses
    assert [line["epoch"] for line in told if "validation_loss" in line] == [0, 1, 2, 3, 4]


def test_each_glob_has_its_rate():
    data, start = {"x": X, "target": LABELS}, stored(linear())
    acdc.train(linear(), data, "one.onnx", **CLASSIFY)
    acdc.train(linear(), data, "two.onnx", lr_for={"b*": 0.3}, **CLASSIFY)
    one, two = stored("one.onnx"), stored("two.onnx")
    np.testing.assert_equal(two["w"], one["w"])
    np.testing.assert_allclose(two["b"] - start["b"], 3 * (one["b"] - start["b"]), rtol=1e-3)
