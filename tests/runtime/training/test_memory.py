"""What a run says of its memory, and what it keeps on disk in place of a copy."""

import kit
import numpy as np
import onnx
import psutil
import pytest
from equivalence import with_weights

import acdc
from acdc.ir.files import paging
from acdc.runtime.training import loop, memory

RANDOM = np.random.default_rng(0)
WIDTH = 512
FLAGS = {"loss": "mse", "optimizer": "adam"}


@pytest.fixture
def model(tmp_path):
    text = f"""g (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{
        a = MatMul(x, u) b = Tanh(a) y = MatMul(b, v) }}"""
    weights = {name: np.float32(RANDOM.normal(size=(WIDTH, WIDTH)) / 24) for name in "uv"}
    onnx.save(with_weights(kit.parse(text), **weights), path := tmp_path / "model.onnx")
    return path


def rows(count):
    return {name: np.float32(RANDOM.normal(size=(count, WIDTH))) for name in ("x", "target")}


def test_the_estimate_counts_the_state_and_grows_with_the_batch(model, monkeypatch):
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: type("Info", (), {"rss": 0}))
    step = acdc.rewrite(model, grad="y", **FLAGS)
    small, large = (memory.estimate(step, "loss", rows(n), 0).needed for n in (1, 1001))
    assert 6 <= small / (4 * WIDTH**2) <= 12
    assert 2 <= (large - small) / (1000 * 4 * WIDTH) <= 3.5  # values that a row keeps


def test_a_run_whose_state_cannot_fit_is_refused_before_its_first_step(model, monkeypatch):
    monkeypatch.setattr(memory, "_limit", lambda: 1 << 20)
    with pytest.raises(acdc.Error, match=r"slots alone need .* GB.*--lora"):
        acdc.train(model, rows(4), model.with_name("out.onnx"), **FLAGS)
    assert [file.name for file in model.parent.iterdir()] == ["model.onnx"]


def test_a_run_that_may_not_fit_says_so_in_its_plan(model, monkeypatch):
    monkeypatch.setattr(memory, "_activations", lambda *given: 1 << 50)
    history = acdc.train(model, rows(4), model.with_name("out.onnx"), **FLAGS)
    assert "may not fit: try --recompute" in history.plan.lines()["Memory"]


def test_the_first_weights_outlive_their_file(model):
    def spoil(record):
        model.write_bytes(b"")

    history = acdc.train(model, rows(4), model.with_name("out.onnx"), callback=spoil, **FLAGS)
    assert history.sample_losses[0] == pytest.approx(history.losses[0], rel=1e-5)


def test_an_interrupted_run_names_its_checkpoint_and_the_next_says_that_it_resumes(model):
    def interrupt(record):
        if record["epoch"] == 2:
            raise KeyboardInterrupt

    given, flags = (model, rows(4), model.with_name("out.onnx")), FLAGS | {"epochs": 2}
    with pytest.raises(KeyboardInterrupt, match="--resume, the run goes on from step 1"):
        acdc.train(*given, callback=interrupt, **flags)
    assert acdc.train(*given, resume=True, **flags).plan.lines()["Resumed"] == "after step 1"


@pytest.mark.parametrize("asked", [{}, {"checkpoint_every": 100}])
def test_a_short_epoch_is_not_worth_a_large_checkpoint_unless_that_is_asked(
    model, monkeypatch, asked
):
    monkeypatch.setattr(loop, "_QUICK_BYTES", 0)
    monkeypatch.setattr(loop, "_SECONDS_FOR_A_GIGABYTE", 1e9)
    out, seen = model.with_name("out.onnx"), []
    checkpoint = out.with_suffix(".checkpoint.safetensors")
    flags = FLAGS | asked | {"epochs": 2, "callback": lambda _: seen.append(checkpoint.exists())}
    acdc.train(model, rows(4), out, **flags)
    assert any(seen) == bool(asked)


def test_arrays_on_disk_leave_no_file_and_can_be_read_after_their_release(tmp_path):
    arrays = [RANDOM.normal(size=(3, 2000)).T, np.zeros((0, 2), np.int8), np.array(7, np.float16)]
    for copy, array in zip(paging.on_disk(arrays, tmp_path), arrays, strict=True):
        paging.release(copy)
        np.testing.assert_array_equal(copy, array, strict=True)
    assert not list(tmp_path.iterdir())
