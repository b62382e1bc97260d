"""A file as people export, save or type it reads as a clean one does, or the message says why."""

import gzip
import io
import json
import zipfile
from pathlib import Path

import kit
import language
import numpy as np
import onnx
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import transformers
from click.testing import CliRunner
from equivalence import with_weights
from PIL import Image

import acdc
from acdc.cli.main import main
from acdc.runtime.readers import DataPaths, Request
from acdc.runtime.readers.columns import Table
from acdc.runtime.readers.labels import Labels
from acdc.runtime.readers.tokens import Tokens

X = np.random.default_rng(0).normal(size=(12, 3)).round(2).astype(np.float32)
LABELS = np.arange(12) % 2
SGD = {"optimizer": "sgd", "lr": 0.1, "threads": 1, "loss": "cross-entropy"}


def linear():
    text = "g (float[N, 3] x) => (float[N, 2] y) { y = Gemm(x, w, b) }"
    return with_weights(kit.parse(text), w=(3, 2), b=2)


def save_rows(name, rows):
    if name.endswith(".npz"):
        np.savez(name, x=X[rows], target=LABELS[rows])
    else:
        table = np.c_[X, LABELS][rows]
        np.savetxt(name, table, delimiter=",", header="a,b,c,label", comments="")
    return name


@pytest.mark.parametrize("suffix", [".csv", ".npz"])
def test_several_files_are_one_data_set(suffix):
    whole = save_rows(f"whole{suffix}", slice(12))
    parts = [save_rows(f"a{suffix}", slice(5)), save_rows(f"b{suffix}", slice(5, 12))]
    one, two = (acdc.train(linear(), d, "out.onnx", batch_size=4, **SGD) for d in (whole, parts))
    assert two.losses == one.losses
    onnx.save(linear(), "in.onnx")
    twice = f"--data {parts[0]} --data {parts[1]}"
    for command, wanted in (
        (f"train in.onnx {twice} -o new.onnx --optimizer sgd --loss cross-entropy", "for 1 step"),
        (f"compare in.onnx in.onnx {twice}", "12 examples"),
        (f"rewrite in.onnx {twice} --verify -o same.onnx", "12 examples"),
    ):
        assert wanted in CliRunner().invoke(main, command).output


def test_files_that_do_not_go_together_are_refused():
    save_rows("a.csv", slice(5)), save_rows("a.npz", slice(5))
    np.savez("b.npz", x=X[:, :2], target=LABELS)
    Path("b.csv").write_text("a,b,c,label\n1,2,three,0")
    for data, message in (
        (["a.csv", "a.npz"], "'a.csv' holds a table, and 'a.npz' holds arrays"),
        (["a.npz", "b.npz"], "b.npz: 'x' has the shape"),
        (["a.csv", "b.csv"], "line 2 of b.csv: 'c' must be a plain number"),
    ):
        with pytest.raises(acdc.Error, match=message):
            acdc.train(linear(), data, "out.onnx", **SGD)


def saved(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def table_of(path, split="train"):
    return Table(DataPaths.of(path, split), {})


def cells_of(path, split="train"):
    return [row.record.cells for row in table_of(path, split)]


def workbook(name, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def parquet(name, rows, **features):
    noted = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, metadata=noted), name)
    return name


def class_label(*names):
    return {"_type": "ClassLabel", "names": names}


def labels_of(*written, declared=()):
    labels = Labels.of(np.array(written))
    labels.declare(declared)
    return labels


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("a\tlabel\n1,200\t0\n3.5\t0", [1200, 3.5]),
        ("a\tlabel\n1,200\t0\n0,500\t0", [1.2, 0.5]),
        ("a;label\n12.500;0\n1.250.000;0", [12500, 1250000]),
        ("a;label\n12.500;0\n0.125;0", [12.5, 0.125]),
        ("a;label\n12.500;2,5\n-1 200;0", [12500, -1200]),
        ('a,label\n"1,200.5",0\n12.500,0', [1200.5, 12.5]),
        ('a,label\n12.500,"1,2"\nTRUE,0', [12.5, 1]),
    ],
)
def test_a_mark_in_a_number_goes_by_its_column_or_else_by_its_file(text, wanted):
    assert [row.number("a") for row in table_of(saved("data.csv", text))] == wanted


@pytest.mark.parametrize("number", ["1,200", "12.500"])
def test_a_label_that_reads_both_ways_is_refused_until_one_digit_is_added(number):
    def labels(first):
        (table := table_of(saved("data.tsv", f"a\tlabel\nx\t{first}\ny\t7"))).take("label")
        return [float(row.label()) for row in table]

    with pytest.raises(acdc.Error, match=f"ambiguous.* write this one as {number}0"):
        labels(number)
    assert labels(f"{number}0") == [float(number.replace(",", ".")), 7]


