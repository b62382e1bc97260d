"""The summary of `acdc rewrite`."""

import kit
import onnx
import pytest
from click.testing import CliRunner

from acdc.cli.main import main


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ("--grad y --wrt x", "13, for the ops of the backward pass."),
        ("--grad y --wrt x --loss mse", "13, for the ops of the loss."),
        ("--grad y --wrt x --opset 17", "17."),
    ],
)
def test_it_says_why_the_opset_was_raised(flags, ending, tmp_path):
    model = kit.parse("g (float[2, 3] x) => (float[2, 3] y) { y = Tanh(x) }", opset=11)
    onnx.save(model, path := tmp_path / "m.onnx")
    finished = CliRunner().invoke(main, ["rewrite", str(path), *flags.split()])
    assert f"Raised the opset from 11 to {ending}" in finished.stdout
