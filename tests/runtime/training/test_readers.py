"""A file as people export, save or type it reads as a clean one does, or the message says why."""

from pathlib import Path

import kit
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from equivalence import with_weights

import acdc
from acdc.cli.main import main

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