@pytest.mark.parametrize("texts", [['"open', "plain", 'shut"'], ['"a" b', "c"], ['"open', "d"]])
def test_a_quote_is_text_in_a_file_with_tabs_and_no_quoting(texts):
    name = saved("data.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert [cells["text"] for cells in cells_of(name)] == texts


def test_a_stray_quote_among_quoted_cells_is_refused():
    name = saved("data.tsv", 'text\tlabel\n"two\nlines"\t0\n"open\t1\nshut"\t0\n')
    with pytest.raises(acdc.Error, match=r"line 4: a quote .* swallow"):
        cells_of(name)


ROWS = [{"text": "good, very", "label": "up"}, {"text": "bad", "label": "down"}]
CSV = 'text,label\n"good, very",up\nbad,down\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("title.csv", f"Reviews\n\n{CSV}"),
        ("padded.csv", f"Reviews,\nMarch,\n,\n{CSV}"),
        ("commas.csv", "Reviews, March\ntext;label\ngood, very;up\nbad;down"),
        ("joined.csv", CSV.replace("bad", "text,label\nbad")),
        ("margin.csv", 'text,label,,\n"good, very",up,,\nbad,down,,\n'),
        ("data.CSV.gz", gzip.compress(CSV.encode("utf-16"))),
        ("data.jsonl.gz", gzip.compress("\n".join(map(json.dumps, ROWS)).encode())),
        ("line.json", json.dumps({"version": 1, "data": ROWS})),
        ("indented.json.gz", gzip.compress(json.dumps({"reviews": ROWS}, indent=1).encode())),
        ("frame.json", json.dumps({n: dict(enumerate(r[n] for r in ROWS)) for n in ROWS[0]})),
    ],
    ids=lambda given: "" if len(given) > 20 else given,
)
def test_a_table_has_the_same_rows_however_it_is_wrapped(name, content):
    assert cells_of(saved(name, content)) == ROWS


def test_one_chat_is_no_wrapper_of_rows():
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    assert cells_of(saved("one.json", json.dumps(chat))) == [chat]


def test_squad_has_a_row_for_each_question():
    answers = [{"text": "b", "answer_start": 2}]
    asked = [{"question": "one", "answers": answers}, {"question": "two", "answers": []}]
    article = {"title": "T", "paragraphs": [{"context": c, "qas": asked} for c in ("a b", "c b")]}
    found = cells_of(saved("squad.json", json.dumps({"data": [article]})))
    assert found == [{"context": c, **one} for c in ("a b", "c b") for one in asked]


def test_a_workbook_trains_as_its_table_does():
    rows = [["Measurements"], [], ["a", "b", "c", "label"], *np.c_[X, LABELS].tolist()]
    notes = [["Read me"], ["From March"]]
    names = save_rows("data.csv", slice(12)), workbook("data.xlsx", notes=notes, data=rows)
    one, two = (acdc.train(linear(), name, "out.onnx", **SGD).losses for name in names)
    assert two == one
    with pytest.raises(acdc.Error, match="the sheets 'old', 'new' could each be"):
        cells_of(workbook("two.xlsx", old=rows, new=rows))
    with pytest.raises(acdc.Error, match="row 16: 'label' is empty"):
        acdc.train(linear(), workbook("gap.xlsx", a=[*rows, [1, 2, 3, "#N/A"]]), "out.onnx", **SGD)
    (table := table_of(workbook("typed.xlsx", a=[["a", "label"], [1, 1.234]]))).take("label")
    assert [row.label() for row in table] == ["1.234"]


def test_a_bomb_or_a_broken_download_is_refused_before_its_first_row():
    bomb = CSV.encode() + b"a,b\n" * 9_000_000
    with zipfile.ZipFile("bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bomb)
    for name, message in (
        (saved("bomb.csv.gz", gzip.compress(bomb)), "over 200 times its size"),
        ("bomb.xlsx", "over 200 times its size"),
        (saved("cut.csv.gz", gzip.compress(CSV.encode())[:-9]), "cannot unpack it"),
        (saved("a.parquet", "version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
    ):
        with pytest.raises(acdc.Error, match=f"{name}: .*{message}"):
            table_of(name)


def folder_of(*names):
    for name in names:
        saved(f"set/{name}", json.dumps({"text": name}))
    return "set"


def files_read(folder, split="train"):
    return [cells["text"] for cells in cells_of(folder, split)]


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        (["data/train-0-of-2.jsonl", "data/train-1-of-2.jsonl"], ["data/test-0-of-1.jsonl"]),
        (["train/0.json", "train/1.json"], ["test/0.json", "train/state.json", "figure.png"]),
        (["a.jsonl", "b.jsonl"], ["dataset_infos.json", "notes.txt", ".cache/c.jsonl"]),
        (["myTrain.jsonl"], ["train_and_test.jsonl"]),
    ],
)
def test_a_folder_gives_the_shards_for_training(wanted, others):
    assert files_read(folder_of(*wanted, *others, "README.md")) == wanted


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["test.jsonl", "data.jsonl"], "no train split"),
        (["cola/train.jsonl", "sst2/train.jsonl"], "could each start the data"),
        (["train_sft-0.jsonl", "train_gen-0.jsonl"], "could each start the data"),
    ],
)
def test_a_folder_without_one_split_for_training_is_refused(names, message):
    with pytest.raises(acdc.Error, match=f"set: .*{message}"):
        files_read(folder_of(*names))


