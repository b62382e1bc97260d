"""The entry point."""

import gc
from typing import Any

import click

from acdc.cli.check import check
from acdc.cli.compare import compare
from acdc.cli.probe import probe
from acdc.cli.rewrite import rewrite
from acdc.cli.run import run
from acdc.cli.show import show
from acdc.cli.train import train


class _Commands(click.Group):
    def main(self, *args: Any, **settings: Any) -> Any:
        """On Windows, click would turn the glob of `--wrt '*'` into the names of files."""
        return super().main(*args, windows_expand_args=False, **settings)


@click.group(
    cls=_Commands,
    commands=[rewrite, check, compare, probe, run, train, show],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="acdc-onnx", prog_name="acdc")
def main() -> None:
    """Give an ONNX model gradients, state and program order. The result is plain ONNX."""
    gc.set_threshold(100_000)  # a graph is many small objects that all stay alive
