"""What the commands share: options, plugins, arrays, and how errors end a command."""

import functools
import importlib
import io
import json
import os
import runpy
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from acdc.ir.errors import Error, VerificationError, exit_code, in_file, printable
from acdc.passes.config.keys import KEYS, flag

Command = Callable[..., None]

_FORMS: dict[type, dict[str, Any]] = {
    tuple: {"multiple": True},
    bool: {"is_flag": True},
    type(None): {"type": int},
}
"""How a policy's key is given on the command line, by the type of its default."""

model_argument = click.argument("model", type=click.Path(path_type=Path))
models_argument = click.argument(
    "models",
    metavar="MODEL...",
    nargs=-1,
    required=True,
    type=click.Path(path_type=Path, readable=False),
)
format_option = click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "json"]),
    default="text",
    help="Print for people, or the same facts for machines.",
)
config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    help="Default: acdc.toml, else [tool.acdc] in pyproject.toml, in the working folder.",
)
plugin_option = click.option(
    "--plugin",
    "plugins",
    multiple=True,
    metavar="MODULE",
    help="Import a module or a .py file, for its registrations.",
)
input_option = click.option(
    "--input", "inputs", multiple=True, metavar="NAME=FILE.npy", help="The value of an input."
)
runner_option = click.option(
    "--runner",
    metavar="COMMAND",
    help="Another toolchain, as a command with {model}, and {inputs} and {outputs} if it can.",
)
processor_option = click.option(
    "--processor",
    metavar="NAME|FOLDER",
    help="The tokenizer or the image settings. Default: those beside the model.",
)
column_option = click.option(
    "--column", multiple=True, metavar="ROLE=NAME", help="As in label=stars, or text=review."
)
custom_ops_option = click.option(
    "--custom-ops", multiple=True, metavar="LIBRARY", help="An onnxruntime custom op library."
)


def runtime_options(command: Command) -> Command:
    python = click.option(
        "--python",
        type=click.Path(path_type=Path),
        help="The interpreter of the environment that has the runtime. It need not have acdc.",
    )
    chip = click.option("--chip", metavar="NAME", help="For rknn, qnn and tensorrt, as in rk3576.")
    return python(chip(command))


def provider_options(command: Command) -> Command:
    provider = click.option(
        "--provider", type=click.Choice(["cpu", "cuda", "webgpu"]), default="cpu"
    )
    trust = click.option(
        "--trust-provider", is_flag=True, help="Do not first compare a GPU with the CPU."
    )
    return provider(trust(command))


def policy_options(judged_only: bool = False) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for name, key in reversed(KEYS.items()):
            if key.help and (key.is_judged or not judged_only):
                form = _FORMS[type(key.kind.default)]
                option = click.option(flag(name), metavar=key.metavar, help=key.help, **form)
                command = option(command)
        return command

    return add


def data_options(command: Command) -> Command:
    """Real examples for a check."""
    options = (
        click.option(
            "--data",
            type=click.Path(path_type=Path),
            multiple=True,
            callback=lambda context, option, paths: paths or None,
            help="Examples to check or quantize on: what `acdc train` reads, without labels too.",
        ),
        processor_option,
        column_option,
    )
    return functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def loss_option(help: str) -> Callable[[Command], Command]:
    return click.option("--loss", metavar="cross-entropy|mse|bce|contrastive", help=help)


def reports_errors(command: Command) -> Command:
    """Exit 1 for a policy violation or a failed verification, and 2 for every other error."""

    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not hold every name
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with _only_our_errors():
                command(**arguments)
        except KeyboardInterrupt as interrupt:
            click.echo("Interrupted.", err=True)
            sys.exit(exit_code(interrupt))
        except Error as error:
            if os.environ.get("ACDC_TRACEBACK"):
                raise
            facts = reported(error)
            if arguments["output_format"] == "json":
                print_json(facts)
            sys.exit(facts["exit"])

    return guarded


def reported(error: Error) -> dict[str, Any]:
    """Tells the user, and returns the same for `--format json`."""
    click.echo(f"error: {printable(str(error))}", err=True)
    checks = error.checks if isinstance(error, VerificationError) else []
    return {"error": str(error), "exit": exit_code(error), "checks": [*map(asdict, checks)]}


@contextmanager
def _only_our_errors() -> Iterator[None]:
    """Python ends a traceback with exit code 1, which a CI gate would read as a violation."""
    try:
        yield
    except (Error, click.ClickException, click.exceptions.Exit, BrokenPipeError):
        raise
    except MemoryError as error:
        raise Error("there is not enough memory.") from error
    except Exception as error:
        raise Error(
            f"unexpected {type(error).__name__}: {error}. ACDC_TRACEBACK=1 shows where it arose."
        ) from error


def print_json(facts: object) -> None:
    click.echo(json.dumps(facts, indent=2))


def load_plugins(plugins: Iterable[str]) -> list[dict[str, Any]]:
    """Returns the global names of each."""
    namespaces = []
    for plugin in plugins:
        if "" not in sys.path:
            sys.path.append("")  # the working folder, which a console script does not search
        try:
            is_file = plugin.endswith(".py")
            namespaces.append(
                runpy.run_path(plugin) if is_file else vars(importlib.import_module(plugin))
            )
        except Exception as error:
            raise Error(
                f"cannot load the plugin {plugin!r}: {type(error).__name__}: {error}"
            ) from error
    return namespaces


def read_inputs(assignments: Iterable[str]) -> dict[str, Any]:
    import numpy as np

    arrays = {}
    for assignment in assignments:
        name, equals, file = assignment.partition("=")
        if not equals:
            raise Error(f"--input {assignment!r} is not NAME=FILE.npy.")
        with in_file(file):
            try:
                with Path(file).expanduser().open("rb") as stream:
                    arrays[name] = np.lib.format.read_array(stream)
            except OSError as error:
                raise Error(f"cannot read it: {error.strerror}.") from error
            except (ValueError, EOFError, MemoryError) as error:
                raise Error(f"it is not one array as numpy.save writes it: {error}") from error
    return arrays
