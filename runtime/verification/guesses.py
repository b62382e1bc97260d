"""The run that confirms what a pass could only guess: a cache of fixed length."""

from dataclasses import replace
from typing import Any

import numpy as np

from acdc.ir import walk
from acdc.ir.errors import Error
from acdc.ir.files import load
from acdc.ir.shapes import Shapes
from acdc.passes.config.options import Options
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.prepare import cache
from acdc.passes.report import Report
from acdc.passes.result import Result, compile_model
from acdc.runtime.engine import Engine
from acdc.runtime.judge.agreement import FAILED
from acdc.runtime.judge.candidate import Candidate, taken_by
from acdc.runtime.judge.recipes import Maker, Recipe
from acdc.runtime.judge.reference import Reference
from acdc.runtime.judge.tally import Tally, succeeded

_STEPS = 4


def confirm(source: load.Source, options: Options, report: Report, engine: Engine) -> None:
    """Raises an Error unless the model with the guess computes what the original does."""

    def compiled(**guess: Any) -> Result:
        plain = Options(effects=options.effects, strip=options.strip, pin=options.pin, **guess)
        return compile_model(source, plain, default_pipeline())

    if report.cache_length:
        _confirm_cache(compiled(), compiled(cache_length=report.cache_length), engine)


def _confirm_cache(growing: Result, fixed: Result, engine: Engine) -> None:
    """Both read the same tokens, one by one."""
    reference, tally = Reference(growing.model, engine), Tally()
    candidate = Candidate([fixed.model], engine, "the model")
    decoder = cache.decoder_of(reference.model.graph)
    pairs = {walk.name(past): walk.name(present) for past, present in decoder.caches.items()}
    tokens, position = walk.name(decoder.tokens), walk.name(fixed.model.graph.inputs[-1])
    maker, recipe = Maker(Shapes(fixed.model)), Recipe(length=1, are_distinct=False)
    inputs = maker.inputs(recipe, {})
    rows, count = inputs[tokens].shape[:2]
    buffers = {past: inputs[past] for past in pairs}
    grown = {past: x[:, :, :0] for past, x in buffers.items()}
    for seen in range(0, min(_STEPS * count, (fixed.report.cache_length or 0) + 1), count):
        inputs[tokens] = maker.inputs(replace(recipe, seed=seen), buffers)[tokens]
        own = {walk.name(decoder.mask): np.ones((rows, seen + count), np.int64)}
        if decoder.positions is not None:
            own[walk.name(decoder.positions)] = np.tile(np.arange(seen, seen + count), (rows, 1))
        case = reference.case(taken_by(reference.model, inputs | own | grown))
        actual = candidate.run(inputs | buffers | {position: np.full(rows, seen)})
        judged = (name for name in case.expected if name not in pairs.values())
        verdicts = {repr(n): case.judge(n, actual[n], candidate.precision) for n in judged}
        tally.add(f"token {seen + 1} of a made-up text", verdicts)
        grown, buffers = ({p: y[n] for p, n in pairs.items()} for y in (case.expected, actual))
    remedy = "Export the decoder with position_ids among its inputs."
    _require(tally, "with a cache of fixed length", remedy)


def _require(tally: Tally, guess: str, remedy: str) -> None:
    if not succeeded(checks := list(tally.checks().values())) and checks:
        worst = next((check for check in checks if check.status == FAILED), checks[0])
        verb = "is not" if worst.status == FAILED else "cannot be shown to be"
        raise Error(
            f"{guess}, {worst.output} {verb} what the original gives: {worst.detail}. {remedy}"
        )
