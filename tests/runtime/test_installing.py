"""Each install line works as typed, although acdc is not on PyPI."""

import re
import shlex
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import acdc
from acdc.runtime import installing
from acdc.runtime.adapters import ADAPTERS
from acdc.runtime.readers.request import library

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PROJECT["project"]["optional-dependencies"]
SOURCE = [ROOT / folder for folder in PROJECT["tool"]["setuptools"]["package-dir"].values()]


def lines_that_match(pattern, files):
    return [
        f"{file.relative_to(ROOT)}: {line}"
        for file in files
        for line in file.read_text(encoding="utf-8").splitlines()
        if re.search(pattern, line)
    ]


def test_no_line_installs_acdc_by_its_name():
    folders = [*SOURCE, ROOT / "samples", ROOT / "scripts", ROOT / "benchmarks"]
    files = [file for folder in folders for file in folder.rglob("*.py")]
    files += [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("*.y*ml")]
    assert not lines_that_match(r"acdc(-onnx)?\[|install( -\S+)* ['\"]?acdc\b(?! \w)", files)
    named = re.findall(r"\.\[([\w,]+)]", "\n".join(lines_that_match("install", files)))
    assert named and set(",".join(named).split(",")) <= EXTRAS.keys()


def test_no_message_writes_an_install_line_of_its_own():
    files = [file for folder in SOURCE for file in folder.rglob("*.py")]
    assert not lines_that_match(r"pip3? (un)?install", files)


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_missing_library_names_the_packages_of_its_extra(is_installed, monkeypatch):
    def requires(name):
        if not is_installed:
            raise metadata.PackageNotFoundError(name)
        others = ["numpy>=2", 'colorama; os_name != "none"', 'tract; extra == "tract"']
        elsewhere = 'pywin32; os_name == "none" and extra == "data"'
        return [*others, elsewhere, *(f'{one}; extra == "data"' for one in EXTRAS["data"])]

    monkeypatch.setattr(metadata, "requires", requires)
    monkeypatch.setattr(installing, "__file__", str(ROOT / "runtime" / "installing.py"))
    monkeypatch.setattr(sys, "executable", "/my env/python")
    with pytest.raises(acdc.Error) as raised:
        library("absent_library")
    words = shlex.shlex(str(raised.value).partition("Run: ")[2], posix=True, punctuation_chars=True)
    words.whitespace_split = True  # an unquoted > is then a word of its own
    (*command,) = words
    assert command[:4] == ["/my env/python", "-m", "pip", "install"]
    assert [*map(Requirement, command[4:])] == [*map(Requirement, EXTRAS["data"])]


@pytest.mark.parametrize("name", sorted(n for n in EXTRAS if n in ADAPTERS and n != "litert"))
def test_a_missing_runtime_names_all_that_its_extra_has(name):
    advice = ADAPTERS[name].advice(list(ADAPTERS[name].packages), None)
    named = map(Requirement, shlex.split(advice.partition(" install ")[2]))
    assert set(named) >= set(map(Requirement, EXTRAS[name]))


def test_an_environment_without_pip_is_served_by_uv(monkeypatch):
    monkeypatch.setattr(installing, "find_spec", lambda name: None)
    monkeypatch.setattr(installing.shutil, "which", lambda name: name)
    wanted = ["uv", "pip", "install", "--python", sys.executable, "tract"]
    assert shlex.split(installing.install_command("tract")) == wanted
