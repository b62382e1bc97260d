"""`acdc rewrite`."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from acdc.cli import common
from acdc.cli.flags import models_argument
from acdc.cli.help import Command
from acdc.cli.rewrite_flags import SECTIONS
from acdc.ir.errors import Error

if TYPE_CHECKING:
    from acdc.passes.pipeline import Pipeline


@click.command(cls=Command, sections=SECTIONS)
@models_argument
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
    """Port, quantize or differentiate a model, and write it as plain ONNX.

    MODEL is an ONNX file, a text file named *.onnxtxt, or an exporter's folder. The flags of
    all sections combine. It prints what changed, and what to feed the new model.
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
    """Returns the default path of the result."""
    if not model.is_dir():
        return model.with_name(f"{model.stem}{mark}.onnx")
    folder = _named(model)
    return folder.parent / f"{folder.name}{mark}"


def _named(folder: Path) -> Path:
    """Returns a path that ends with the folder's name, which `.` and `..` do not."""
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
