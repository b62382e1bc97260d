"""What was written against a release, or by it, works now. `scripts/pin_release.py` adds one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import surface
from click.testing import CliRunner

import acdc
from acdc.cli.main import main

FEEDS = {"x": [[1, 2, 3]], "target": [4]}
RELEASES = {
    file.parent: json.loads(file.read_text(encoding="utf-8"))
    for file in sorted(Path(__file__).parent.glob("*/facts.json"))
}
each_release = pytest.mark.parametrize(
    ("folder", "facts"), RELEASES.items(), ids=[folder.name for folder in RELEASES]
)


def test_the_first_release_is_pinned():
    assert "3d4380e" in [folder.name for folder in RELEASES]


@each_release
def test_every_call_still_binds(folder, facts):
    present = surface.names()
    assert facts["names"].keys() <= present.keys()
    for name, before in facts["names"].items():
        now = present[name]
        positional = [p for p in before if p[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        assert all(p in now for p in before), name
        added = [p for p in now if p not in before and not p[1].startswith("VAR")]
        assert all(default != "required" for *_, default in added), name


@each_release
def test_every_flag_stays_and_no_new_one_is_required(folder, facts):
    present = surface.flags()
    assert {flag: present.get(flag) for flag in facts["flags"]} == facts["flags"]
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


@pytest.mark.parametrize(
    ("folder", "name"), [(folder, name) for folder in RELEASES for name in RELEASES[folder]["runs"]]
)
def test_a_checkpoint_resumes_with_the_weights_that_it_chose(folder, name, tmp_path):
    run = RELEASES[folder]["runs"][name]
    checkpoint = shutil.copy(folder / f"{name}.checkpoint.safetensors", tmp_path)
    files = folder / run["model"], folder / "data.npz", tmp_path / "tuned.onnx"
    history = acdc.train(*files, epochs=4, checkpoint=checkpoint, resume=True, **run["flags"])
    assert (history.resumed_at, history.trained) == (4, run["trained"])
    np.testing.assert_allclose(history.losses, run["losses"], 2e-3 if "16" in name else 1e-5)


@each_release
def test_a_config_gives_the_same_findings(folder, facts):
    command = ["check", str(folder / "float32.onnx"), "--config", str(folder / "acdc.toml")]
    (file,) = json.loads(CliRunner().invoke(main, [*command, "--format", "json"]).output)["files"]
    assert [[f["rule"], f["node"], f["waived"]] for f in file["findings"]] == facts["findings"]
