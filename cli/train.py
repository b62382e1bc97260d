"""`acdc train`."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from acdc.cli import common
from acdc.cli.flags import model_argument
from acdc.cli.help import Command
from acdc.cli.rewrite import chosen_pipeline
from acdc.cli.train_flags import SECTIONS
from acdc.ir.errors import Error, printable, some

_WRITTEN = ("output", "checkpoint", "adapters", "metrics", "plot")
_SAMPLED = "On a sample of the training data, the loss went from {:.4g} to {:.4g}."


class _Replicated(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A rank that left before it joined the job would keep the others waiting in MPI_Init."""
        try:
            return super().parse_args(ctx, args)
        except click.UsageError:
            from acdc.runtime.replicas.world import join

            with suppress(Error), join().failing_together():
                raise
            raise


@click.command(cls=_Replicated, sections=SECTIONS)
@model_argument
@common.reports_errors
def train(
    validation: str | None,
    config: Path | None,
    plugins: tuple[str, ...],
    output_format: str,
    **flags: Any,
) -> None:
    """Fine-tune a model on chats, tables or images, without PyTorch.

    MODEL is an ONNX file or an exporter's folder. The model and the data's columns decide the
    task, and the plan is printed before the first step.
    """
    import acdc
    from acdc.passes.config.file import find_config
    from acdc.runtime.replicas.world import join
    from acdc.runtime.training.destinations import Inputs

    with join().failing_together():
        pipeline = chosen_pipeline(plugins, ())
        config = config or find_config(Path())
        for path in filter(None, map(flags.get, _WRITTEN)):
            Inputs(map(Path, plugins)).check_spared(Path(path))
    history = acdc.train(
        validation=_fraction_or_file(validation),
        config=config,
        pipeline=pipeline,
        progress=output_format == "text",
        **flags,
    )
    if not history.files:  # another replica writes them, and says so
        return
    if output_format == "json":
        common.print_json(asdict(history))
        return
    resumed = f", {history.resumed_at} of them before" if history.resumed_at else ""
    steps = len(history.losses)
    lines = [
        f"Trained {history.parameters:,} parameters for {steps} step{'s' * (steps != 1)}{resumed}.",
        *([_SAMPLED.format(*history.sample_losses)] if history.sample_losses else []),
        *([f"Classes: {some(history.classes, 12)}."] if history.classes else []),
        *([f"Kept the weights of epoch {history.kept_epoch}."] if history.kept_epoch else []),
        *([str(history.narrowing)] if history.narrowing else []),
        *(f"warning: {warning}" for warning in history.warnings),
        *(f"Wrote {file}" for file in history.files),
    ]
    click.echo(printable("\n".join(lines)))


def _fraction_or_file(text: str | None) -> float | str | None:
    try:
        return text if text is None or Path(text).exists() else float(text)
    except ValueError:
        return text
