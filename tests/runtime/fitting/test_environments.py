"""`--python`, with an environment that holds NumPy and nothing else."""

import venv
from pathlib import Path

import kit
import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from acdc.cli.main import main
from acdc.runtime.adapters import ADAPTERS

PLUGIN = """
import os, sys
import acdc, numpy

@acdc.register_runtime("bare")
def run(model, inputs, outputs):
    with open({log!r}, "a") as log:
        print(os.getpid(), sys.prefix, hasattr(acdc, "rewrite"), file=log)
    return [numpy.maximum(inputs["x"], 0)]
"""


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setitem(ADAPTERS, "bare", None)
    venv.create("env", symlinks=True)
    (packages,) = Path("env").glob("**/python*/site-packages")
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    Path("plugin.py").write_text(PLUGIN.format(log=str(tmp_path / "log")))
    onnx.save(kit.parse("g (float[N, 3] x) => (float[N, 3] y) { y = Relu(x) }"), "m.onnx")


def rewrite(*flags):
    return CliRunner().invoke(main, ["rewrite", "m.onnx", "--plugin", "plugin.py", *flags])


@pytest.mark.parametrize("python", ["env/bin/python", "env"])
def test_one_process_there_serves_all_runs(python, tmp_path):
    assert rewrite("--on", "bare", "--python", python).exit_code == 0
    first, *others = Path("log").read_text().splitlines()
    assert first.split()[1:] == [str(tmp_path / "env"), "False"] and set(others) == {first}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--on ncnn --python env", "env/bin/python -m pip install 'ncnn>="),
        ("--on tract --python nowhere", "'nowhere', which is no interpreter"),
        ("--on tract --chip rk3588", "--chip is for qnn, rknn, tensorrt"),
        ("--python env", "need --on"),
    ],
)
def test_a_wrong_call_names_its_remedy(flags, message):
    finished = rewrite(*flags.split())
    assert finished.exit_code == 2 and message in finished.output
