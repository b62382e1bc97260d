"""The manual's examples run, its links lead somewhere, and its generated page is current."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import acdc
from acdc.passes.config.layers import read_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python")
def test_python_examples_run(page, tmp_path):
    (tmp_path / "samples").symlink_to(ROOT / "samples")
    (tmp_path / "examples.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    finished = subprocess.run(
        [sys.executable, "examples.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr


def test_the_readme_shows_what_its_commands_print(tmp_path):
    readme = ROOT / "README.md"
    (tmp_path / "samples").mkdir()
    for model in ROOT.glob("samples/*.onnxtxt"):
        shutil.copy(model, tmp_path / "samples")
    first = re.search(r"\.venv/bin/acdc (.*)", "".join(blocks(readme, "sh")))[1]
    typed = [text.removeprefix("$ acdc ").split("\n", 1) for text in blocks(readme, "console")]
    for command, shown in [(first, *blocks(readme, "text")), *typed]:
        words = [sys.executable, "-m", "acdc.cli", *command.split()]
        printed = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True).stdout
        # "..." stands for lines that are left out, and an error's digits vary with the CPU.
        pattern = re.escape(re.sub(r"\d\.\de-\d+", "ERROR", shown)).replace(r"\.\.\.", ".*")
        assert re.fullmatch(pattern.replace("ERROR", r"\S+"), printed, re.S), printed


@pages_with("toml")
def test_config_examples_are_read(page, tmp_path):
    (empty := tmp_path / "empty.toml").touch()
    for text in blocks(page, "toml"):
        (path := tmp_path / "acdc.toml").write_text(text, encoding="utf-8")
        assert read_config(path) != read_config(empty)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_table_of_ops_is_current():
    script = ROOT / "scripts" / "op_table.py"
    code = f"import runpy; print(runpy.run_path({str(script)!r})['page'](), end='')"
    # In a process of its own, since other tests register rules.
    generated = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert generated == runpy.run_path(script)["PAGE"].read_text(encoding="utf-8")


def test_every_public_name_is_in_the_manual():
    manual = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert not [name for name in acdc.__all__ if not re.search(rf"{name}\b", manual)]


def test_the_table_of_passes_is_current():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| (.*?) \|", page.partition("## The pipeline")[2], re.M)
    assert re.findall(r"`(\w+)`", " ".join(cells)) == acdc.default_pipeline().names
