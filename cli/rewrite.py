"""`acdc rewrite`."""

import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from acdc.cli import common
from acdc.cli.common import Command
from acdc.ir.errors import Error

if TYPE_CHECKING:
    from acdc.passes.pipeline import Pipeline


def _repeatable(flag: str, metavar: str, help: str) -> Callable[[Command], Command]:
    return click.option(flag, multiple=True, metavar=metavar, help=help)


@click.command()
@common.models_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="A file or a folder. Default: NAME.acdc.onnx, or FOLDER.acdc for a folder.",
)
@click.option("--overwrite", is_flag=True, help="For a folder: replace files that are not acdc's.")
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
@click.option("--per-example", is_flag=True, help="Give each row of the batch its own gradient.")
@click.option("--split", is_flag=True, help="Write the backward pass apart, as NAME.backward.onnx.")
@click.option(
    "--recompute", is_flag=True, help="Keep fewer forward values, and compute them again."
)
@common.loss_option("Add the input `target` and the output `loss`, and differentiate that.")
@click.option("--shift", is_flag=True, help="Each position predicts the next one's target.")
@click.option(
    "--class-axis", type=int, metavar="N", help="Where the classes lie, if nothing else tells."
)
@click.option("--label-smoothing", type=float, default=0.0, help="The share that all classes get.")
@click.option("--class-weights", metavar="A,B", help="One for each class. train takes `balanced`.")
@click.option("--soft-targets", is_flag=True, help="The target holds each class's probability.")
@click.option("--sample-weights", is_flag=True, help="Add the input sample_weight, for each row.")
@click.option(
    "--temperature", type=float, help="Of a loss on embeddings (0.05), or of a teacher (1)."
)
@click.option(
    "--optimizer",
    metavar="NAME[:KEY=X,...]",
    help="Update the weights as variables: sgd, momentum, adam, adamw, adamax or adagrad.",
)
@click.option("--lr", metavar="X|input", help="The learning rate, or `input` to feed it.")
@_repeatable("--lr-for", "GLOB=X", "Another learning rate for these weights.")
@click.option("--clip-norm", type=float, help="Scale the gradients down to this norm.")
@click.option("--accumulate", type=int, default=1, help="Update once in this many runs.")
@click.option(
    "--precision",
    type=click.Choice(["float32", "float16", "int8"]),
    default="float32",
    help="Of a step's products. float16 is for GPUs, and int8 for frozen layers.",
)
@_repeatable("--lora", "GLOB", "Add adapters to these layers, and differentiate only those.")
@click.option("--rank", type=int, default=8, show_default=True, help="The rank of each adapter.")
@click.option("--lora-alpha", type=float, help="An adapter's scale is X / rank. Default: the rank.")
@click.option("--head", type=int, metavar="N", help="A new last layer, for N classes.")
@_repeatable("--classes", "NAME", "The name of each class of that head, in order.")
@click.option(
    "--pooling",
    type=click.Choice(["mean", "cls", "last", "max", "none"]),
    help="How the tokens become one vector. With none, a head scores each token.",
)
@click.option("--load", metavar="PATH", help="Take in a saved state, adapters, or PEFT's folder.")
@click.option("--inference", is_flag=True, help="Also write NAME.inference.onnx, fed by the state.")
@_repeatable("--pin", "NAME=VALUE", "Make an input a constant, as in sr=16000.")
@click.option("--cache-length", type=int, metavar="N", help="Give a decoder a cache of fixed size.")
@_repeatable("--outputs", "A,B", "Make these values the outputs, and drop what they do not need.")
@_repeatable("--cut", "NAME", "Make this value an input.")
@click.option(
    "--quantize",
    type=click.Choice(["float16", "int8", "int4"]),
    help="Narrow the model as far as --max-error allows, by what --data shows.",
)
@click.option(
    "--max-error",
    type=float,
    metavar="X",
    help="The relative error that each output may have. The default depends on the type.",
)
@common.policy_options()
@click.option("--opset", type=int, metavar="N", help="Raise or lower the model to this opset.")
@_repeatable("--state", "IN=OUT", "This input and this output are one variable. Takes * globs.")
@click.option("--embed-state", is_flag=True, help="Keep initial values in the model, as defaults.")
@common.config_option
@common.plugin_option
@_repeatable("--passes", "A,B", "Run only these passes, and those that every rewrite needs.")
@click.option("--dump-dir", type=click.Path(path_type=Path), help="Write the IR after each pass.")
@click.option("--verify", is_flag=True, help="Check outputs and gradients before writing.")
@click.option("--on", metavar="RUNTIME", help="Run the result there, and repair what fails.")
@common.runner_option
@common.runtime_options
@click.option(
    "--time-limit", type=float, metavar="SECONDS", help="For --on and --runner. Default: 600."
)
@click.option(
    "--partition", is_flag=True, help="If need be, leave a part before and after to onnxruntime."
)
@common.data_options
@common.input_option
@common.custom_ops_option
@common.format_option
@common.reports_errors
def rewrite(
    models: tuple[Path, ...],
    output: Path | None,
    config: Path | None,
    plugins: tuple[str, ...],
    passes: tuple[str, ...],
    inputs: tuple[str, ...],
    output_format: str,
    **flags: Any,
) -> None:
    """Run the pipeline on each MODEL, write plain ONNX, and say what changed.

    MODEL is a file or an exporter's folder. OP is Type or domain::Type, globs allowed.
    """
    from acdc.passes.config.file import find_config

    checks = (flags[name] for name in ("verify", "on", "runner", "partition", "quantize"))
    if inputs and not (any(checks) or flags["precision"] == "int8"):
        raise Error("--input gives --verify its data. Add --verify or --on, or use `acdc run`.")
    flags = {name: value for name, value in flags.items() if value is not None}
    flags |= {"config": config or find_config(Path()), "progress": output_format == "text"}
    flags |= {"pipeline": chosen_pipeline(plugins, passes), "inputs": common.read_inputs(inputs)}
    reports = []
    for model, target in _destinations(models, output).items():
        try:
            reports.append(_rewrite_one(model, target, flags))
        except Error as error:
            if len(models) == 1:
                raise
            reports.append({"model": str(model), **common.reported(error)})
    if output_format == "json":
        common.print_json(reports if len(models) > 1 else reports[0])
    if code := max(report.get("exit", 0) for report in reports):
        sys.exit(code)


