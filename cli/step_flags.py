"""The flags that shape a training step, which `rewrite` and `train` share."""

from typing import Any

import click

from acdc.cli import completion
from acdc.cli.flags import LOSSES, OPTIMIZERS, choice, option


def loss(help: str) -> click.Option:
    return option(
        "--loss KIND", help.format(", ".join(LOSSES)), shell_complete=completion.one_of(LOSSES)
    )


def optimizer(**settings: Any) -> click.Option:
    return option(
        "--optimizer NAME",
        f"Update the weights with this optimizer: {', '.join(OPTIMIZERS)}. Settings may follow, "
        "as in adamw:weight_decay=0.1,beta2=0.95.",
        shell_complete=completion.one_of(OPTIMIZERS),
        **settings,
    )


LOSS_SETTINGS = (
    option("--shift", "Compare each position with the next one's target, as for a language model."),
    option(
        "--class-axis N",
        "Take this axis for the classes, where the model does not show which it is.",
        type=int,
    ),
    option(
        "--label-smoothing X",
        "Spread this share of each target evenly over all classes.",
        type=float,
        default=0.0,
    ),
    option(
        "--class-weights A,B",
        "Weigh each class in the loss by its number in this list. `acdc train` also takes "
        "`balanced`, which makes up for rare classes.",
    ),
    option(
        "--temperature X",
        "Divide the scores by X. Default: 0.05 in a loss on embeddings, and 1 with a teacher.",
        type=float,
    ),
)
OPTIMIZER_SETTINGS = (
    option(
        "--lr-for GLOB=X",
        "Give the weights that match another learning rate, as in 'head.*=1e-3'.",
        multiple=True,
    ),
    option(
        "--clip-norm X", "Scale the gradients down so that their norm is at most X.", type=float
    ),
    option(
        "--accumulate N",
        "Update the weights once in N batches, with the mean of their gradients.",
        type=int,
        default=1,
    ),
)
PRECISION = option(
    "--precision TYPE",
    "Compute a step's matrix products in float32, in float16 for a GPU, or those of frozen layers "
    "in int8 for a CPU.",
    type=choice("float32", "float16", "int8"),
    default="float32",
)
RECOMPUTE = option(
    "--recompute", "Save memory by computing forward values again in the backward pass."
)
POOLING = option(
    "--pooling KIND",
    "Make one vector of an encoder's tokens by their mean, the first (cls), the last or their "
    "max. With none, a head scores each token. Default: as the model's folder says, else mean.",
    type=choice("mean", "cls", "last", "max", "none"),
)
ADAPTERS = (
    option(
        "--lora GLOB",
        "Freeze the model, and add LoRA adapters to the layers that match. "
        "`acdc show MODEL --weights` lists the layers.",
        multiple=True,
    ),
    option("--rank N", "Give each adapter this rank.", type=int, default=8),
    option(
        "--lora-alpha X", "Scale each adapter by X over its rank. Default: the rank.", type=float
    ),
    option(
        "--load PATH",
        "Take in trained weights: a saved state, a checkpoint, a file of adapters, or a folder "
        "from PEFT. Adapters are merged unless they train further.",
        shell_complete=completion.files,
    ),
)
