"""What was written against a release, or by it, works now. `scripts/pin_release.py` adds one."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import surface
from click.testing import CliRunner

import acdc
from acdc.cli.main import main
from acdc.passes.config.layers import read_config
from acdc.passes.config.options import Options

FEEDS = {"x": [[1, 2, 3]], "target": [4]}
RELEASES = {
    file.parent: json.loads(file.read_text(encoding="utf-8"))
    for file in sorted(Path(__file__).parent.glob("*/facts.json"))
}
each_release = pytest.mark.parametrize(
    ("folder", "facts"), RELEASES.items(), ids=[folder.name for folder in RELEASES]
)


def each(kind):
    """Of the files that the releases which had that kind stored."""
    cases = [(folder, name) for folder, facts in RELEASES.items() for name in facts.get(kind, ())]
    ids = [f"{folder.name}-{name}" for folder, name in cases]
    return pytest.mark.parametrize(("folder", "name"), cases, ids=ids)


def assert_gives(model, feeds, expected):
    found = acdc.Session(model).run(feeds)
    assert list(found) == list(expected)
    for name, y in expected.items():
        np.testing.assert_allclose(found[name], y, rtol=1e-4, atol=1e-6, err_msg=name)


def findings(model, *flags):
    command = ["check", *map(str, (model, *flags)), "--format", "json"]
    (file,) = json.loads(CliRunner().invoke(main, command).output)["files"]
    return [[found["rule"], found["node"], found["waived"]] for found in file["findings"]]


def test_every_release_is_pinned():
    assert {"3d4380e", "7ed0601"} <= {folder.name for folder in RELEASES}


@each_release
def test_every_call_still_binds(folder, facts):
    present = surface.names()
    assert facts["names"].keys() <= present.keys()
    for name, before in facts["names"].items():
        if name == "Context":  # a pass is given one, and nobody makes one
            continue
        now = present[name]
        positional = [p for p in before if p[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        assert all(p in now for p in before), name
        added = [p for p in now if p not in before and not p[1].startswith("VAR")]
        assert all(default != "required" for *_, default in added), name


@each_release
def test_every_flag_stays_and_no_new_one_is_required(folder, facts):
    present = surface.flags()
    wanted = facts["flags"] | {"train --data": [False, True, True]}  # it has become repeatable
    assert {flag: present.get(flag) for flag in wanted} == wanted
    commands = {flag.split()[0] for flag in facts["flags"]}
    added = (flag for flag in present.keys() - facts["flags"] if flag.split()[0] in commands)
    assert not [flag for flag in added if present[flag][-1]]


@each_release
def test_passes_keep_their_names_and_order_and_the_report_its_fields(folder, facts):
    assert [n for n in acdc.default_pipeline().names if n in facts["passes"]] == facts["passes"]
    assert set(facts["report"]) <= set(surface.report_fields())


@each_release
@pytest.mark.parametrize("rewritten_again", [False, True])
def test_a_step_runs_from_its_init_model_and_from_a_saved_state(folder, facts, rewritten_again):
    step = folder / "step.onnx"
    session = acdc.Session(acdc.rewrite(step, deny="Sub") if rewritten_again else step)
    losses = [session.run(FEEDS)["loss"] for _ in range(4)]
    session.restore_state(folder / "state.safetensors")
    losses += [session.run(FEEDS)["loss"] for _ in range(2)]
    np.testing.assert_allclose(losses, facts["step"] + facts["step"][2:], rtol=1e-4)


@each("rewritten")
@pytest.mark.parametrize("rewritten_again", [False, True])
def test_a_rewritten_model_gives_the_same_outputs(folder, name, rewritten_again):
    model = acdc.rewrite(folder / name, deny="MatMul") if rewritten_again else folder / name
    assert_gives(model, *RELEASES[folder]["rewritten"][name])


def test_an_assert_survives_another_rewrite():
    model = acdc.rewrite(Path(__file__).parent / "7ed0601" / "ordered.onnx", simplify=True)
    with pytest.raises(acdc.RunError, match="x is positive"):
        acdc.Session(model).run({"x": [1, -1]})


@each("runs")
def test_a_checkpoint_resumes_with_the_weights_that_it_chose(folder, name, tmp_path):
    run = {"data": "data.npz", "resumed_at": 4} | RELEASES[folder]["runs"][name]
    checkpoint = shutil.copy(folder / f"{name}.checkpoint.safetensors", tmp_path)
    files = folder / run["model"], folder / run["data"], tmp_path / "tuned.onnx"
    history = acdc.train(*files, epochs=4, checkpoint=checkpoint, resume=True, **run["flags"])
    assert (history.resumed_at, history.trained) == (run["resumed_at"], run["trained"])
    np.testing.assert_allclose(history.losses, run["losses"], 2e-3 if "16" in name else 1e-5)


@each("trained")
def test_what_was_trained_loads_into_its_model(folder, name):
    model, flags, feeds, expected = RELEASES[folder]["trained"][name]
    assert_gives(acdc.rewrite(folder / model, load=folder / name, **flags), feeds, expected)


@each_release
def test_a_config_gives_the_same_findings(folder, facts):
    assert findings(folder / "float32.onnx", "--config", folder / "acdc.toml") == facts["findings"]


@each("targets")
def test_a_target_gives_the_same_findings(folder, name):
    expected = RELEASES[folder]["targets"][name]
    assert findings(folder / "forms.onnx", "--target", folder / name) == expected


@each("targets")
def test_no_entry_of_a_target_is_dropped(folder, name):
    stored = tomllib.loads((folder / name).read_text(encoding="utf-8"))
    options, defaults = read_config(folder / name), Options()
    (runtime,) = options.runtimes
    for key in stored["policy"]:
        assert getattr(options, key) != getattr(defaults, key), key
    assert runtime.kernels is not None or "kernels" not in stored["runtime"]
    for key in stored["runtime"].keys() - {"kernels"}:
        read = getattr(runtime, key)
        assert (list(read) if isinstance(read, tuple) else read) == stored["runtime"][key]