def _destinations(models: Sequence[Path], output: Path | None) -> dict[Path, Path]:
    if output is None:
        return {model: _beside(model, ".acdc") for model in models}
    if len(models) == 1 and (models[0].is_dir() or not output.is_dir()):
        return {models[0]: output}
    if not output.is_dir():
        raise Error(f"for several models, -o must name a folder. Create {str(output)!r} first.")
    found = {model: output / _beside(model, "").name for model in models}
    if len(set(found.values())) < len(found):
        raise Error("two of the models have one name, so they cannot go to one folder.")
    if any(model.resolve() == target.resolve() for model, target in found.items()):
        raise Error("-o names a model's own folder. To replace files, use `acdc check --fix`.")
    return found


def _beside(model: Path, mark: str) -> Path:
    """A name for the result."""
    if not model.is_dir():
        return model.with_name(f"{model.stem}{mark}.onnx")
    folder = _named(model)
    return folder.parent / f"{folder.name}{mark}"


def _named(folder: Path) -> Path:
    """Spelled so that it ends with its name, which `.` and `..` do not."""
    return folder.resolve() if folder.name in ("", "..") else folder


def _rewrite_one(model: Path, target: Path, flags: dict[str, Any]) -> dict[str, Any]:
    import acdc
    from acdc.cli import summary
    from acdc.ir.files import save
    from acdc.runtime.folders import rewritten

    if model.is_dir():  # before the work, which may take a while
        rewritten.check_destination(model, target, flags["overwrite"])
    elif model.exists():
        save.check_destination(target)
    try:
        result = acdc.rewrite(model, **flags)
    except acdc.FitError as error:
        namesake = Path(f"{_named(target)}.onnx") if model.is_dir() else target
        if files := error.save(namesake.with_suffix(".fault.onnx")):
            listed = ", ".join(map(str, files))
            error.args = (f"{error.args[0]}\nThe smallest model that shows it: {listed}",)
        raise
    files = result.save(target)
    if isinstance(result, rewritten.FolderResult):
        if flags["progress"]:
            summary.print_folder_summary(result, target, files)
        return summary.folder_facts(result, target, files)
    if flags["progress"]:
        summary.print_summary(result, files)
    return summary.facts(result, files)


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
    others = {"models", "output", "config", "plugins", "output_format"}
    others |= {
        "inference",
        "overwrite",
        "dump_dir",
        "verify",
        "on",
        "runner",
        "python",
        "chip",
        "partition",
        "time_limit",
    }
    return [option for option in rewrite.params if option.name not in others]
