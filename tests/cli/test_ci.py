"""The GitHub Action and the pre-commit hook install this checkout, and judge a project."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import kit
import onnx
import pytest
import yaml

ROOT = Path(__file__).parents[2]
MODEL = "g (float[2] x) => (float[2] y) {{ [act] y = {}(x) }}"


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    command = ["git", *identity, "-c", "commit.gpgsign=false", *arguments]
    return subprocess.check_output(command, cwd=folder, text=True).strip()


def commit_all(folder):
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "Start")
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture
def checkout(tmp_path):
    """What GitHub and pre-commit would clone."""
    unneeded = ("docs", "lib", "samples", "tests")
    left_out = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", *unneeded)
    shutil.copytree(ROOT, tmp_path / "acdc", ignore=left_out)
    shutil.copy(ROOT / ".pre-commit-hooks.yaml", tmp_path / "acdc")
    return tmp_path / "acdc"


@pytest.fixture
def project(tmp_path):
    (models := tmp_path / "project" / "my models").mkdir(parents=True)
    onnx.save(kit.parse(MODEL.format("Relu")), models / "good.onnx")
    onnx.save(kit.parse(MODEL.format("Softsign")), models / "bad.onnx")
    (models.parent / "acdc.toml").write_text('policy.deny = ["Softsign"]')
    return models.parent


@pytest.fixture
def environment(tmp_path):
    """pip finds all that acdc needs already there, and acdc itself nowhere."""
    (packages := tmp_path / "packages").mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "acdc" not in package.name:
            (packages / package.name).symlink_to(package)
    return os.environ | {
        "PYTHONPATH": str(packages),
        "PIP_NO_INDEX": "1",
        "PIP_NO_COMPILE": "0",  # pip reads both of these backwards
        "PIP_NO_BUILD_ISOLATION": "0",
        "VIRTUALENV_NO_SEED": "1",
        "PRE_COMMIT_HOME": str(tmp_path / "cache"),
    }


@pytest.mark.slow
def test_the_action_passes_a_good_model_and_annotates_a_bad_one(checkout, project, environment):
    action = yaml.safe_load((checkout / "action.yml").read_text())
    setup, install, check = action["runs"]["steps"]
    values = {f"inputs.{name}": one["default"] for name, one in action["inputs"].items()}
    values[f"steps.{setup['id']}.outputs.python-path"] = sys.executable
    outputs = checkout.parent / "outputs"
    runner = {"RUNNER_OS": "Linux", "RUNNER_TEMP": str(checkout.parent / "temp")}
    runner |= {"GITHUB_ACTION_PATH": str(checkout), "GITHUB_OUTPUT": str(outputs)}

    def run(step, **inputs):
        given = values | {f"inputs.{name}": value for name, value in inputs.items()}
        own = {k: given[re.fullmatch(r"\${{ (\S+) }}", v)[1]] for k, v in step["env"].items()}
        shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        variables = environment | runner | own
        return subprocess.run(shell, cwd=project, env=variables, capture_output=True, text=True)

    installed = run(install)
    assert installed.returncode == 0, installed.stderr
    name, value = outputs.read_text().strip().split("=", 1)
    values[f"steps.{install['id']}.outputs.{name}"] = value

    good = run(check, paths="my models/good.onnx\n", args="--target cuda --deny 'com.microsoft::*'")
    assert (good.returncode, good.stdout) == (0, "1 file checked, no findings\n"), good.stderr
    bad = run(check, sarif="out.sarif")
    assert bad.returncode == 1, bad.stderr
    assert bad.stdout.startswith("::error file=my models/bad.onnx,title=acdc denied-op::")
    assert len(json.loads((project / "out.sarif").read_text())["runs"][0]["results"]) == 1


@pytest.mark.slow
def test_the_hook_passes_a_good_model_and_stops_a_bad_one(checkout, project, environment):
    repo = {"repo": str(checkout), "rev": commit_all(checkout), "hooks": [{"id": "acdc-check"}]}
    (project / ".pre-commit-config.yaml").write_text(yaml.safe_dump({"repos": [repo]}))
    git(project, "init", "-q")

    def stage(file):
        git(project, "add", ".pre-commit-config.yaml", "acdc.toml", file)
        command = [sys.executable, "-m", "pre_commit", "run"]
        return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)

    good = stage("my models/good.onnx")
    assert good.returncode == 0 and "Passed" in good.stdout, good.stdout
    bad = stage("my models/bad.onnx")
    assert bad.returncode == 1
    assert "my models/bad.onnx: denied-op at act: Softsign is denied" in bad.stdout
