import json
import os
import subprocess
import sys
from pathlib import Path

import kit
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from programs import Program

from acdc.cli.main import main

STEP = """g (float[2] x) => (float[2] y) <float[2] v = {1, 2}, float[2] "fc.weight" = {3, 4}> {
    [read] old = acdc.Read(v)  [write] = acdc.AssignAdd(v, x)  y = Mul(old, "fc.weight") }"""
GOOD = kit.parse(STEP).SerializeToString()


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(GOOD)
    np.save("x.npy", [1.0, 1.0])


def acdc(command, exit_code=0):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def graph(body):
    return kit.parse(f"g (float[2] x) => (float[2] y) {{ {body} }}").SerializeToString()


def test_rewrite_says_what_changed_and_what_to_feed():
    lines = [
        " ".join(line.split())
        for line in acdc("rewrite model.onnx --grad y --wrt fc.* --verify").stdout.splitlines()
    ]
    assert lines[0] == "Wrote model.acdc.onnx (with model.acdc.init.onnx)"
    assert "v float[2] state: the last step's v.next" in lines
    assert "y_grad float[2] the weight of each element of y" in lines
    assert "fc.weight_grad float[2] the gradient for fc.weight" in lines
    assert "Verified: 3 passed" in lines


def test_the_summary_folds_a_decoders_cache_into_ranges():
    layers = [(n, part, 8 if n == 11 and part == "v" else 4) for n in range(12) for part in "kv"]
    fed = ", ".join(f"float[past_{n}, {size}] past2_{n}_{part}" for n, part, size in layers)
    got = ", ".join(f"float[past_{n}, {size}] now_{n}_{part}" for n, part, size in layers[:-1])
    nodes = " ".join(f"now_{n}_{part} = Neg(past2_{n}_{part})" for n, part, _ in layers[:-1])
    onnx.save(kit.parse(f"g ({fed}) => ({got}) {{ {nodes} }}"), "model.onnx")
    lines = acdc("rewrite model.onnx").stdout.partition("Feed")[2].splitlines()
    assert [line.split()[0] for line in lines if line] == [
        *("past2_{0..11}_k", "past2_{0..10}_v", "past2_11_v"),
        *("Get", "now_{0..11}_k", "now_{0..10}_v"),
    ]
    assert len(json.loads(acdc("rewrite model.onnx --format json").stdout)["inputs"]) == 24


def test_json_holds_the_same_facts():
    facts = json.loads(acdc("rewrite model.onnx -o out.onnx --format json").stdout)
    assert (facts["output"], facts["state"]) == ("out.onnx", {"v": "v.next"})
    assert [entry["role"] for entry in facts["inputs"]] == ["value", "state"]
    assert (
        "matches no value"
        in json.loads(acdc("rewrite model.onnx --grad z --format json", 2).stdout)["error"]
    )


@pytest.mark.parametrize("model", ["model.onnx", "model.acdc.onnx"])
def test_run_carries_state_from_step_to_step(model):
    acdc("rewrite model.onnx")
    facts = json.loads(acdc(f"run {model} --input x=x.npy --steps 2 --format json -o o.npz").stdout)
    assert facts == {"steps": [{"y": [3, 8]}, {"y": [6, 12]}], "state": {"v": [3, 4]}}
    assert np.load("o.npz")["y"].tolist() == [6, 12]
    assert "[3., 3.]" in acdc(f"run {model} --input x=x.npy --input v=x.npy --steps 2").stdout


def test_run_loads_custom_ops():
    Path("model.onnx").write_bytes(graph("y, z = ai.onnx.contrib.NegPos(x)"))
    assert "--custom-ops" in acdc("run model.onnx --input x=x.npy", 2).stderr
    assert (
        "[0., 0.]" in acdc(f"run model.onnx --input x=x.npy --custom-ops {kit.EXTENSIONS}").stdout
    )


def test_show_explains_effects_and_lists_names():
    text = acdc("show model.onnx").stdout
    assert "# writes variable 'v'" in text
    assert "# after [read]: write after read of variable 'v'" in text
    assert acdc("show model.onnx --values o*").stdout.split() == ["old", "float[2]", "acdc::Read"]
    weights = json.loads(acdc("show model.onnx --weights --format json").stdout)
    assert [row["name"] for row in weights] == ["v", "fc.weight"]


