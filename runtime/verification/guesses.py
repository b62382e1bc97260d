"""Runs that confirm what passes could only guess: a larger batch, and a cache of fixed length."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.errors import Error, RunError
from acdc.ir.files import load
from acdc.ir.shapes import Shapes
from acdc.passes.config.options import Options
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.prepare import cache
from acdc.passes.report import Report
from acdc.passes.result import Result, compile_model, initial_state
from acdc.runtime import feeds
from acdc.runtime.engine import Engine
from acdc.runtime.judge.agreement import FAILED
from acdc.runtime.judge.candidate import Candidate, taken_by
from acdc.runtime.judge.cases import Cases
from acdc.runtime.judge.interpreter import Observer, Perturber
from acdc.runtime.judge.real_data import RealData
from acdc.runtime.judge.recipes import Maker, Recipe
from acdc.runtime.judge.reference import Arrays, Reference, sized_like
from acdc.runtime.judge.tally import Tally, succeeded

_STEPS = 4
_ROUNDING_OPS = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}


def confirm(
    source: load.Source,
    options: Options,
    report: Report,
    given: Mapping[str, Any],
    data: RealData | None,
    engine: Engine,
) -> None:
    """Raises an Error unless the model with the guess computes what the original does."""

    def compiled(**guess: Any) -> Result:
        plain = Options(effects=options.effects, strip=options.strip, **guess)
        return compile_model(source, plain, default_pipeline())

    if report.cache_length:
        _confirm_cache(compiled(), compiled(cache_length=report.cache_length), engine)
    if report.batch:
        part = {name: getattr(options, name) for name in ("cache_length", "outputs", "cut")}
        _confirm_batch(compiled(**part), compiled(**part, shape=options.shape), given, data, engine)


class _RowByRow(Reference):
    """Takes a batch, and gives the outputs for a few of its rows, each run alone."""

    def __init__(self, one: ir.Model, large: Result, engine: Engine) -> None:
        self.count = large.report.batch or 1
        self.rows = sorted({0, 1, self.count - 1})
        self._shapes = {walk.name(value): list(value.shape or ()) for value in one.graph.inputs}
        super().__init__(sized_like(one, large.model), engine)

    def run(
        self, inputs: Arrays, observe: Observer | None = None, perturb: Perturber | None = None
    ) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for row in self.rows:
            own = {name: self._row(name, x, row) for name, x in inputs.items()}
            found |= {_key(n, row): y for n, y in super().run(own, observe, perturb).items()}
        return found

    def _row(self, name: str, x: Any, row: int) -> Any:
        grown = [axis for axis, n in enumerate(self._shapes[name]) if n == 1 and x.shape[axis] > 1]
        return x.take([row], grown[0]) if grown else x


def _key(name: str, row: int) -> str:
    return f"row {row} of {name!r}"


def _confirm_batch(
    one: Result, large: Result, given: Arrays, data: RealData | None, engine: Engine
) -> None:
    remedy = "Export the model with that batch size, or with a dynamic one."
    if any(node.op_type in _ROUNDING_OPS for node in walk.nodes(large.model.graph)):
        raise Error(f"the model quantizes a whole batch at once, so its rows would mix. {remedy}")
    reference, tally = _RowByRow(one.model, large, engine), Tally()
    candidate = Candidate([large.model], engine, "the model")
    declared = {walk.name(value): value for value in large.model.graph.inputs}
    given = feeds.checked({name: x for name, x in given.items() if name in declared}, declared)
    state = {name: feeds.to_array(tensor) for name, tensor in initial_state(large).items()}
    try:
        for case in Cases(reference, state | given, data):
            try:
                outputs = candidate.run(case.inputs)
            except RunError as error:
                if not case.is_declared:
                    continue
                raise Error(f"the batch cannot be enlarged: {error.args[0]} {remedy}") from error
            rows = {
                key: _row_of(y, case.expected[key], row, reference.count)
                for name, y in outputs.items()
                for row in reference.rows
                if (key := _key(name, row)) in case.expected
            }
            tally.add(
                case.label, {k: case.judge(k, y, candidate.precision) for k, y in rows.items()}
            )
            if tally.has_failed:
                break
    except RunError as error:
        raise Error(
            f"the larger batch cannot be checked, since {error.args[0]} Give --verify and --data."
        ) from error
    _require(tally, f"in a batch of {reference.count}", remedy)


def _row_of(y: Any, one: Any, row: int, count: int) -> Any:
    """The part of a batch's output that stands for `one`. All of it, if it has no batch."""
    if not isinstance(y, np.ndarray) or y.size != count * one.size or not y.size:
        return y
    axis = next((a for a, n in enumerate(one.shape) if y.ndim == one.ndim and y.shape[a] != n), 0)
    part = np.split(y, count, axis)[row] if y.shape[axis] % count == 0 else y
    return part.reshape(one.shape) if part.size == one.size else y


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
