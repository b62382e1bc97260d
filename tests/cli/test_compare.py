import json

import kit
import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from acdc.cli.main import main

LAYERS = """g (float[N, 4] {x}) => (float[N, 4] {y}) {{
    {n}1 = Tanh({x})  [{n}_middle] {n}2 = {middle}({n}1)  {n}3 = Exp({n}2)  {y} = Neg({n}3) }}"""


@pytest.fixture(autouse=True)
def in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write("a.onnx")


def write(path, x="x", y="y", n="h", middle="Sin"):
    onnx.save(kit.parse(LAYERS.format(x=x, y=y, n=n, middle=middle)), path)


def compare(*words):
    return CliRunner().invoke(main, ["compare", "a.onnx", *words])


def test_models_that_agree_get_their_sizes_and_times():
    write("b.onnx", n="other")
    finished = compare("b.onnx")
    assert finished.exit_code == 0 and "The models agree" in finished.stdout
    assert finished.stdout.count(" bytes") == finished.stdout.count(" ms") == 2


@pytest.mark.parametrize("names", [{}, {"n": "other"}, {"n": "other", "x": "in", "y": "out"}])
def test_the_first_node_that_differs_is_named_whatever_the_values_are_called(names):
    write("b.onnx", middle="Atan", **names)
    finished = compare("b.onnx", "--format", "json")
    found = json.loads(finished.stdout)
    assert finished.exit_code == found["exit"] == 1
    assert found["node"] == f"Atan node '{names.get('n', 'h')}_middle'"
    assert found["counterpart"] == "Sin node 'h_middle'"


def test_a_missing_output_is_a_difference():
    text = "g (float[2] x) => (float[2] y, float[2] z) { y = Neg(x)  z = Abs(x) }"
    onnx.save(kit.parse(text), "a.onnx")
    onnx.save(kit.parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "b.onnx")
    finished = compare("b.onnx")
    assert finished.exit_code == 1 and "the second model lacks it" in finished.stdout


def test_other_inputs_and_unreadable_files_are_a_wrong_call():
    text = "g (float[N, 4] p, float[N, 4] q) => (float[N, 4] y) { y = Add(p, q) }"
    onnx.save(kit.parse(text), "b.onnx")
    for other, message in (("b.onnx", "Name them alike"), ("absent.onnx", "absent.onnx")):
        finished = compare(other)
        assert finished.exit_code == 2 and message in finished.stderr


def test_a_quantized_model_agrees_with_itself():
    text = """g (float[N, 4] x) => (float[N, 4] y) {
        q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z) }"""
    onnx.save(kit.parse(text), "a.onnx")
    assert compare("a.onnx").exit_code == 0


def test_a_tie_in_one_row_does_not_excuse_the_others():
    def save(path, factor):
        text = f"""g (float[N, 4] x) => (float[N, 1] y)
            <float[4] table = {{1, 50, 90, 70}}, float k = {{{factor}}}> {{
            e = Exp(x)  i = ArgMax<axis = 1>(e)  t = Gather(table, i)  y = Mul(t, k) }}"""
        onnx.save(kit.parse(text), path)

    save("a.onnx", 1)
    save("b.onnx", 1.05)
    np.savez("rows.npz", x=np.float32([[0.3, 0.3, 0, 0], *np.eye(4)[[0, 1, 2, 3]] / 3]))
    found = json.loads(compare("b.onnx", "--data", "rows.npz", "--format", "json").stdout)
    assert [check["status"] for check in found["checks"]] == ["failed"]


def test_an_overflow_is_blamed_before_the_drift_that_precedes_it():
    def save(path, factor):
        text = f"""g (float[2] x) => (float[2] y) <float k = {{{factor}}}, float big = {{2e38}}> {{
            t = Tanh(x)  h = Mul(t, k)  [overflows] w = Mul(h, big)  y = Neg(w) }}"""
        onnx.save(kit.parse(text), path)

    save("a.onnx", 1)
    save("b.onnx", 1000)
    assert "'overflows'" in json.loads(compare("b.onnx", "--format", "json").stdout)["node"]
