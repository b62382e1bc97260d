"""`acdc rewrite`."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from acdc.cli import common
from acdc.cli.common import Command

if TYPE_CHECKING:
    from acdc.passes.pipeline import Pipeline


def _repeatable(flag: str, metavar: str, help: str) -> Callable[[Command], Command]:
    return click.option(flag, multiple=True, metavar=metavar, help=help)


@click.command()
@common.model_argument
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Default: NAME.acdc.onnx.")
@_repeatable("--grad", "Y", "Differentiate the value Y. With several, the gradients add up.")
@click.option(
    "--seed",
    type=click.Choice(["input", "ones", "argmax"]),
    default="input",
    help="What a non-scalar Y is weighted by. Default: the new input Y_grad.",
)
@_repeatable("--wrt", "NAME", "A value, or a glob of weights. Default: all weights that Y needs.")
@_repeatable("--stop-gradient", "NAME", "Treat this value as a constant.")
@click.option("--allow-unused", is_flag=True, help="Give zeros for a --wrt that Y does not need.")
@click.option(
    "--derivative",
    type=click.Choice(["gradient", "jvp", "hvp", "jacobian", "hessian"]),
    default="gradient",
    help="What to compute. jvp and hvp take a direction, as the new inputs NAME_tangent.",
)
@click.option("--split", is_flag=True, help="Write the backward pass apart, as NAME.backward.onnx.")
@click.option(
    "--recompute", is_flag=True, help="Keep fewer forward values, and compute them again."
)
@common.loss_option("Add the input `target` and the output `loss`, and differentiate that.")
@click.option("--shift", is_flag=True, help="Each position predicts the next one's target.")
@click.option(
    "--class-axis", type=int, metavar="N", help="Where the classes lie, if nothing else tells."
)
@click.option(
    "--optimizer",
    metavar="NAME[:KEY=X,...]",
    help="Update the weights as variables: sgd, momentum, adam, adamw, adamax or adagrad.",
)
@click.option("--lr", metavar="X|input", help="The learning rate, or `input` to feed it.")
@click.option("--clip-norm", type=float, help="Scale the gradients down to this norm.")
@click.option("--accumulate", type=int, default=1, help="Update once in this many runs.")
@_repeatable("--lora", "GLOB", "Add adapters to these layers, and differentiate only those.")
@click.option("--rank", type=int, default=8, show_default=True, help="The rank of each adapter.")
@_repeatable("--shape", "NAME=8,128", "Fix the sizes of an input, or one named size: batch=4.")
@click.option("--cache-length", type=int, metavar="N", help="Give a decoder a cache of fixed size.")
@click.option("--simplify", is_flag=True, help="Fold constants and clean up, in any case.")
@_repeatable("--outputs", "A,B", "Make these values the outputs, and drop what they do not need.")
@_repeatable("--cut", "NAME", "Make this value an input.")
@common.policy_options()
@click.option("--opset", type=int, metavar="N", help="Raise or lower the model to this opset.")
@_repeatable("--state", "IN=OUT", "This input and this output are one variable. Takes * globs.")
@click.option("--embed-state", is_flag=True, help="Keep initial values in the model, as defaults.")
@common.config_option
@common.plugin_option
@_repeatable("--passes", "A,B", "Run only these passes, and those that every rewrite needs.")
@click.option("--dump-dir", type=click.Path(path_type=Path), help="Write the IR after each pass.")
@click.option("--verify", is_flag=True, help="Check outputs and gradients before writing.")
@common.input_option
@common.custom_ops_option
@common.format_option
@common.reports_errors
def rewrite(
    model: Path,
    output: Path | None,
    config: Path | None,
    plugins: tuple[str, ...],
    passes: tuple[str, ...],
    inputs: tuple[str, ...],
    output_format: str,
    **flags: Any,
) -> None:
    """Run the pipeline on MODEL, write plain ONNX, and say what changed.

    OP is Type or domain::Type, globs allowed.
    """
    import acdc
    from acdc.cli import summary
    from acdc.ir.files.save import check_destination
    from acdc.passes.config.file import find_config

    if inputs and not flags["verify"]:
        raise acdc.Error("--input gives --verify its data. Add --verify, or use `acdc run`.")
    pipeline = chosen_pipeline(plugins, passes)
    if output is not None:
        check_destination(output)  # before the work, which may take a while
    result = acdc.rewrite(
        model,
        config=config or find_config(Path()),
        pipeline=pipeline,
        inputs=common.read_inputs(inputs),
        **flags,
    )
    files = result.save(output or model.with_name(f"{model.stem}.acdc.onnx"))
    if output_format == "json":
        common.print_json(summary.facts(result, files))
    else:
        summary.print_summary(result, files)


def chosen_pipeline(plugins: Iterable[str], passes: Sequence[str]) -> "Pipeline":
    from acdc.passes.default_pipeline import default_pipeline

    pipeline = default_pipeline()
    for plugin in common.load_plugins(plugins):
        if extend := plugin.get("extend_pipeline"):
            pipeline = extend(pipeline)
    if passes:
        pipeline = pipeline.only(*(name.strip() for name in ",".join(passes).split(",")))
    return pipeline


def shaping_options() -> list[click.Parameter]:
    """The flags that say what the new model is to be. `acdc show --html` takes them too."""
    others = {"model", "output", "config", "plugins", "output_format"}
    others |= {"dump_dir", "verify", "inputs", "custom_ops"}
    return [option for option in rewrite.params if option.name not in others]
