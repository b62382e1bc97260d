"""How a flag is declared, and the flags that several commands take."""

from pathlib import Path
from typing import Any

import click

from acdc.cli import completion
from acdc.passes.config.keys import KEYS, flag
from acdc.runtime.adapters import ADAPTERS

PATH = click.Path(path_type=Path)
LOSSES = ("cross-entropy", "mse", "bce", "contrastive")
OPTIMIZERS = ("sgd", "momentum", "adam", "adamw", "adamax", "adagrad")
RUNTIMES = ", ".join(ADAPTERS)

_BY_DEFAULT: dict[type, dict[str, Any]] = {
    tuple: {"multiple": True},
    bool: {"is_flag": True},
    type(None): {"type": int},
}
"""How a policy's key is given on the command line, by the type of its default."""


def option(usage: str, help: str, name: str | None = None, **settings: Any) -> click.Option:
    """Declares a flag. `usage` is as a user types it: "-o --output FILE", or "--verify"."""
    spellings = [word for word in usage.split() if word.startswith("-")]
    metavar = next((word for word in usage.split() if word not in spellings), None)
    if "default" in settings:
        help += f" Default: {settings['default']}."
    if settings.get("multiple"):
        help += " May repeat."
    if metavar == "OP":
        settings["shell_complete"] = completion.ops
    settings |= {"metavar": metavar} if metavar else {"is_flag": True}
    return click.Option([*spellings, *filter(None, [name])], help=help, **settings)


def choice(*values: str) -> click.Choice[str]:
    return click.Choice(values)


def policy(*names: str) -> list[click.Option]:
    """Returns the flags for these keys of the config file's `[policy]`."""
    return [
        option(
            f"{flag(name)} {KEYS[name].metavar or ''}",
            KEYS[name].help or "",
            shell_complete=completion.targets if name == "target" else None,
            **_BY_DEFAULT[type(KEYS[name].kind.default)],
        )
        for name in names
    ]


model_argument = click.argument("model", type=PATH)
models_argument = click.argument(
    "models",
    metavar="MODEL...",
    nargs=-1,
    required=True,
    type=click.Path(path_type=Path, readable=False),
)

FORMAT = option(
    "--format KIND",
    "Print text for people, or json with the same facts for programs.",
    "output_format",
    type=choice("text", "json"),
    default="text",
)
CONFIG = option(
    "--config FILE",
    "Read the policy and the effects of custom ops from this TOML file. Default: acdc.toml, else "
    "[tool.acdc] in pyproject.toml, in the working folder.",
    type=PATH,
)
PLUGIN = option(
    "--plugin MODULE",
    "Import this module or .py file, which registers your own rules, passes or runtimes.",
    "plugins",
    multiple=True,
    shell_complete=completion.files,
)
GENERAL = (CONFIG, PLUGIN, FORMAT)

INPUT = option(
    "--input NAME=FILE",
    "Feed the input NAME with the array in this .npy file.",
    "inputs",
    multiple=True,
    shell_complete=completion.files,
)
CUSTOM_OPS = option(
    "--custom-ops LIBRARY",
    "Load this onnxruntime library of custom ops to run the model.",
    multiple=True,
    shell_complete=completion.files,
)
PROCESSOR = option(
    "--processor NAME",
    "Take the tokenizer or the image settings from this folder or Hugging Face model. Default: "
    "those beside the model.",
    shell_complete=completion.files,
)
COLUMN = option(
    "--column ROLE=NAME",
    "Say which column of the data plays a role, as in text=review, label=stars or ignore=id,date. "
    "Usual names are found without it.",
    multiple=True,
)
EXAMPLES = (
    option(
        "--data PATH",
        "Run on these real examples in place of made-up inputs: a folder of images, a file of "
        "texts or chats, a table, or an .npz with an array for each input. They need no labels.",
        type=PATH,
        multiple=True,
        callback=lambda context, option, paths: paths or None,
    ),
    PROCESSOR,
    COLUMN,
    INPUT,
    CUSTOM_OPS,
)

OTHER_RUNTIME = (
    option(
        "--runner COMMAND",
        "Use any other toolchain, by a command that gets the file as {model} and fails if it "
        "cannot take it. For the numbers to be compared, it also reads the .npz file {inputs} and "
        "writes the .npz file {outputs}.",
    ),
    option(
        "--python PATH",
        "Run the runtime with this interpreter or virtual environment, which need not have acdc.",
        type=PATH,
    ),
    option(
        "--chip NAME",
        "Compile for this chip. Default: "
        + ", ".join(f"{one.chip} for {one.name}" for one in ADAPTERS.values() if one.chip)
        + ".",
    ),
)
PROVIDER = (
    option(
        "--provider NAME",
        "Run on this execution provider of onnxruntime: cpu, cuda or webgpu.",
        type=choice("cpu", "cuda", "webgpu"),
        default="cpu",
    ),
    option("--trust-provider", "Do not first check that the GPU computes what the CPU does."),
)
