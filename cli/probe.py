"""`acdc probe`."""

from pathlib import Path

import click

from acdc.cli import common, completion, flags
from acdc.cli.flags import option
from acdc.cli.help import Command, Section
from acdc.runtime.adapters import ADAPTERS

_SECTIONS = (
    Section(
        "Choose what is measured",
        "acdc probe tract --op 'Conv*' -o tract.toml",
        [
            option(
                "-o --output FILE",
                "Write the target to this .toml file.",
                type=flags.PATH,
                required=True,
            ),
            option("--op OP", "Measure only the ops that match this glob.", "only", multiple=True),
            *flags.OTHER_RUNTIME,
        ],
    ),
    Section(
        "Configure",
        "acdc probe board --plugin board.py -o board.toml",
        [flags.PLUGIN, flags.FORMAT],
    ),
)


@click.command(cls=Command, sections=_SECTIONS, epilog=f"RUNTIME is one of {flags.RUNTIMES}.")
@click.argument("runtime", required=False, shell_complete=completion.one_of(ADAPTERS))
@common.reports_errors
def probe(
    runtime: str | None,
    output: Path,
    runner: str | None,
    python: Path | None,
    chip: str | None,
    only: tuple[str, ...],
    plugins: tuple[str, ...],
    output_format: str,
) -> None:
    """Measure which ops a runtime can run, and write a file for --target.

    It runs about 1,500 models of one node there, which takes some minutes.
    """
    from acdc.ir.errors import Error, printable
    from acdc.ir.files import atomic
    from acdc.runtime.fitting import probing, runners

    if output.suffix.lower() != ".toml":
        raise Error("a target's file must be named *.toml.")
    common.load_plugins(plugins)
    atomic.check_writable(output)
    with runners.chosen(runtime, runner, python, chip) as other:
        table = probing.probe(other, only, progress=output_format == "text")
    with atomic.staging(output) as folder:
        (folder / output.name).write_text(table.text(), encoding="utf-8")
    if output_format == "json":
        common.print_json({"output": str(output), **table.document})
    else:
        click.echo(printable(f"Wrote {output}. {table.summary}"))
