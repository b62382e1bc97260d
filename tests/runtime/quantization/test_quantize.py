"""`--quantize`, judged on stock onnxruntime, and on inputs that it has not seen."""

import json
from pathlib import Path

import kit
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from narrowing import cnn, distance, layered, mlp, normal, share
from onnx.reference import ReferenceEvaluator

import acdc
from acdc.cli.main import main

ROWS, UNSEEN = {"x": normal(128, 128)}, normal(64, 128, seed=1)
IMAGES = {"x": normal(32, 3, 16, 16)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(words):
    return CliRunner().invoke(main, words.split())


def stored(result, dtype):
    tensors = map(onnx.numpy_helper.to_array, result.to_proto().graph.initializer)
    return [x for x in tensors if x.dtype == dtype and x.size > 500]


@pytest.mark.parametrize(("type", "size"), [("float16", 0.52), ("int8", 0.29), ("int4", 0.2)])
def test_the_error_that_is_reported_holds_for_other_inputs(type, size):
    result = acdc.rewrite(model := mlp(), quantize=type, data=ROWS)
    done = result.report.quantization
    assert done.error <= done.max_error and done.examples == (96, 32)
    assert share(model, result) < size
    assert 0 < distance(model, result, x=UNSEEN) < 1.25 * done.error


def test_a_smaller_allowance_gives_a_larger_model():
    rough, fine = (
        acdc.rewrite(mlp(), quantize="int4", data=ROWS, max_error=x) for x in (0.2, 0.02)
    )
    assert distance(mlp(), fine, x=UNSEEN) < 0.022 < distance(mlp(), rough, x=UNSEEN)
    assert share(mlp(), rough) < share(mlp(), fine) < 0.35


def test_four_bits_need_no_optimizer():
    result = acdc.rewrite(mlp(), quantize="int4", data=ROWS)
    plain, optimized = (kit.run(result, optimize, x=UNSEEN)["features"] for optimize in (0, 1))
    np.testing.assert_allclose(plain, optimized, atol=1e-2)


def test_the_same_command_gives_the_same_file():
    a, b = (acdc.rewrite(mlp(), quantize="int4", data=ROWS).to_proto() for _ in range(2))
    assert a == b


def test_no_pair_of_products_can_saturate_16_bits():
    result = acdc.rewrite(mlp(), quantize="int8", data=ROWS, target="qnn", shape="n=1")
    assert max(abs(x.astype(int)).max() for x in stored(result, np.int8)) * 255 * 2 < 2**15


@pytest.mark.parametrize("target", ["qnn", "rknn", "tensorrt"])
def test_a_chip_gets_whole_groups_in_its_own_form(target):
    result = acdc.rewrite(cnn(), quantize="int8", data=IMAGES, target=target, shape="n=1")
    assert not result.report.approximated
    for node in (node for node in result.model.graph if node.op_type == "Conv"):
        assert [x.producer().op_type for x in node.inputs[:2]] == ["DequantizeLinear"] * 2
    assert distance(cnn(), result, x=normal(1, 3, 16, 16, seed=1)) < 0.05
    result.save("out.onnx")
    assert command(f"check out.onnx --target {target}").exit_code == 0


def test_a_detectors_scores_count_beside_its_boxes():
    text = """g (float[n, 128] x) => (float[n, 128] y) <float far = {640}, float rare = {-6}> {
        a = MatMul(x, w) boxes = Mul(a, far) b = MatMul(x, v) c = Add(b, rare) scores = Sigmoid(c)
        y = Concat<axis = 1>(boxes, scores) }"""
    model = layered(text, w=(128, 64), v=normal(128, 64, seed=5) / 4)
    result = acdc.rewrite(model, quantize="int4", data=ROWS, max_error=0.1)
    found, right = (kit.run(one, x=UNSEEN)["y"][:, 64:] for one in (result, model))
    assert abs(found - right).sum() / right.sum() < 0.09
    assert "int8 in blocks of 64" in result.report.quantization.forms


def test_one_loud_channel_does_not_drown_the_others():
    loud = np.where(np.arange(256) == 3, np.float32(300), np.float32(1))
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in mlp().graph.initializer}
    model = mlp(w=weights["w"] * loud, v=weights["v"] / loud[:, None])
    result = acdc.rewrite(model, quantize="int8", data=ROWS, target="qnn", shape="n=1")
    assert result.report.quantization.forms == {"int8 static": 3}
    assert distance(model, result, x=UNSEEN[:1]) < 0.07


@pytest.mark.parametrize("data", [ROWS, None], ids=["real", "made up"])
def test_what_would_overflow_float16_stays_wide(data):
    text = """g (float[n, 128] x) => (float[n, 128] features) <float loud = {3e4}> {
        t = Tanh(x) a = MatMul(t, w) b = Mul(a, loud) [inner] c = MatMul(b, v)
        d = LpNormalization(c) e = MatMul(d, u) f = Relu(e) features = MatMul(f, z) }"""
    model = layered(text, **dict.fromkeys("wvuz", (128, 128)))
    result = acdc.rewrite(model, quantize="float16", data=data)
    (found,) = ReferenceEvaluator(result.to_proto()).run(None, {"x": UNSEEN})  # in real float16
    np.testing.assert_allclose(found, kit.run(model, x=UNSEEN)["features"], atol=1e-3)
    assert "limit" in result.report.quantization.wide["inner"] and share(model, result) < 0.52
    assert any("--data would tell" in note for note in result.report.warnings) == (data is None)


