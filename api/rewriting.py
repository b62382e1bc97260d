"""The steps of `acdc.rewrite`: compiling a model, fitting it to a runtime, and checking it."""

import gc
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from acdc.ir.errors import PolicyError, in_file, printable
from acdc.ir.files.load import Held, Source, path_of
from acdc.passes.config.options import Options
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.permissions import compile_or_advise
from acdc.passes.pipeline import Pipeline
from acdc.passes.result import Result, compile_model
from acdc.runtime.engine import Engine
from acdc.runtime.fitting import runners, search
from acdc.runtime.fitting.chain import Chain
from acdc.runtime.fitting.trials import Trials
from acdc.runtime.folders.export import Export
from acdc.runtime.folders.shares import shares
from acdc.runtime.judge.real_data import RealData
from acdc.runtime.quantization.products import chosen_products
from acdc.runtime.training.prepared import Prepared
from acdc.runtime.verification import guesses, rows
from acdc.runtime.verification import verify as verifying

_PARTITION = "--partition cuts out the largest part without those, and leaves onnxruntime the rest."


@dataclass(frozen=True)
class Rewriting:
    """Runs a rewrite. Its fields are the arguments that are no `Options`."""

    pipeline: Pipeline
    engine: Engine
    inputs: Mapping[str, Any]
    examples: RealData | None
    dumps: Path | None
    inference: bool
    verify: bool
    on: str | None
    runner: str | None
    python: Path | None
    chip: str | None
    time_limit: float
    partition: bool
    progress: bool

    def of_each(self, asked: Mapping[Path, Options]) -> dict[Path, Result]:
        """Rewrites each model of one folder."""
        each = self.for_each(asked, self.examples is not None)
        return {path: own.of_model(path, options) for path, own, options in each}

    def for_each(
        self, asked: Mapping[Path, Options], has_data: bool
    ) -> Iterator[tuple[Path, "Rewriting", Options]]:
        for path, share in shares(asked, self.inputs, has_data).items():
            if self.progress:
                print(printable(f"Rewriting {path}"), file=sys.stderr)
            own = replace(
                self,
                inputs=share.inputs,
                examples=self.examples and replace(self.examples, model=path),
                dumps=self.dumps and self.dumps / path.stem,
            )
            yield path, own, share.options
            gc.collect()  # the copies that the checks made are cycles, and hold all weights

    def of_model(self, model: Source, options: Options) -> Result:
        end = time.monotonic() + self.time_limit

        def hurried() -> "Rewriting":
            """A copy with half of the time left, so that a failed search leaves some."""
            return replace(self, time_limit=max(end - time.monotonic(), 1e-3) / 2)

        def attempt(part: Source, policy: Options, border: RealData) -> Result:
            own = replace(hurried(), pipeline=default_pipeline(), verify=False, dumps=None)
            return replace(own, inputs={}, examples=border)._whole(part, policy)

        try:
            return (hurried() if self.partition else self)._whole(model, options)
        except PolicyError as refusal:
            if not self.partition or not refusal.culprits:
                is_for_a_runtime = options.runtimes or self.on or self.runner
                if is_for_a_runtime and refusal.culprits and not options.update.optimizer:
                    refusal.args = (f"{refusal.args[0]}\n{_PARTITION}",)
                raise
            with in_file(path_of(model)):
                chain = Chain(
                    model, options, self.pipeline, self.inputs, self.examples, self.engine
                )
                return chain.around(refusal, attempt)

    def _whole(self, model: Source, options: Options) -> Result:
        pipeline, engine, inputs = self.pipeline, self.engine, self.inputs
        result, narrowing = None, None
        if options.gradient.precision == "int8":
            with in_file(path_of(model)):
                compile = partial(compile_model, model, pipeline=pipeline)
                options, narrowing = chosen_products(compile, options, inputs, engine)
            gc.collect()  # graphs are cycles, and these hold all weights
        if self.on is not None or self.runner is not None:
            other = runners.chosen(self.on, self.runner, self.python, self.chip)
            with other, in_file(path_of(model)):
                trials = Trials(other, self.time_limit, self.progress)
                result, options = search.fit(
                    model, options, pipeline, trials, inputs, self.examples, engine
                )
        if result is None or self.dumps is not None:
            compiled = compile_or_advise(model, options, pipeline, self.dumps)
            result = result or compiled
        result.report.narrowing = narrowing
        if self.inference:
            result.inference = _for_inference(model, result, options, pipeline)
        with in_file(path_of(model)):
            guesses.confirm(model, options, result.report, engine)
            if self.verify or self.on or self.runner:
                rows.confirm(model, options, result.report, inputs, self.examples, engine)
        if self.verify:
            self._verify(model, result, options)
        return result

    def _verify(self, model: Source, result: Result, options: Options) -> None:
        report, judged, mixed = result.report, result, None
        if options.update.optimizer:  # the original has no update, so judge what it is made of
            is_mixed, options = options.gradient.precision == "float16", options.without_update()
            judged = compile_model(model, options, self.pipeline)
            if is_mixed:
                mixed = compile_model(model, options.with_flags(precision="float16"), self.pipeline)
        if options.gradient.per_example:  # its rows were checked against this
            options = options.with_flags(per_example=False)
            judged = compile_model(model, options, self.pipeline)
        given = {name: x for name, x in self.inputs.items() if name != report.learning_rate}
        with in_file(path_of(model)):
            checks, cases = verifying.verify(
                model, judged, options, given, self.examples, self.engine, mixed
            )
        report.checks, report.verified_on = checks, cases.summary
        report.warnings += [note for note in cases.notes() if note not in report.warnings]


def _for_inference(model: Source, step: Result, options: Options, pipeline: Pipeline) -> Result:
    assert not isinstance(model, Held), "--quantize takes no optimizer"
    prepared = Prepared(Export(model), options, pipeline)
    forward = prepared.taking(prepared.model.clone(), prepared.variables(step))
    return prepared.compile(forward, options.for_inference())