def test_a_readme_says_which_file_is_of_which_split():
    listed = "[{split: test, path: a.jsonl}, {split: train, path: b*}, {split: dev, path: c*}]"
    saved("set/README.md", f"---\nconfigs:\n- config_name: default\n  data_files: {listed}\n---\n")
    folder = folder_of("a.jsonl", "b.jsonl", "c.jsonl")
    assert (files_read(folder), files_read(folder, "validation")) == (["b.jsonl"], ["c.jsonl"])


def test_a_folder_for_validation_gives_its_split_and_the_run_says_what_is_left_out():
    Path("set").mkdir()
    names = save_rows("set/train.csv", slice(8)), save_rows("set/valid.csv", slice(8, 12))
    apart = acdc.train(linear(), names[0], "out.onnx", validation=names[1], **SGD | {"lr": 0.01})
    whole = acdc.train(linear(), "set", "out.onnx", validation="set", **SGD | {"lr": 0.01})
    assert whole.epochs == apart.epochs
    assert "set: Read one split, and left out 'valid.csv'." in whole.warnings


def test_parquet_names_its_classes_and_a_row_without_one_is_left_out():
    rows = [{"x": x.tolist(), "label": int(y)} for x, y in zip(X, LABELS, strict=True)]
    name = parquet(
        "data.parquet", [rows[0] | {"label": -1}, *rows], label=class_label("up", "down")
    )
    named = acdc.train(linear(), name, "out.onnx", head="auto", **SGD)
    bare = acdc.train(linear(), save_rows("data.csv", slice(12)), "out.onnx", head="auto", **SGD)
    assert (named.classes, named.losses) == (["up", "down"], bare.losses)
    assert "data.parquet: Left out 1 rows whose label is -1, which means none." in named.warnings
    other = parquet("other.parquet", rows, label=class_label("down", "up"))
    with pytest.raises(acdc.Error, match="an earlier file's 'up', 'down'"):
        acdc.train(linear(), [name, other], "out.onnx", head="auto", **SGD)


def test_parquet_names_the_tags_in_a_list():
    feature = {"_type": "List", "feature": class_label("O", "B-PER")}
    table = table_of(parquet("data.parquet", [{"ner_tags": [1, -1, 0]}], ner_tags=feature))
    table.take("tags")
    (row,) = table
    assert (row.parsed("ner_tags"), row.class_names) == ([1, -100, 0], ["O", "B-PER"])


@pytest.mark.parametrize(
    ("classes", "wanted"),
    [
        (["POS", "NEG"], [1, 0]),
        (["neg", "neutral", "pos"], [0, 2]),
        (["LABEL_0", "LABEL_1"], [0, 1]),
        (["NEGATIVE", "POSITIVE"], [0, 1]),
    ],
)
def test_a_files_classes_meet_the_models_by_name_or_else_by_place(classes, wanted):
    assert labels_of(0, 1, declared=["neg", "pos"]).numbered(classes, None).tolist() == wanted


@pytest.mark.parametrize("classes", [["POSITIVE", "NEGATIVE"], ["bad", "fair", "good"]])
def test_a_files_classes_that_are_not_the_models_are_refused(classes):
    with pytest.raises(acdc.Error, match="'neg' is none of the model's"):
        labels_of(0, 1, declared=["neg", "pos"]).numbered(classes, None)


@pytest.mark.parametrize(
    ("written", "classes", "places"),
    [
        (["1234", "01234", "99"], ["99", "01234", "1234"], [2, 1, 0]),
        ([str(10**18 + 1), str(10**18)], [str(10**18), str(10**18 + 1)], [1, 0]),
        (["True", "1", "false", "1.0"], ["0", "1"], [1, 1, 0, 1]),
        (["True", "half", "false"], ["false", "half", "True"], [2, 1, 0]),
    ],
)
def test_labels_are_one_class_only_if_they_mean_the_same(written, classes, places):
    labels = labels_of(*written)
    assert (labels.classes(None), labels.numbered(classes, None).tolist()) == (classes, places)


