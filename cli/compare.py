"""`acdc compare`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from acdc.cli import common
from acdc.cli.flags import EXAMPLES, GENERAL, PATH
from acdc.cli.help import Command, Section
from acdc.ir.errors import printable

if TYPE_CHECKING:
    from acdc.runtime.verification.compare import Comparison, Measures


_SECTIONS = (
    Section("Give real inputs", "acdc compare model.onnx small.onnx --data photos/", EXAMPLES),
    Section("Configure", "acdc compare model.onnx small.onnx --format json", GENERAL),
)


@click.command(cls=Command, sections=_SECTIONS)
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@common.reports_errors
def compare(
    a: Path,
    b: Path,
    inputs: tuple[str, ...],
    config: Path | None,
    plugins: tuple[str, ...],
    output_format: str,
    **flags: Any,
) -> None:
    """Tell whether two models agree, and if not, at which node they part.

    It runs A and B on the same inputs, and also prints their sizes and times.
    """
    import acdc
    from acdc.passes.config.file import find_config

    common.load_plugins(plugins)
    config = config or find_config(Path())
    found = acdc.compare(a, b, inputs=common.read_inputs(inputs), config=config, **flags)
    if output_format == "json":
        common.print_json(asdict(found) | {"exit": int(not found.agree)})
    else:
        _print(found, a, b)
    if not found.agree:
        sys.exit(1)


def _print(found: "Comparison", a: Path, b: Path) -> None:
    from acdc.cli.summary import print_checks, print_rows

    differ = any(check.status == "failed" for check in found.checks)
    verdict = "agree" if found.agree else "differ" if differ else "could not be compared"
    click.echo(printable(f"The models {verdict}, on {found.inputs}."))
    print_checks(found.checks)
    if found.node:
        beside = f", where {a} has {found.counterpart}" * bool(found.counterpart)
        click.echo(printable(f"\nThey part at {found.node} of {b}{beside}."))
    click.echo()
    print_rows([(str(a), *_cells(found.a)), (str(b), *_cells(found.b))])
    for warning in found.warnings:
        click.echo(printable(f"\nNote: {warning}"))


def _cells(measures: "Measures") -> tuple[str, str]:
    from rich.filesize import decimal

    time = "fails" if measures.seconds is None else f"{measures.seconds * 1000:,.2f} ms"
    return decimal(measures.bytes), time
