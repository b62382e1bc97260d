"""The search, against a runtime with planted faults."""

import json
import shlex
import sys
import tomllib
from pathlib import Path

import faulty_runtime
import kit
import numpy as np
import onnx
import pytest
import tomli_w
from click.testing import CliRunner
from equivalence import assert_same, with_weights

import acdc
from acdc.cli.main import main
from acdc.runtime.adapters import ADAPTERS
from acdc.runtime.fitting import runners, timeouts

pytestmark = pytest.mark.slow

COMMAND = shlex.join([sys.executable, faulty_runtime.__file__])
LAYERS = """g (float[1, 2, 9, 9] x) => (float[1, 2, 3, 3] y) {
    a = Conv(x, w) b = Tanh(a) [soft] c = Softplus(b) [wide] d = Conv<dilations = [2, 2]>(c, w)
    e = Sigmoid(d) f = Sub(e, d) g = Abs(f) [root] h = Sqrt(g) [last] y = Erf(h) }"""
MODEL = with_weights(
    kit.parse(LAYERS), w=np.linspace(-0.3, 0.2, 36, dtype="float32").reshape(2, 2, 3, 3)
)


@pytest.fixture(autouse=True)
def plant(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(ADAPTERS, "faulty", None)
    acdc.register_runtime("faulty")(faulty_runtime.run)
    onnx.save(MODEL, "m.onnx")
    monkeypatch.setenv("FAULTS", "")
    return lambda faults: monkeypatch.setenv("FAULTS", faults)


def ops_in(proto):
    return [node.op_type for node in proto.graph.node]


def command(*words):
    return CliRunner().invoke(main, words)


def test_a_model_that_runs_stays_as_it_is():
    result = acdc.rewrite(MODEL, on="faulty")
    assert kit.op_types(result) == ops_in(MODEL)
    assert (result.report.fit.policy, result.report.fit.runs) == ({}, 1)


@pytest.mark.parametrize("kind", ["refuse", "crash", "hang", "wrong"])
def test_the_op_to_blame_is_ruled_out(kind, plant, monkeypatch):
    plant(f"{kind}:Softplus")
    if kind == "hang":
        monkeypatch.setattr(timeouts, "_OVERHEAD", 1)
        monkeypatch.setattr(timeouts, "_LEAST", 1)
    result = acdc.rewrite(MODEL, on="faulty")
    assert result.report.fit.policy == {"deny": ["Softplus"]}
    assert_same(MODEL, result)


@pytest.mark.parametrize("kind", ["off", "capped"])
def test_half_a_percent_is_wrong_and_so_is_what_only_large_values_show(kind, plant):
    plant(f"{kind}:Softplus")
    model = kit.parse("g (float[4, 9] x) => (float[4, 9] y) { y = Softplus(x) }")
    assert acdc.rewrite(model, on="faulty").report.fit.policy == {"deny": ["Softplus"]}


def test_a_runtime_that_keeps_fewer_digits_is_judged_by_those(plant):
    acdc.register_runtime("faulty")(faulty_runtime.run_in_float16)
    model = kit.parse("g (float[4, 9] x) => (float[4, 9] y) { s = Sin(x)  y = Softplus(s) }")
    plant("off:Softplus")
    report = acdc.rewrite(model, on="faulty").report
    assert not report.fit.policy and "computes float32 values in float16" in report.warnings[0]
    assert "quantized" not in report.warnings[0]
    plant("wrong:Softplus")
    assert acdc.rewrite(model, on="faulty").report.fit.policy == {"deny": ["Softplus"]}


@pytest.mark.parametrize("gain", [30, 600, 5000])
def test_rounding_that_a_model_magnifies_passes_only_up_to_two_percent(gain):
    acdc.register_runtime("faulty")(faulty_runtime.run_from_float16)
    model = kit.parse(f"""g (float[4, 64] x) => (float[4, 64] y) <float gain = {{{gain}}}> {{
        a = Mul(x, gain)  y = Sin(a) }}""")
    onnx.save(model, "m.onnx")
    x = np.random.default_rng(0).uniform(0.5, 1, (4, 64)).astype(np.float32)
    np.savez("data.npz", x=np.concatenate([x, np.zeros_like(x)]))  # the zeros are always right
    right, found = (np.sin(gain * one.astype(np.float32)) for one in (x, x.astype(np.float16)))
    off = np.abs(found - right).max()
    finished = command("rewrite", "m.onnx", "--on", "faulty", "--data", "data.npz", "-o", "o.onnx")
    assert finished.exit_code == (off > 0.02) == (gain > 30) != Path("o.onnx").exists()
    if finished.exit_code:
        share = float(finished.stderr.partition("it is off by ")[2].partition("%")[0]) / 100
        assert share == pytest.approx(off, abs=2e-3)


def test_the_note_on_float16_says_what_it_means_for_a_quantized_model(plant):
    acdc.register_runtime("faulty")(faulty_runtime.run_in_float16)
    model = kit.parse("""g (float[4, 9] x) => (float[4, 9] y) <float s = {0.1}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = Softplus(d) }""")
    plant("off:Softplus")
    assert "The file stays quantized" in acdc.rewrite(model, on="faulty").report.warnings[0]


def test_real_data_serves_the_search(plant):
    plant("capped:Softplus")
    model = kit.parse("g (float[2, 2] x) => (float[2, 2] y) { y = Softplus(x) }")
    for largest, policy in ((40, {}), (60, {"deny": ["Softplus"]})):
        data = {"x": kit.floats([1, 2], [3, largest])}
        assert acdc.rewrite(model, on="faulty", data=data).report.fit.policy == policy


def test_a_candidate_that_is_wrong_on_onnxruntime_is_not_blamed_on_the_runtime(plant):
    def spoil(model, context):
        for node in model.graph if context.options.deny else ():
            node.op_type = "Sin" if node.op_type == "Tanh" else node.op_type

    plant("refuse:Softplus")
    pipeline = acdc.default_pipeline().insert_after("normalize", spoil)
    with pytest.raises(acdc.FitError, match="acdc's own result is at fault"):
        acdc.rewrite(MODEL, on="faulty", pipeline=pipeline)


def test_only_the_form_that_fails_is_ruled_out(plant):
    plant("wrong:Conv.dilations")
    result = acdc.rewrite(MODEL, on="faulty")
    assert result.report.fit.policy == {"deny": ["Conv:dilations"]}
    assert kit.op_types(result).count("Conv") == 2


def test_a_pair_of_nodes_and_a_fault_behind_another(plant):
    plant("crash:Sigmoid>Sub refuse:Softplus wrong:Abs")
    result = acdc.rewrite(MODEL, on="faulty")
    assert {"Softplus", "Abs"} < set(result.report.fit.policy["deny"])
    assert_same(MODEL, result)


def test_the_policy_that_it_prints_gives_the_same_bytes_without_the_runtime(plant):
    plant("refuse:Softplus wrong:Sigmoid")
    printed = command("rewrite", "m.onnx", "-o", "on.onnx", "--on", "faulty").stdout
    Path("found.toml").write_text(policy := printed[printed.index("[policy]") :])
    assert tomllib.loads(policy)["policy"] == {"deny": ["Sigmoid", "Softplus"]}
    assert command("rewrite", "m.onnx", "-o", "ci.onnx", "--target", "found.toml").exit_code == 0
    assert Path("ci.onnx").read_bytes() == Path("on.onnx").read_bytes()


def test_a_fault_without_a_remedy_leaves_the_smallest_model_that_shows_it(plant):
    plant("wrong:Erf")
    finished = command("rewrite", "m.onnx", "-o", "out.onnx", "--on", "faulty")
    assert finished.exit_code == 1 and not Path("out.onnx").exists()
    assert "is wrong on Erf node 'last'" in finished.stderr and "--approximate" in finished.stderr
    part = onnx.load("out.fault.onnx")
    assert ops_in(part) == ["Erf"]
    inputs, outputs = (dict(np.load(f"out.fault.{side}.npz")) for side in ("inputs", "outputs"))
    np.testing.assert_equal(kit.run(part, **inputs), outputs)
    assert command("rewrite", "m.onnx", "--on", "faulty", "--approximate").exit_code == 0


def test_a_fault_in_a_replacement_is_blamed_on_the_users_node(plant):
    plant("wrong:Gelu wrong:Erf")
    model = kit.parse("g (float[2, 3] x) => (float[2, 3] y) { [act] y = Gelu(x) }", opset=20)
    with pytest.raises(acdc.FitError, match=r"on Erf node 'act/Erf' \(from Gelu node 'act'\)"):
        acdc.rewrite(model, on="faulty")


def test_a_short_limit_makes_no_hang_of_a_slow_run(plant):
    plant("slow:Softplus")
    x = np.ones((1, 2, 9, 9), np.float32)
    assert acdc.rewrite(MODEL, on="faulty", inputs={"x": x}, time_limit=15).report.fit.policy == {}


def test_a_runtime_that_is_slow_on_everything_gets_more_time(plant, monkeypatch):
    monkeypatch.setattr(timeouts, "_OVERHEAD", 0.05)
    monkeypatch.setattr(timeouts, "_LEAST", 0.05)
    plant("slow:Softplus slow:Relu")
    model = kit.parse("g (float[4] x) => (float[4] y) { y = Softplus(x) }")
    assert not acdc.rewrite(
        model, on="faulty", inputs={"x": kit.floats(1, 2, 3, 4)}
    ).report.fit.policy


def test_what_falls_back_to_the_cpu_is_replaced_where_it_can_be_and_else_listed(plant):
    plant("cpu:Softplus cpu:Conv.dilations cpu:Erf")
    result = acdc.rewrite(MODEL, on="faulty")
    assert result.report.on_cpu == {"Erf": 1}
    assert "Softplus" not in kit.op_types(result) and kit.op_types(result).count("Conv") == 2
    assert_same(MODEL, result)
    Path("found.toml").write_text(tomli_w.dumps({"policy": result.report.fit.policy}))
    assert acdc.rewrite(MODEL, target="found.toml").to_proto() == result.to_proto()
    printed = command("rewrite", "m.onnx", "--target", "found.toml").output
    assert "Still on the CPU, and not the accelerator, by the target's table: 1 Erf." in printed


def test_what_no_rewrite_avoids_is_left_to_onnxruntime(plant):
    plant("wrong:Erf refuse:Softplus")
    with pytest.raises(acdc.FitError, match="--partition"):
        acdc.rewrite(MODEL, on="faulty")
    result = acdc.rewrite(MODEL, on="faulty", partition=True)
    assert result.before is None and kit.op_types(result.after) == ["Erf"]
    assert result.report.fit.policy == {"deny": ["Softplus"]}


def test_the_time_limit_holds(plant):
    plant("hang:Conv hang:Gather hang:MatMul")
    with pytest.raises(acdc.FitError, match="--time-limit"):
        acdc.rewrite(MODEL, on="faulty", time_limit=0.5)


def test_gradients_go_there_too(plant):
    plant("wrong:Sign")
    flags = {"grad": "y", "wrt": "x", "seed": "ones"}
    assert "Sign" in kit.op_types(acdc.rewrite(MODEL, **flags))
    assert "Sign" not in kit.op_types(acdc.rewrite(MODEL, on="faulty", **flags))


def test_a_runtime_that_runs_nothing_blames_no_node(monkeypatch):
    monkeypatch.delenv("FAULTS")
    with pytest.raises(acdc.Error, match="even a lone Relu: KeyError"):
        acdc.rewrite(MODEL, on="faulty")


def test_a_command_carries_the_data_in_files(plant):
    plant("wrong:Softplus")
    result = acdc.rewrite(MODEL, runner=f"{COMMAND} {{model}} {{inputs}} {{outputs}}")
    assert result.report.fit.policy == {"deny": ["Softplus"]}


def test_a_command_without_data_compares_nothing_and_says_so(plant):
    plant("wrong:Tanh crash:Softplus")
    finished = command("rewrite", "m.onnx", "--runner", f"{COMMAND} {{model}}")
    assert "faulty_runtime.py accepts it. Numbers were not compared" in finished.stdout
    assert {"Tanh", "Softplus"} & set(ops_in(onnx.load("m.acdc.onnx"))) == {"Tanh"}


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("-u tools/board.py --model {model}", "board.py"),
        ("-m tools.board {model}", "tools.board"),
        ("-c 'import sys' {model}", "the runner"),
        ("--onnx={model} --hook after.py", Path(sys.executable).name),
    ],
)
def test_a_command_is_named_for_what_its_interpreter_runs(arguments, name):
    assert runners.chosen(None, f"{shlex.quote(sys.executable)} {arguments}").name == name


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"on": "trakt"}, "Did you mean 'tract'"),
        ({"runner": COMMAND}, "needs {model}"),
        ({"runner": f"{COMMAND} {{model}} {{outputs}}"}, "both"),
        ({"runner": "no-such-program {model}"}, "no program"),
        ({"on": "faulty", "grad": "y", "split": True}, "two models"),
        ({"on": "faulty", "runner": COMMAND}, "either"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(acdc.Error, match=message):
        acdc.rewrite(MODEL, **flags)


NOISY = """g (float[N, 8] x) => (float[N, 8] y) {
    [draw] noise = RandomNormalLike<scale = 2.0>(x) more = RandomUniform<shape = [8], low = -1.0>()
    sum = Sum(x, noise, more) y = Softplus(sum) }"""


@pytest.mark.parametrize("rows", ["3", "rows"])
def test_a_model_with_random_ops_is_repaired_and_keeps_them(rows, plant):
    plant("wrong:Softplus")
    onnx.save(kit.parse(NOISY.replace("[N", f"[{rows}")), "noisy.onnx")
    said = command("rewrite", "noisy.onnx", "--on", "faulty").stdout
    assert "in place of 1 RandomNormalLike, 1 RandomUniform" in said
    kept = set(ops_in(onnx.load("noisy.acdc.onnx")))
    assert kept & {"RandomNormalLike", "RandomUniform", "Softplus"} == {
        "RandomNormalLike",
        "RandomUniform",
    }


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("refuse:RandomNormalLike", "refuses.*draw"),
        ("wrong:RandomNormalLike", "draw.*another distribution"),
        ("crash:RandomNormalLike>Sum", "runs with stored noise"),
    ],
)
def test_a_runtime_that_fails_on_a_random_op_does_not_pass(fault, message, plant):
    plant(fault)
    with pytest.raises(acdc.FitError, match=f"(?s){message}") as caught:
        acdc.rewrite(kit.parse(NOISY.replace("[N", "[3")), on="faulty")
    assert caught.match("--cut noise")


