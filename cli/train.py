"""`acdc train`."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from acdc.cli import common
from acdc.cli.rewrite import chosen_pipeline, rewrite
from acdc.ir.errors import Error, printable, some

_WRITTEN = ("output", "checkpoint", "adapters", "metrics", "plot")
_SAMPLED = "On a sample of the training data, the loss went from {:.4g} to {:.4g}."
_FILE = click.Path(path_type=Path)
_OF_THE_STEP = (
    "shift",
    "label_smoothing",
    "class_weights",
    "temperature",
    "pooling",
    "lr_for",
    "lora_alpha",
    "load",
    "class_axis",
    "wrt",
    "lora",
    "rank",
    "clip_norm",
    "accumulate",
    "precision",
    "recompute",
    "strip",
)


class _Replicated(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A rank that left before it joined the job would keep the others waiting in MPI_Init."""
        try:
            return super().parse_args(ctx, args)
        except click.UsageError:
            from acdc.runtime.replicas.world import join

            with suppress(Error), join().failing_together():
                raise
            raise


@click.command(cls=_Replicated)
@common.model_argument
@click.option(
    "--data",
    type=_FILE,
    required=True,
    multiple=True,
    help="Chats, texts or a table; a folder of images; or arrays. It may repeat.",
)
@click.option(
    "-o", "--output", required=True, metavar="FILE|FOLDER/", help="The model for inference."
)
@common.processor_option
@common.column_option
@click.option(
    "--max-length", type=int, help="Cut each text to so many tokens. Default: up to 1,024."
)
@click.option(
    "--head", metavar="N|auto", help="Train a new last layer, for N classes or the data's."
)
@click.option("--teacher", type=_FILE, metavar="MODEL", help="Learn that model's outputs.")
@common.loss_option("Default: what the data is for. For arrays, the model's own scalar output.")
@click.option("--grad", metavar="Y", help="What the loss judges. Default: the first float output.")
@click.option(
    "--optimizer",
    required=True,
    metavar="NAME[:KEY=X,...]",
    help="sgd, momentum, adam, adamw, adamax or adagrad.",
)
@click.option(
    "--lr", type=float, help="The learning rate. Default: one that suits what is trained."
)
@click.option("--epochs", type=int, default=1, show_default=True, help="Passes over the data.")
@click.option(
    "--batch-size",
    type=int,
    help="Default: the model's fixed size, or 32, and 4 or 8 to write text.",
)
@click.option("--validation", metavar="FRACTION|FILE", help="Rows to hold out, or other data.")
@click.option("--schedule", type=click.Choice(["constant", "cosine"]), default="constant")
@click.option("--warmup", type=int, default=0, help="Raise the rate over this many updates.")
@click.option("--seed", type=int, default=0, help="For the held-out rows, the order and Dropout.")
@click.option("--checkpoint", type=_FILE, help="Default: beside OUT, and removed at the end.")
@click.option("--checkpoint-every", type=int, metavar="STEPS", help="Default: every ten minutes.")
@click.option("--resume", is_flag=True, help="Go on from the checkpoint, if there is one.")
@click.option(
    "--overwrite", is_flag=True, help="Replace files that acdc did not write, and a checkpoint."
)
@click.option("--adapters", type=_FILE, help="Also write the adapters alone.")
@click.option(
    "--adapter-format", type=click.Choice(["acdc", "peft", "onnxruntime"]), default="acdc"
)
@click.option("--keep-best", is_flag=True, help="Write the best epoch, as --validation implies.")
@click.option("--keep-last", is_flag=True, help="Write the last epoch, even if it is worse.")
@click.option(
    "--patience", type=int, metavar="EPOCHS", help="Also stop after so many that are no better."
)
@click.option("--metrics", type=_FILE, metavar="FILE.jsonl", help="A line for each step and epoch.")
@click.option("--plot", type=_FILE, metavar="FILE.svg", help="Draw the loss.")
@common.provider_options
@click.option("--threads", type=click.IntRange(min=1), help="Default: one for each core.")
@common.custom_ops_option
@common.config_option
@common.plugin_option
@common.format_option
@common.reports_errors
def train(
    validation: str | None,
    config: Path | None,
    plugins: tuple[str, ...],
    output_format: str,
    **flags: Any,
) -> None:
    """Fine-tune MODEL, which is a file or an exporter's folder."""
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


train.params += [option for option in rewrite.params if option.name in _OF_THE_STEP]


def _fraction_or_file(text: str | None) -> float | str | None:
    try:
        return text if text is None or Path(text).exists() else float(text)
    except ValueError:
        return text
