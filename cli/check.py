"""`acdc check`."""

import glob
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from acdc.cli import common
from acdc.cli.flags import CONFIG, PLUGIN, choice, models_argument, option, policy
from acdc.cli.help import Command, Section
from acdc.ir.errors import Error, printable

_SECTIONS = (
    Section(
        "Say what a model may hold",
        "acdc check models/ --target cuda --deny Tanh",
        [
            *policy("target", "deny", "allow", "max_opset", "max_rank", "types"),
            *policy("static_shapes", "require_declared_effects"),
        ],
    ),
    Section(
        "Repair what breaks that",
        "acdc check models/ --deny Erf --approximate --fix",
        [
            option(
                "--fix", "Rewrite the files that can be repaired in place, and judge them again."
            ),
            *policy("approximate", "assume_finite", "break_qdq", "unpack_weights"),
            *policy("shape", "simplify"),
        ],
    ),
    Section(
        "Configure, and report",
        "acdc check . --config mobile.toml --format sarif",
        [
            CONFIG,
            PLUGIN,
            option(
                "--format KIND",
                "Print text that is grouped by cause, or every finding as json, as sarif (2.1.0), "
                "or as annotations for a workflow on github.",
                "output_format",
                type=choice("text", "json", "sarif", "github"),
                default="text",
            ),
        ],
    ),
)


@click.command(cls=Command, sections=_SECTIONS)
@models_argument
@common.reports_errors
def check(
    models: tuple[Path, ...],
    fix: bool,
    config: Path | None,
    plugins: tuple[str, ...],
    output_format: str,
    **flags: Any,
) -> None:
    """Fail if a model holds what your deployment cannot run.

    MODEL is a file, a glob, or a folder to search. No model is run, and the runtime need not be
    installed. Side effects that onnxruntime could reorder or drop are always a finding.
    """
    from acdc.cli.findings import FORMATS
    from acdc.cli.rewrite import chosen_pipeline
    from acdc.passes import check as checking
    from acdc.passes.config.file import Config, find_config

    def command(model: Path) -> str:
        file = f"./{model}" if str(model).startswith("-") else str(model)
        given = {**flags, "config": config, "plugin": plugins}
        return shlex.join(["acdc", "rewrite", file, *_arguments(given)])

    files = [file for model in models for file in _expanded(model)]
    configured, pipeline = Config.read(config or find_config(Path())), chosen_pipeline(plugins, ())
    audit = checking.check(files, configured, flags, pipeline, command)
    if fix and (repairable := [v.file for v in audit.verdicts if any(f.fix for f in v.findings)]):
        given = {**flags, "config": configured.path, "pipeline": pipeline}
        fixed = {file: _repair(file, given, output_format) for file in repairable}
        audit = checking.check(files, configured, flags, pipeline, command)
        for verdict in audit.verdicts:
            verdict.fixed = fixed.get(verdict.file)
    click.echo(FORMATS[output_format](audit))
    sys.exit(audit.exit_code)


def _repair(file: Path, flags: Mapping[str, Any], output_format: str) -> dict[str, Any] | None:
    """Rewrites a file in place, and returns the summary. A file that fails stays as it was."""
    import acdc
    from acdc.cli import summary

    try:
        result = acdc.rewrite(file, **flags)
        written = result.save(file)
    except Error as error:
        common.reported(error)
        return None
    click.echo(printable(f"{file}: fixed"), err=True)
    # In the other formats, stdout is for a machine.
    with redirect_stdout(sys.stdout if output_format == "text" else sys.stderr):
        summary.print_summary(result, written)
        click.echo(file=sys.stdout)
    return summary.facts(result, written)


def _expanded(path: Path) -> list[Path]:
    """Expands a glob, which Windows' shells leave to the program."""
    found = [] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    return [*map(Path, sorted(found))] or [path]


def _arguments(flags: Mapping[str, Any]) -> Iterator[str]:
    from acdc.passes.config.keys import flag

    for name, given in flags.items():
        for value in given if isinstance(given, tuple) else [given]:
            if value is True:
                yield flag(name)
            elif value is not None and value is not False:
                yield from (flag(name), str(value))