def test_codes_and_truths_serve_as_numbers():
    truths = labels_of("true", "False")
    assert truths.are_shares and truths.values().tolist() == [1, 0]
    assert truths.numbered(["TRUE", "FALSE"], 2).tolist() == [0, 1]
    assert truths.numbered(["LABEL_0", "LABEL_1"], 2).tolist() == [1, 0]
    assert labels_of("01", "00").numbered([], 2).tolist() == [1, 0]
    assert labels_of("2", "1").numbered(["01", "02", "03"], 3).tolist() == [1, 0]
    assert labels_of("01", "00").identity() == labels_of("1", "0").identity()


GREY = np.random.default_rng(0).integers(0, 256, (4, 4, 4), np.uint8)


def image_model(side=4):
    transformers.ViTImageProcessorPil(size={"height": side, "width": side}).save_pretrained("model")
    text = "g (float[N, 3, 4, 4] x) => (float[N, 2] y) { f = Flatten(x) y = Gemm(f, w, b) }"
    onnx.save(with_weights(kit.parse(text), w=(48, 2), b=2), "model/model.onnx")
    return "model"


def encoded(pixels, kind):
    Image.fromarray(pixels).save(stream := io.BytesIO(), kind)
    return stream.getvalue()


def image_folder(root, images=GREY, kind="png", classes=("cat", "dog")):
    for number, pixels in enumerate(images):
        saved(f"{root}/{classes[number // 2]}/{number}.{kind}", encoded(pixels, kind))
    return root


def test_images_count_alike_in_32_bits_in_parquet_and_in_several_folders():
    def run(data):
        history = acdc.train(model, data, "out.onnx", head="auto", **SGD)
        return history.classes, history.losses

    model, whole = image_model(), GREY.astype(np.int32)
    wanted = run(image_folder("clean"))
    deep = [whole, whole * 257, whole << 23, np.float32(GREY), np.float32(GREY / 255)]
    for number, images in enumerate(deep):
        assert run(image_folder(f"deep{number}", images, "tiff")) == wanted
    files = [{"bytes": encoded(pixels, "png"), "path": None} for pixels in GREY]
    rows = [{"img": file, "label": number // 2} for number, file in enumerate(files)]
    assert run(parquet("images.parquet", rows, label=class_label("cat", "dog"))) == wanted
    halves = image_folder("one", GREY[:2]), image_folder("two", GREY[2:], classes=["dog"])
    assert run(halves) == wanted
    for images, message in ((GREY / 100, "unclear which value is white"), (-whole, "below zero")):
        with pytest.raises(acdc.Error, match=message):
            run(image_folder("odd", np.float32(images), "tiff"))


def test_folders_for_splits_are_no_classes():
    model = image_model()
    for part in ("seg_train", "seg_test", "seg_pred"):
        image_folder(f"parts/{part}")
    with pytest.raises(acdc.Error, match=r"parts of the data, not classes.*parts.seg_train"):
        acdc.train(model, "parts", "out.onnx", head="auto", **SGD)
    names = ["bullet_train", "freight_train"]
    trains = image_folder("trains", classes=names)
    assert acdc.train(model, trains, "out.onnx", head="auto", **SGD).classes == names


def test_missing_or_wrong_image_settings_are_told_with_their_remedy():
    model, data = image_model(side=8), image_folder("images")
    with pytest.raises(acdc.Error, match=r'8 by 8 pixels.*{"height": 4, "width": 4}'):
        acdc.train(model, data, "out.onnx", head="auto", **SGD)
    Path("model/model.onnx").rename("alone.onnx")
    with pytest.raises(acdc.Error, match=r"Give --processor .*preprocessor_config\.json"):
        acdc.train("alone.onnx", data, "out.onnx", head="auto", **SGD)


def test_a_huge_cell_is_cut_before_the_tokenizer_sees_it(monkeypatch):
    language.tokenizer().save_pretrained("model")
    tokens = Tokens(Request({}, "model", dict, {}, max_length=256))
    encode = type(tokens.tokenizer).__call__

    def watched(tokenizer, text, **flags):
        assert len(text) < 100_000
        return encode(tokenizer, text, **flags)

    monkeypatch.setattr(type(tokens.tokenizer), "__call__", watched)
    (cells,) = cells_of(saved("data.csv", f"text,label\n{'some words ' * 1_000_000},1"))
    assert len(tokens.encoded(cells["text"])["input_ids"]) == 256