def test_a_tied_embedding_is_stored_once():
    text = """g (int64[n, 12] input_ids) => (float[n, 12, 600] logits) {
        a = Gather(table, input_ids) b = MatMul(a, w) logits = MatMul(b, head) }"""
    table = normal(600, 64) / 3
    model = layered(text, table=table, w=(64, 64), head=table.T.copy())
    tokens = np.random.default_rng(0).integers(0, 600, (80, 12))
    result = acdc.rewrite(model, quantize="int4", data={"input_ids": tokens[:64]})
    assert share(model, result) < 0.12 and distance(model, result, input_ids=tokens[64:]) < 0.2


def test_a_branch_that_no_example_takes_stays_as_it_is():
    text = """g (float[n, 128] x, bool which) => (float[n, 128] features) {
        features = If(which) <
            then_branch = a () => (float[n, 128] p) { [taken] p = MatMul(x, w) },
            else_branch = b () => (float[n, 128] q) { [other] q = MatMul(x, v) }> }"""
    model = layered(text, w=(128, 128), v=(128, 128))
    result = acdc.rewrite(model, quantize="int8", data=ROWS, inputs={"which": np.array(True)})
    assert result.report.quantization.wide["other"] == "no example shows its effect"
    errors = [distance(model, result, x=UNSEEN, which=np.array(way)) for way in (True, False)]
    assert 0 < errors[0] < 0.07 and errors[1] < 1e-6


def test_a_states_rows_may_come_first_though_its_batch_does_not():
    text = """g (float[batch, 128] x, float[2, batch, 128] state) => (float[2, batch, 128] y) {
        a = MatMul(x, w) y = Add(a, state) }"""
    model, states = layered(text, w=(128, 128)), normal(128, 2, 128)
    a, b = (
        acdc.rewrite(model, quantize="int8", data=ROWS | {"state": x}).to_proto()
        for x in (states, states.swapaxes(0, 1))
    )
    assert a == b


def test_the_summary_and_a_data_file():
    onnx.save(mlp(), "m.onnx", save_as_external_data=True, location="m.data")
    np.savez("rows.npz", **ROWS)
    done = command("rewrite m.onnx --quantize int8 --data rows.npz --verify -o out.onnx")
    assert all(word in done.stdout for word in ("size", "time", "of 0.1 allowed", "32 more"))
    assert Path("out.onnx.data").stat().st_size < 0.32 * Path("m.data").stat().st_size
    facts = json.loads(command("rewrite m.onnx --quantize float16 --format json").stdout)
    assert facts["quantization"]["error"] < 0.01


def test_an_allowance_that_leaves_no_gain_writes_nothing():
    onnx.save(mlp(), "m.onnx")
    np.savez("rows.npz", **ROWS)
    done = command("rewrite m.onnx --quantize int8 --data rows.npz --max-error 1e-6 -o out.onnx")
    assert (done.exit_code, Path("out.onnx").exists()) == (1, False)
    assert "of the size, and an error of 0.0" in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"quantize": "int8"}, "Give --data"),
        ({"max_error": 0.1}, "needs --quantize"),
        ({"quantize": "int9"}, "Did you mean"),
        ({"quantize": "float16", "max_error": 0}, "above zero"),
        ({"quantize": "float16", "grad": "features"}, "Quantize first"),
        ({"quantize": "int8", "data": {"x": UNSEEN[:3]}}, "about 100 examples"),
    ],
)
def test_what_cannot_be_meant_is_refused(flags, message):
    with pytest.raises(acdc.Error, match=message):
        acdc.rewrite(mlp(), **flags)


def test_a_quantized_model_is_not_quantized_again():
    with pytest.raises(acdc.Error, match="quantized already"):
        acdc.rewrite(
            acdc.rewrite(mlp(), quantize="int4", data=ROWS).to_proto(), quantize="int8", data=ROWS
        )


@pytest.mark.parametrize(
    "flags", [{"quantize": x} for x in ("float16", "int8", "int4")] + [{"target": "cuda"}], ids=str
)
def test_adapters_train_on_the_result(flags):
    acdc.rewrite(mlp(), data=ROWS, **{"quantize": "int8"} | flags).save("small.onnx")
    data = ROWS | {"target": kit.run(mlp(u=normal(128, 32, seed=9) / 11), **ROWS)["features"]}
    adapters = {"lora": ["second", "third"], "rank": 16, "optimizer": "adam", "lr": 0.01}
    acdc.train("small.onnx", data, output="tuned.onnx", loss="mse", epochs=10, **adapters)
    before, after = (
        np.square(kit.run(onnx.load(name), **ROWS)["features"] - data["target"]).mean()
        for name in ("small.onnx", "tuned.onnx")
    )
    assert after < 0.4 * before
