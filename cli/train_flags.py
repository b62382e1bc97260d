"""The flags of `acdc train`, by job."""

import click

from acdc.cli import completion, flags, step_flags
from acdc.cli.flags import PATH, choice, option, policy
from acdc.cli.help import Section


def _example(more: str) -> str:
    return f"acdc train model/ --data rows.csv -o tuned/ --optimizer adamw \\\n    {more}"


_REQUIRED = Section(
    "Every run needs",
    "acdc train model/ --data rows.csv -o tuned/ --optimizer adamw",
    [
        option(
            "--data PATH",
            "Train on these examples: chats or texts, a table, a folder of images with a "
            "subfolder for each class, or an .npz of arrays.",
            type=PATH,
            required=True,
            multiple=True,
        ),
        option(
            "-o --output OUT",
            "Write the trained model, for inference, to this file. With a name that ends in /, "
            "write a whole folder that loads where MODEL did.",
            required=True,
            shell_complete=completion.files,
        ),
        step_flags.optimizer(required=True),
    ],
)
_DATA = Section(
    "Read the data",
    _example("--column text=review --column label=stars"),
    [
        flags.COLUMN,
        flags.PROCESSOR,
        option(
            "--max-length N",
            "Cut each text to N tokens. Default: the model's limit, and at most 1,024.",
            type=int,
        ),
    ],
)
_WEIGHTS = Section(
    "Choose what is trained",
    _example("--lora '*_proj*' --rank 16"),
    [
        option(
            "--head N|auto",
            "Train a new last layer, for N classes, or with auto for those of the data.",
            shell_complete=completion.one_of(["auto"]),
        ),
        step_flags.POOLING,
        option(
            "--wrt GLOB",
            "Train the weights that match, beside a new head or adapters. Default: only those "
            "two, and without them all weights.",
            multiple=True,
        ),
        *step_flags.ADAPTERS,
    ],
)
_LOSS = Section(
    "Choose the loss",
    _example("--head auto --teacher large/ --temperature 2"),
    [
        step_flags.loss(
            "Minimize this loss: {}. Default: the one that suits the model and the data's "
            "columns, or for arrays the model's own scalar output."
        ),
        option(
            "--grad Y",
            "Apply the loss to this value. Default: the first float output, or the first scalar "
            "one if the model computes its own loss.",
        ),
        option("--teacher MODEL", "Learn that model's outputs, in place of labels.", type=PATH),
        *step_flags.LOSS_SETTINGS,
    ],
)
_PACE = Section(
    "Set the length and the pace",
    _example("--epochs 3 --lr 1e-4 --schedule cosine --warmup 100"),
    [
        option("--epochs N", "Go through the data N times.", type=int, default=1),
        option(
            "--batch-size N",
            "Put N rows in a batch. Default: the model's fixed size, else 32, 4 for a language "
            "model, or 8 for an encoder with a decoder.",
            type=int,
        ),
        option(
            "--lr X",
            "Set the highest learning rate. Default: one that suits what is trained.",
            type=float,
        ),
        option(
            "--schedule KIND",
            "Keep the rate constant, or let it fall towards zero along a cosine.",
            type=choice("constant", "cosine"),
            default="constant",
        ),
        option(
            "--warmup N", "Raise the rate evenly over the first N updates.", type=int, default=0
        ),
        *step_flags.OPTIMIZER_SETTINGS,
        option(
            "--seed N",
            "Decide the held-out rows, the order of the rows, and random ops such as Dropout.",
            type=int,
            default=0,
        ),
    ],
)
_VALIDATION = Section(
    "Validate, and follow the run",
    _example("--epochs 20 --validation 0.1 --patience 2 --plot loss.svg"),
    [
        option(
            "--validation X|FILE",
            "Measure the loss after each epoch, on this fraction of the rows, which is held out, "
            "or on the data in this file.",
            shell_complete=completion.files,
        ),
        option("--patience N", "Stop after N epochs that do not validate better.", type=int),
        option(
            "--keep-best", "Write the epoch that validates best, as is usual with --validation."
        ),
        option("--keep-last", "Write the last epoch, even if it made the model worse."),
        option("--metrics FILE", "Log each step and epoch there, as a line of JSON.", type=PATH),
        option("--plot FILE", "Draw the loss into this .svg file.", type=PATH),
    ],
)
_FILES = Section(
    "Resume a run, and write more",
    _example("--checkpoint run.safetensors --resume"),
    [
        option(
            "--checkpoint FILE",
            "Keep the checkpoint there. Default: NAME.checkpoint.safetensors beside OUT, which is "
            "removed at the end.",
            type=PATH,
        ),
        option(
            "--checkpoint-every N",
            "Write the checkpoint every N steps, and after each epoch. Default: every ten minutes.",
            type=int,
        ),
        option("--resume", "Go on from the checkpoint, if there is one."),
        option(
            "--overwrite",
            "Replace files in OUT that acdc did not write, and an unfinished run's checkpoint.",
        ),
        option("--adapters PATH", "Also write the LoRA adapters alone, to this path.", type=PATH),
        option(
            "--adapter-format KIND",
            "Write them as a safetensors file (acdc), a folder for PEFT (peft), or an "
            ".onnx_adapter file (onnxruntime).",
            type=choice("acdc", "peft", "onnxruntime"),
            default="acdc",
        ),
    ],
)
_HARDWARE = Section(
    "Choose the hardware, and save time or memory",
    _example("--provider cuda --precision float16"),
    [
        *flags.PROVIDER,
        option(
            "--threads N",
            "Compute on N threads. Default: one for each core.",
            type=click.IntRange(min=1),
        ),
        step_flags.PRECISION,
        step_flags.RECOMPUTE,
    ],
)
_GENERAL = Section(
    "Configure",
    _example("--strip Dropout --format json"),
    [*policy("strip"), flags.CUSTOM_OPS, *flags.GENERAL],
)
SECTIONS = _REQUIRED, _DATA, _WEIGHTS, _LOSS, _PACE, _VALIDATION, _FILES, _HARDWARE, _GENERAL
