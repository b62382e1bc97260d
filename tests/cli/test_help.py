"""`--help` is the reference for the flags, and a shell completes them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from acdc.cli import flags
from acdc.cli.main import main
from acdc.passes.config.keys import KEYS, flag
from acdc.passes.training.losses import LOSSES
from acdc.passes.training.optimizers import OPTIMIZERS

ROOT = Path(__file__).parents[2]
each_command = pytest.mark.parametrize("name", main.commands)


def help_of(*command):
    finished = CliRunner().invoke(
        main, [*command, "--help"], prog_name="acdc", env={"COLUMNS": "80"}
    )
    assert finished.exit_code == 0, finished.output
    return click.unstyle(finished.stdout)


def examples(text):
    """As a user would copy them from the screen, so that a wrapped one is cut short."""
    return [shlex.split(line) for line in re.findall(r"\$ acdc (.*)", text.replace("\\\n", ""))]


def parse(words):
    """Returns the flags that the command line gives."""
    command = main.commands[words[0]]
    source = command.make_context(words[0], words[1:]).get_parameter_source
    return [p for p in command.params if source(p.name) is click.core.ParameterSource.COMMANDLINE]


def test_the_first_page_names_the_jobs_of_the_readme_each_with_an_example():
    jobs = re.findall(
        r"^\*\*\[(.*?)]\(docs/", (ROOT / "README.md").read_text(encoding="utf-8"), re.M
    )
    text = help_of()
    assert len(jobs) == 5 and all(job in text for job in jobs)
    assert len([parse(words) for words in examples(text)]) == 5


@each_command
def test_every_flag_is_in_one_section_whose_example_uses_it(name):
    command, text = main.commands[name], help_of(name)
    options = [option for option in command.params if isinstance(option, click.Option)]
    assert options == [option for section in command.sections for option in section.options]
    assert len({option.name for option in options}) == len(options)
    for section, words in zip(command.sections, examples(text), strict=True):
        assert words == shlex.split(section.example.replace("\\\n", ""))[1:]
        assert words[0] == name and set(parse(words)) & set(section.options)
        shown = text.partition(f"\n{section.title}:\n")[2].partition("\n\n")[0]
        assert all(option.opts[-1] in shown for option in section.options), section.title


@each_command
def test_every_flag_has_a_sentence_that_names_its_choices(name):
    every = {word for one in main.commands.values() for p in one.params for word in p.opts}
    for option in (option for one in main.commands[name].sections for option in one.options):
        assert re.fullmatch(r"[A-Z]\S*( \S+){3,}\.", option.help), option.name
        assert all(value in option.help for value in getattr(option.type, "choices", ()))
        assert set(re.findall(r"--[a-z-]+", option.help)) <= every, option.name


def test_the_names_in_the_help_are_those_of_the_code():
    assert (list(flags.LOSSES), list(flags.OPTIMIZERS)) == (list(LOSSES), list(OPTIMIZERS))
    taken = {word for option in main.commands["rewrite"].params for word in option.opts}
    assert {flag(name) for name, key in KEYS.items() if key.help} <= taken


def test_the_help_keeps_what_looks_like_markup():
    assert "[tool.acdc]" in help_of("run")


@pytest.mark.parametrize(("arguments", "draws_help"), [("rewrite --help", True), ("run", False)])
def test_a_start_imports_no_more_than_it_needs(arguments, draws_help):
    command = [sys.executable, "-X", "importtime", "-m", "acdc.cli", *arguments.split()]
    said = subprocess.run(command, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint({"numpy", "onnx", "onnx_ir", "onnxruntime"})
    assert ("rich_click" in imported, "rich" in imported) == (draws_help, draws_help)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("re", "plain,rewrite"),
        ("rewrite m.onnx --quan", "plain,--quantize"),
        ("rewrite m.onnx --quantize i", "plain,int8 plain,int4"),
        ("rewrite m.onnx --on t", "plain,tensorrt plain,tract plain,tvm"),
        ("rewrite m.onnx --deny Softs", "plain,Softsign"),
        ("rewrite m.onnx --passes pin,deny", "plain,pin,denylist"),
        ("check m.onnx --target opencv", "file,opencv plain,opencv plain,opencv4"),
        ("check mod", "file,mod"),
        ("train m.onnx --optimizer adam", "plain,adam plain,adamw plain,adamax"),
        ("train m.onnx --loss c", "plain,cross-entropy plain,contrastive"),
        ("probe mn", "plain,mnn"),
    ],
)
def test_completion_offers_flags_and_values(typed, offered):
    place = str(len(typed.split()))
    asked = {"_ACDC_COMPLETE": "bash_complete", "COMP_WORDS": f"acdc {typed}", "COMP_CWORD": place}
    assert CliRunner().invoke(main, env=asked, prog_name="acdc").stdout.split() == offered.split()


@each_command
def test_every_flag_that_takes_a_path_completes_files(name):
    command = main.commands[name]
    for option in command.params:
        if re.search("FILE|PATH|DIR|^OUT|LIBRARY|MODEL|MODULE", option.metavar or ""):
            offered = option.shell_complete(click.Context(command), "")
            assert [item.type for item in offered] == ["file"], option.name


WORDS = "acdc check m.onnx --target tr"
SHELLS = {
    "bash": f"{{}}; COMP_WORDS=({WORDS}); COMP_CWORD=4; _acdc_completion acdc; echo $COMPREPLY",
    # zsh's own functions work only under its line editor.
    "zsh": f"compdef() :; _path_files() :; compadd() print $completions; {{}}; "
    f"words=({WORDS}); CURRENT=5; _acdc_completion",
    "fish": f"{{}}; complete --do-complete '{WORDS}'",
}


@pytest.mark.parametrize(
    "shell", ["bash", *(pytest.param(s, marks=pytest.mark.runtimes) for s in ("zsh", "fish"))]
)
def test_the_line_for_each_shell_makes_it_complete(shell, tmp_path):
    if not shutil.which(shell):
        (pytest.fail if os.environ.get("ACDC_NEEDS_HOSTS") else pytest.skip)(f"needs {shell}")
    line = re.search(rf"{shell}: +(.*)", help_of())[1]
    assert line in (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    (tmp_path / "acdc").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m acdc.cli "$@"\n')
    (tmp_path / "acdc").chmod(0o755)
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    command = [shell, "-c", SHELLS[shell].format(line)]
    finished = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert finished.stdout.split()[:1] == ["tract"], finished.stderr
