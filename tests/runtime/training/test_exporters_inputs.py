"""`acdc train` on inputs as exporters declare them, and on folders as people keep them."""

import kit
import numpy as np
import onnx
import pytest
from autograd import normal
from equivalence import with_weights

import acdc

FIT = {"loss": "mse", "optimizer": "sgd", "lr": 0.05, "epochs": 3, "batch_size": 4}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(model, data):
    acdc.train(model, data, "out.onnx", **FIT)
    return [onnx.numpy_helper.to_array(t) for t in onnx.load("out.onnx").graph.initializer]


def scaling(sizes):
    signature = f"g (float[{sizes}] x) => (float[{sizes}] y)"
    return kit.parse(signature + " <float[1] w = {2}> { y = Mul(x, w) }")


DATA = {"x": normal(10, 2, 3), "target": normal(10, 2, 3) * 3}


def test_sizes_named_with_a_question_mark_may_differ():
    named = trained(scaling("N, H, W"), DATA)
    assert named[0] != 2
    np.testing.assert_equal(trained(scaling('"?", "?", "?"'), DATA), named)


@pytest.mark.parametrize("rows_first", [False, True])
def test_a_state_with_its_batch_on_the_second_axis(rows_first):
    def model(sizes, axis):
        return kit.parse(f"""g (float[batch, 3] x, float[{sizes}] state) => (float[batch, 3] y)
            <float[1] w = {{2}}, int64[1] axis = {{{axis}}}> {{
            h = ReduceSum<keepdims = 0>(state, axis)  s = Add(x, h)  y = Mul(s, w) }}""")

    data = {"x": normal(10, 3), "state": normal(10, 2, 3), "target": normal(10, 3) * 3}
    wanted = trained(model("batch, 2, 3", 1), data)
    data["state"] = data["state"] if rows_first else data["state"].swapaxes(0, 1)
    np.testing.assert_allclose(trained(model("2, batch, 3", 0), data)[0], wanted[0], 1e-5)


def test_a_cache_whose_width_is_only_named():
    model = kit.parse("""g (float[B, S, 16] x, int32[B] last, int32 total,
        float[B, 1, P, kv_cache_dim] past_key, float[B, 1, P, kv_cache_dim] past_value)
        => (float[B, S, 16] y) <float[1] w = {2}> { q = Mul(x, w)
        y, k, v = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
            q, q, q, past_key, past_value, last, total) }""")
    data = {"x": normal(8, 3, 16), "last": np.full(8, 2), "total": 3, "target": normal(8, 3, 16)}
    assert 0 < trained(model, data)[0] < 2


def test_a_folder_of_arrays_may_hold_what_tools_leave(tmp_path):
    (tmp_path / "data" / ".ipynb_checkpoints").mkdir(parents=True)
    for name, array in DATA.items():
        np.save(tmp_path / "data" / name, array)
    model = scaling("N, H, W")
    np.testing.assert_equal(trained(model, "data"), trained(model, DATA))


@pytest.mark.parametrize("wrong", [{"data": 3}, {"loss": 3}, {"lr": [0.1]}, {"epochs": "2"}])
def test_a_wrong_python_type_is_named(wrong):
    arguments = {"model": scaling("N, H, W"), "data": DATA, "output": "out.onnx"} | FIT | wrong
    with pytest.raises(acdc.Error, match=f"{next(iter(wrong))} must be"):
        acdc.train(**arguments)


def test_embedded_state_leaves_no_old_init_model(tmp_path):
    step = {"grad": "y", "loss": "mse", "optimizer": "sgd"}
    acdc.rewrite(scaling("N"), **step).save("step.onnx")
    assert (tmp_path / "step.init.onnx").exists()
    acdc.rewrite(scaling("N"), embed_state=True, **step).save("step.onnx")
    assert not (tmp_path / "step.init.onnx").exists()


def test_made_up_images_have_the_channels_that_the_first_layer_takes():
    text = "g (float[n, channels, h, w] x) => (float[] y) { y = Conv(x, filters) }"
    model = with_weights(kit.parse(text), filters=(2, 3, 1, 1))
    checks = acdc.rewrite(model, grad="y", wrt="x", verify=True).report.checks
    assert {check.status for check in checks} == {"passed"}
