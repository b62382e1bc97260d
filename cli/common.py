"""What the commands share: plugins, arrays, and how errors end a command."""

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

Callback = Callable[..., None]


def reports_errors(command: Callback) -> Callback:
    """Exit 1 for a policy violation or a failed verification, and 2 for every other error."""

    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not hold every name
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with _only_our_errors():
                command(**arguments)
        except KeyboardInterrupt as interrupt:
            advice = "".join(getattr(interrupt, "__notes__", ()))
            click.echo(printable(f"Interrupted.{advice}"), err=True)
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
    """Prints the error, and returns the same facts for `--format json`."""
    click.echo(f"error: {printable(str(error))}", err=True)
    checks = error.checks if isinstance(error, VerificationError) else []
    return {"error": str(error), "exit": exit_code(error), "checks": [*map(asdict, checks)]}


@contextmanager
def _only_our_errors() -> Iterator[None]:
    """Wraps other exceptions, whose exit code of 1 a CI gate would read as a violation."""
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
    """Imports each plugin, and returns its global names."""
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