def test_a_random_op_that_the_runtime_lacks_is_emulated_with_another(plant):
    plant("refuse:Dropout")
    text = """g (float[4, 8] x) => (float[4, 8] y) <float ratio = {0.25}, bool on = {1}> {
        kept = Dropout(x, ratio, on) y = Tanh(kept) }"""
    fit = acdc.rewrite(kit.parse(text), on="faulty").report.fit
    assert (fit.policy, "RandomUniformLike" in fit.random_ops) == ({"deny": ["Dropout"]}, True)


def test_random_numbers_that_cannot_be_stored_can_be_an_input():
    text = "g (float[1, 2] x) => (int32[1, 1] y) { drawn = Multinomial(x)  y = Neg(drawn) }"
    with pytest.raises(acdc.Error, match=r"draws random numbers.*--cut drawn"):
        acdc.rewrite(kit.parse(text), on="faulty")
    assert acdc.rewrite(kit.parse(text), on="faulty", cut="drawn").report.fit.random_ops == {}


def test_a_config_cannot_name_a_command():
    Path("acdc.toml").write_text('[policy]\nrunner = "touch {model}"')
    assert "unknown key 'runner'" in command("rewrite", "m.onnx").stderr


def test_probe_writes_a_target_that_knows_the_faults(plant):
    plant("crash:Softplus wrong:Conv.dilations")
    ops = [word for op in ("Softplus", "Conv", "Tanh") for word in ("--op", op)]
    assert command("probe", "faulty", "-o", "t.toml", *ops).exit_code == 0
    audit = json.loads(command("check", "m.onnx", "--target", "t.toml", "--format", "json").stdout)
    reasons = {found["node"]: found["reason"] for found in audit["files"][0]["findings"]}
    assert reasons["wide"] == "faulty does not run Conv:dilations"
    assert reasons["soft"] == "faulty is not known to run Softplus"
    assert not {"Conv(a)", "Tanh(b)"} & reasons.keys()
