"""The entry point."""

import gc
from typing import Any

import click

from acdc.cli.check import check
from acdc.cli.compare import compare
from acdc.cli.help import Command
from acdc.cli.probe import probe
from acdc.cli.rewrite import rewrite
from acdc.cli.run import run
from acdc.cli.show import show
from acdc.cli.train import train
from acdc.ir import process


class _Commands(Command, click.Group):
    def main(self, *args: Any, **settings: Any) -> Any:
        """On Windows, click would turn the glob of `--wrt '*'` into the names of files."""
        if not args and "args" not in settings:  # they come from the command line
            process.claim()
        return super().main(*args, windows_expand_args=False, **settings)


@click.group(
    cls=_Commands,
    commands=[rewrite, check, compare, probe, run, train, show],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="acdc-onnx", prog_name="acdc")
def main() -> None:
    """Rewrite ONNX models into plain ONNX, for five jobs.

    \b
    Make a model run somewhere: on TensorRT, an NPU, OpenVINO or an older opset
      $ acdc rewrite model.onnx --on tract --shape pixel_values=1,3,224,224
    Make it small and fast: in int8, float16 or int4, within an error you set
      $ acdc rewrite model.onnx --quantize int8 --data photos/
    Differentiate it: for saliency maps, forces, or the gradients of weights
      $ acdc rewrite model.onnx --grad logits --seed argmax --wrt pixel_values
    Fine-tune it: on chats, tables or images, without PyTorch
      $ acdc train net/ --data photos/ -o tuned/ --head auto --optimizer adamw
    Gate it in CI: so that no export breaks where you deploy it
      $ acdc check models/ --target cuda

    `acdc COMMAND --help` lists a command's flags, with examples. For completion with the Tab key,
    add a line to your shell's start-up file:

    \b
      bash:  eval "$(_ACDC_COMPLETE=bash_source acdc)"
      zsh:   eval "$(_ACDC_COMPLETE=zsh_source acdc)"
      fish:  _ACDC_COMPLETE=fish_source acdc | source
    """
    gc.set_threshold(100_000, 50)  # a graph is many small objects that all stay alive
