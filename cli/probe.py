"""`acdc probe`."""

from pathlib import Path

import click

from acdc.cli import common


@click.command()
@click.argument("runtime", required=False)
@click.option("-o", "--output", type=click.Path(path_type=Path), required=True, metavar="FILE.toml")
@common.runner_option
@common.runtime_options
@click.option(
    "--op", "only", multiple=True, metavar="OP", help="Measure only these ops. Takes globs."
)
@common.plugin_option
@common.format_option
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
    """Run small models on RUNTIME, op by op, and write what it can run as a target file."""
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