def test_text_models_as_editors_save_them_and_the_config_in_the_folder():
    text = onnx.printer.to_text(onnx.ModelProto.FromString(graph("y = Softsign(x)")))
    Path("model.onnxtxt").write_text(f"# café\n{text}", encoding="utf-8-sig", newline="\r\n")
    Path("acdc.toml").write_text('policy.deny = ["Softsign"]')
    assert "Replaced 1 Softsign." in acdc("rewrite model.onnxtxt").stdout


def test_a_plugin_adds_a_pass():
    Path("mine.py").write_text(
        "def greet(model, context):\n    context.warn('hello')\n"
        "def extend_pipeline(pipeline):\n    return pipeline.insert_before('lower', greet)\n"
    )
    assert "Note: hello" in acdc("rewrite model.onnx --plugin mine.py").stdout


def test_names_from_the_file_stay_text():
    model = onnx.ModelProto.FromString(graph("y = Neg(x)"))
    model.graph.input[0].name = model.graph.node[0].input[0] = "[bold]\x1b[2J"
    onnx.save(model, "model.onnx")
    assert r"[bold]\x1b[2J" in acdc("rewrite model.onnx").stdout


@pytest.mark.parametrize(
    ("content", "flags", "exit_code", "message"),
    [
        (b"just some words", "", 2, "model.onnx: it is not an ONNX model"),
        (b"", "", 2, "empty or cut short"),
        (GOOD[: len(GOOD) // 2], "", 2, "cut short"),
        (b"version https://git-lfs.github.com/spec/v1", "", 2, "git lfs pull"),
        (graph("[a] h = Add(x, y)  [b] y = Neg(h)"), "", 2, "has a cycle: Add node 'a' -> Neg"),
        (graph("y = Neg(xx)"), "", 2, "uses 'xx', which nothing makes. Did you mean 'x'?"),
        (GOOD, "--grad y --wrt fc.weigth", 2, "Did you mean 'fc.weight'?"),
        (graph("y = my.Odd(x)"), "--grad y --wrt x", 2, "no gradient rule for my::Odd"),
        (GOOD, "--config missing.toml", 2, "missing.toml: cannot read it"),
        (GOOD, "--plugin missing", 2, "cannot load the plugin"),
        (GOOD, "--passes denylist", 2, "resource_serialization"),
        (GOOD, "--verify --input x=model.onnx", 2, "numpy.save"),
        (GOOD, "--deny Mul", 1, "Mul node that makes 'y': no decomposition is known"),
        (graph("y = my.Odd(x)"), "--verify", 1, "could check nothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_is_one_error_and_leaves_the_output_alone(content, flags, exit_code, message):
    Path("model.onnx").write_bytes(content)
    Path("out.onnx").write_text("earlier")
    result = acdc(f"rewrite model.onnx -o out.onnx {flags}", exit_code)
    assert message in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "out.onnx", "x.npy"]
    assert Path("out.onnx").read_text() == "earlier"


def test_the_same_input_gives_the_same_bytes_in_every_process():
    onnx.save(Program(3).proto(), "program.onnx")
    for request in (["program.onnx"], ["model.onnx", "--grad", "y"]):
        for seed in "12":
            command = [sys.executable, "-m", "acdc.cli", "rewrite", *request, "-o", f"{seed}.onnx"]
            subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": seed})
        assert Path("1.onnx").read_bytes() == Path("2.onnx").read_bytes()


def test_ctrl_c_has_an_exit_code_of_its_own():
    Path("stop.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    assert acdc("rewrite model.onnx --plugin stop.py", 130).stderr == "Interrupted.\n"


def test_names_that_the_terminal_cannot_show_are_escaped():
    Path("模型.onnx").write_bytes(GOOD)
    finished = CliRunner(charset="cp1252").invoke(main, ["rewrite", "模型.onnx"])
    assert finished.stdout.startswith(r"Wrote \u6a21\u578b.acdc.onnx")


def test_show_lists_the_weights_of_branches_by_the_names_that_wrt_takes():
    branch = "b () => (float[2] p) <float[2] w = {1, 2}> { p = Mul(x, w) }"
    choice = f"c = Constant<value = bool {{1}}>()  y = If(c) <then_branch = {branch}, "
    Path("model.onnx").write_bytes(graph(f"{choice} else_branch = {branch}>"))
    weights = json.loads(acdc("show model.onnx --weights --format json").stdout)
    assert [row["name"] for row in weights] == ["w", "w_2"]
    assert json.loads(acdc("show . --weights --format json").stdout) == weights
    acdc("rewrite model.onnx --grad y --wrt w --wrt w_2 --allow-unused")
