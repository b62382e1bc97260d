"""Each sample, run as its reader would run it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def python(tmp_path):
    def run(*arguments):
        words = [ROOT / word if word.startswith("samples/") else word for word in arguments]
        finished = subprocess.run(
            [sys.executable, *words], cwd=tmp_path, capture_output=True, text=True
        )
        assert finished.returncode == 0, finished.stderr
        run.stderr = finished.stderr
        return finished.stdout

    return run


@pytest.mark.slow
def test_the_readmes_first_command(python):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    command = re.search(r"\.venv/bin/acdc (rewrite .*)", readme)[1]
    assert "Verified: 4 passed" in python("-m", "acdc.cli", *command.split(), "-o", "out.onnx")


def test_ordered_writes(python):
    before, after = python("samples/ordered_writes.py").splitlines()
    assert "Deposit, PayInterest, Withdraw" not in before
    assert after.endswith("Deposit, PayInterest, Withdraw; balance 1100")


def test_token_saliency(python):
    rows = [line.split() for line in python("samples/token_saliency.py").splitlines()]
    assert max(rows, key=lambda row: float(row[1]))[0] == "dog"


def test_custom_pass(python):
    assert python("samples/custom_pass.py").splitlines() == [
        "p = [0.25, 0.75]: entropy 0.562, gradient [ 0.386 -0.712]",
        "p = [0.0, 1.0]: Assert failed: p must be positive",
    ]


@pytest.mark.thorough
def test_streaming(python):
    cache, difference = python("samples/streaming.py").splitlines()[-2:]
    assert cache.endswith("(1, 12, 17, 64)")
    assert float(difference.split()[-1]) < 1e-5


@pytest.mark.thorough
def test_grad_cam(python, tmp_path):
    assert python("samples/grad_cam.py").startswith("military uniform: strongest at row 6")
    assert (tmp_path / "grad_cam.jpg").stat().st_size > 10_000


def test_forces(python):
    *_, relaxed, modes = python("samples/forces.py").splitlines()
    assert "energy -6.000000" in relaxed
    assert modes.endswith("1.0 1.0 2.0 2.0 2.0 4.0")  # those of any regular tetrahedron of springs


def test_streaming_filter(python):
    smoothing, difference = python("samples/streaming_filter.py").splitlines()
    before, after = map(float, re.findall(r"\d\.\d+", smoothing))
    assert after < before / 10
    assert difference.endswith(" 0.0")


@pytest.mark.thorough
def test_adversarial(python):
    before, after = python("samples/adversarial.py").splitlines()
    assert "military uniform" in before
    assert "4/255: goldfish" in after


def test_digits(python):
    assert float(python("samples/digits.py").split()[-1].rstrip("%")) >= 97


@pytest.mark.thorough
def test_lora_text(python, tmp_path):
    lines = python("samples/lora_text.py", "--rows", "8").splitlines()
    for file in tmp_path.glob("*.data"):  # a gigabyte, which pytest would keep
        file.unlink()
    floats, int4 = ([*map(float, re.findall(r" ([\d.]+)", line))] for line in lines)
    assert floats[1] < floats[0]
    assert int4[1] < int4[0]
    assert int4[2] < 0.75 * floats[2]


@pytest.mark.thorough
def test_tune_chat(python):
    answers = python("samples/tune_chat.py").splitlines()
    in_style = [line for line in answers if re.search(r"Captain's log: .* End of entry\.$", line)]
    assert [line.partition(":")[0] for line in in_style] == ["tuned"] * 3


@pytest.mark.thorough
def test_tune_text(python):
    before, after = map(int, re.findall(r"(\d+)%", python("samples/tune_text.py"))[-2:])
    assert after > before + 10


@pytest.mark.thorough
def test_tune_images(python, tmp_path):
    python("samples/tune_images.py")
    config = json.loads((tmp_path / "tuned" / "config.json").read_text(encoding="utf-8"))
    assert sorted(config["label2id"]) == ["four", "one", "three", "two", "zero"]
    assert float(re.findall(r"accuracy ([\d.]+)%", python.stderr)[-1]) >= 80


@pytest.mark.thorough
def test_peft_adapter(python, tmp_path):
    losses, logits = (float(x.split()[-1]) for x in python("samples/peft_adapter.py").splitlines())
    for file in tmp_path.glob("*/*.data"):
        file.unlink()
    assert losses < 1e-3
    assert logits < 1e-2
