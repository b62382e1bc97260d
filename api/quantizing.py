"""`acdc.rewrite` with `quantize`: a rewrite in floats, the quantizer, and one for the target."""

import gc
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path

import onnx_ir as ir

from acdc.ir import interface, walk
from acdc.ir.errors import Error, NoGainError, did_you_mean, in_file
from acdc.ir.files import load, save
from acdc.ir.files.load import Held, Source, path_of
from acdc.passes import targets
from acdc.passes.config.layers import with_policy
from acdc.passes.config.options import Options
from acdc.passes.context import Context
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.pipeline import watched, watcher_of
from acdc.passes.quantize.schemes import TYPES, Kernels
from acdc.passes.report import Report
from acdc.passes.result import Result
from acdc.rewriting import Rewriting
from acdc.runtime import feeds
from acdc.runtime.folders.folder import Folder, is_decoder
from acdc.runtime.quantization import examples, preparation
from acdc.runtime.quantization.examples import Examples
from acdc.runtime.quantization.generation import Generation
from acdc.runtime.quantization.quantizer import Quantizer
from acdc.runtime.quantization.routes import Batch

_AROUND = "for the rewrites before and after quantizing"
_MADE_UP = (
    "Only made-up inputs were tried. Real ones may have other errors, or overflow where these "
    "kept 16 times below the limit. --data would tell."
)


@dataclass(frozen=True)
class Quantizing:
    rewriting: Rewriting
    type: str | None
    max_error: float | None
    folder: Folder | None = None
    """The export's folder, if the model is one of several that generate together."""

    def __post_init__(self) -> None:
        if self.type is None:
            raise Error("--max-error needs --quantize too.")
        if self.type not in TYPES:
            raise Error(f"--quantize takes one of {TYPES}.{did_you_mean(self.type, TYPES)}")
        if self.max_error is not None and not 0 < self.max_error < math.inf:
            raise Error("--max-error must be above zero.")
        if self.rewriting.examples is None and self.type != "float16":
            raise Error(f"--quantize {self.type} measures on real examples. Give --data.")

    def of_each(self, asked: Mapping[Path, Options]) -> dict[Path, Result]:
        """Quantizes each model of one folder."""
        shares_data, folder = self.rewriting.examples is not None and len(asked) > 1, None
        if shares_data and any(map(is_decoder, asked)):
            folder = Folder.of(Folder.of(next(iter(asked))).root)
        is_whole = folder is not None and asked.keys() <= {*folder.models}
        return {
            path: replace(self, rewriting=own, folder=folder).of_model(path, options)
            for path, own, options in self.rewriting.for_each(asked, shares_data and not is_whole)
        }

    def of_model(self, source: Source, options: Options) -> Result:
        rewriting, (first, second) = self.rewriting, preparation.stages(options)
        if self.folder is not None and path_of(source) != self.folder.trained[0]:
            rewriting = replace(rewriting, examples=None)  # they are the first model's
        plain = replace(rewriting, on=None, runner=None, partition=False)
        pipeline = preparation.with_fixed_weights(rewriting.pipeline)
        floats = replace(plain, pipeline=pipeline).of_model(source, first)
        original = load.load(source, weights=False)
        with in_file(path_of(source)):
            if floats.report.state:
                raise Error(
                    "--quantize takes a model whose state is fed. Give it as it was exported."
                )
            preparation.prepare(floats.model, str(self.type))
            model, done = Quantizer(
                floats.model,
                self._kernels(options),
                self._examples(floats.model, path_of(source)),
                self.max_error,
                rewriting.engine,
                rewriting.progress,
            ).run()
            gc.collect()
            interface.stamp(model)
            watcher, so_far = watcher_of(rewriting.pipeline), Report(quantization=done)
            so_far.seconds["quantize"] = done.took
            watcher("quantize", model, Context(second, so_far))
            rest = replace(rewriting, pipeline=watched(default_pipeline(), watcher), dumps=None)
            result = rest.of_model(Held(model), second)
            done.bytes = save.size(original), save.size(result.model)
            if done.bytes[1] >= done.bytes[0] and done.seconds[1] >= done.seconds[0]:
                raise NoGainError(f"the policy undoes {self.type}: the result would be no smaller.")
        result.model.meta[save.CAME_APART] = save.needs_data_file(floats.model)
        result.spare_source_of(floats)
        result.report.quantization = done
        result.report.warnings += [_MADE_UP] * done.is_made_up
        result.report.warnings += rewriting.examples.warnings if rewriting.examples else []
        _take_over(result.report, floats.report)
        if result.report.checks:
            result.report.verified_on = f"{result.report.verified_on}, {_AROUND}"
        return result

    def _kernels(self, options: Options) -> Kernels:
        if (runtime := self.rewriting.on) in targets.shipped():
            options = with_policy(options, {"target": runtime})
        kernels = Kernels.of(str(self.type), options)
        is_other = self.rewriting.on or self.rewriting.runner
        return replace(kernels, is_cpu=False, is_dynamic=False) if is_other else kernels

    def _examples(self, model: ir.Model, path: Path | None) -> Examples:
        declared = {walk.name(value): value for value in model.graph.inputs}
        given = feeds.checked(self.rewriting.inputs, declared)
        if (data := self.rewriting.examples) is None:
            return Examples.made_up(model, given, self.rewriting.engine)
        folder = self.folder or (Folder.of(path) if path else None)
        generation = Generation(folder, self.rewriting.engine) if folder else None

        def expand(batch: Batch) -> list[Batch]:
            if generation is None or path is None:
                return [examples.completed({**batch, **given}, model)]
            return generation.batches(path, model, {**batch, **given})

        if folder is None or path == (first := folder.trained[0]):
            return Examples.read(data, model, expand)
        data = replace(data, model=first)
        return Examples.read(data, load.load(first, weights=False), expand, is_row_by_row=True)


def _take_over(report: Report, earlier: Report) -> None:
    """Merges into `report` what the earlier rewrite in floats did."""
    report.nodes = earlier.nodes[0], report.nodes[1]
    report.opset = earlier.opset[0], report.opset[1]
    report.checks = [*earlier.checks, *(x for x in report.checks if x not in earlier.checks)]
    report.warnings = list(dict.fromkeys([*earlier.warnings, *report.warnings]))
    for one in fields(report):
        if not getattr(report, one.name):
            setattr(report, one.name, getattr(earlier, one.name))
