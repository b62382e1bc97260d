import json

import kit
import language
import numpy as np
import onnx
import pytest
from judged import compared
from PIL import Image

import acdc

PAIR = "(float[B, 4] x) => (float[] y)", "y = Neg(x)", "c = Min(x, top)  y = Neg(c)"
TOP = "float top = {5}"


def test_only_the_users_examples_count():
    rows = np.ones((30, 4), np.float32)
    assert not compared(*PAIR, TOP).agree
    found = compared(*PAIR, TOP, data={"x": rows, "target": np.arange(30)})
    assert (found.agree, found.inputs) == (True, "30 examples of the data")
    rows[22, 1] = 6
    found = compared(*PAIR, TOP, data={"x": rows})
    assert not found.agree and "23" in found.checks[0].detail.partition("(on example")[2]


def test_a_fixed_batch_is_filled_and_other_inputs_may_be_given(tmp_path):
    np.savez(path := tmp_path / "rows.npz", x=np.arange(20.0).reshape(5, 4) / 3)
    signature = "(float[2, 4] x, float top) => (float[] y)"
    assert compared(signature, *PAIR[1:], data=path, inputs={"top": 7}).agree
    assert not compared(signature, *PAIR[1:], data=path, inputs={"top": 6}).agree


def test_a_table_gives_its_columns(tmp_path):
    (path := tmp_path / "rows.csv").write_text("a,b,c,d\n1,2,3,4\n1,2,9,4\n")
    found = compared(*PAIR, TOP, data=path)
    assert "is -5, not -9" in found.checks[0].detail


@pytest.mark.parametrize(
    ("name", "text", "column"),
    [
        ("t.txt", "plain words\nand a ~\n", ()),
        ("t.csv", "id,review\n1,plain words\n2,and a ~\n", "text=review"),
        ("t.jsonl", "\n".join(json.dumps({"text": t, "label": 1}) for t in ("a", "~")), ()),
    ],
)
def test_texts_pass_through_the_tokenizer_beside_the_model(tmp_path, name, text, column):
    language.bert(folder := tmp_path / "bert")
    rare = language.tokenizer().convert_tokens_to_ids("~")

    def clip_ids(model, context):
        op, ids = acdc.Builder(model), model.graph.inputs[0]
        node, index = next(use for use in ids.uses() if use.node.op_type == "Gather")
        op.insert_before(node, clipped := op.Where(op.Equal(ids, rare), 0, ids))
        node.replace_input_with(index, clipped.value)

    flags = {"verify": True, "data": tmp_path / name, "column": column}
    flags["pipeline"] = acdc.default_pipeline().insert_after("normalize", clip_ids)
    (tmp_path / name).write_text(text.replace("~", "b"))
    assert name in acdc.rewrite(folder / "model.onnx", **flags).report.verified_on
    (tmp_path / name).write_text(text)
    with pytest.raises(acdc.VerificationError, match=name):
        acdc.rewrite(folder / "model.onnx", **flags)


def test_images_need_no_folder_for_each_class(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for shade in (0, 90, 255):
        Image.new("RGB", (12, 9), (shade, 3, 3)).save(photos / f"{shade}.png")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    model = kit.parse("g (float[B, 3, 8, 8] pixel_values) => (float[] y) { y = Neg(pixel_values) }")
    onnx.save(model, path := tmp_path / "model.onnx")
    report = acdc.rewrite(path, simplify=True, verify=True, data=photos).report
    assert report.verified_on.startswith("3 examples of")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"xs": np.ones((2, 4))}, "'xs' is no input of the model"),
        ({"x": np.ones((2, 5))}, r"'x'.*\[2, 5\]"),
        ({"x": np.ones((0, 4))}, "no rows"),
    ],
)
def test_data_that_does_not_fit_is_refused(data, message):
    with pytest.raises(acdc.Error, match=message):
        compared(*PAIR, TOP, data=data)


def test_data_without_a_check_is_refused():
    with pytest.raises(acdc.Error, match="Add --verify, --on or --quantize"):
        acdc.rewrite(kit.parse(f"g {PAIR[0]} {{ {PAIR[1]} }}"), data={"x": np.ones((2, 4))})
