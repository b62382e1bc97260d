"""The page of `acdc show --html`, which draws a model and what each pass does to it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import acdc
from acdc.cli import summary
from acdc.cli.page import document
from acdc.cli.page.history import History
from acdc.ir.errors import Error, exit_code, printable
from acdc.passes.pipeline import Pass, Pipeline, watched
from acdc.passes.prepare.normalize import normalize
from acdc.passes.report import Quantization

_REPAIRING_PASSES = ("raise_opset", "denylist", "opset", "check_opset")


def write_model(file: Path, model: Path, config: Path | None) -> None:
    """Write the page of the model as it is."""
    history = History()
    acdc.rewrite(model, config=config, pipeline=watched(Pipeline([Pass(normalize)]), history))
    document.write(file, model.name, history.last_snapshot())


def write_rewrite(file: Path, model: Path, pipeline: Pipeline, flags: Mapping[str, Any]) -> None:
    """Write the page of a rewrite. If a repair fails, the page shows how far the rewrite came."""
    history = History()
    try:
        report = acdc.rewrite(model, pipeline=watched(pipeline, history), **flags).report
    except Error as error:
        failed_pass = history.unfinished_pass(pipeline.names)
        if history.is_empty or not (exit_code(error) == 1 or failed_pass in _REPAIRING_PASSES):
            raise  # a mistake in the command must not overwrite a good page
        if failed_pass is not None:
            history.record_failure(failed_pass)
        failure = {"failure": printable(error.args[0])}
        document.write(file, model.name, history.all_snapshots() | failure)
        error.args = (f"{error.args[0]}\nWrote {file}, which shows how far the rewrite came.",)
        raise
    sentences = summary.sentences(report)
    if report.quantization is not None:
        sentences.insert(0, _quantization_sentence(report.quantization))
    document.write(file, model.name, history.all_snapshots() | {"summary": sentences})


def _quantization_sentence(done: Quantization) -> str:
    return (
        f"Quantized to {done.type}: {done.bytes[1] / done.bytes[0]:.2f} of the size, with an error "
        f"of {done.error:.2g} where {done.max_error:g} is allowed."
    )
