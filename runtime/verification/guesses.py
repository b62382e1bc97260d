"""The run that confirms what a pass could only guess: a cache of fixed length."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from acdc.ir import origins, walk
from acdc.ir.errors import Error, RunError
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
from acdc.runtime.judge.reference import Arrays, Reference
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
    """Feeds both decoders the same tokens step by step, and raises if their outputs differ.

    The empty slots hold numbers that must not count.
    """
    steps, length = _Steps(growing, fixed, engine), fixed.report.cache_length or 0
    maker, recipe = Maker(Shapes(fixed.model)), Recipe(length=1, are_distinct=False)
    inputs, tokens = maker.inputs(recipe, {}), walk.name(steps.decoder.tokens)
    count = inputs[tokens].shape[1]
    buffers = {past: inputs[past] for past in steps.pairs}
    grown = {past: x[:, :, :0] for past, x in buffers.items()}
    for seen in range(0, min(_STEPS * count, length + 1), count):
        inputs[tokens] = maker.inputs(replace(recipe, seed=seen), buffers)[tokens]
        grown, buffers = steps.take(inputs | buffers, grown, seen)
    remedy = "Export the decoder with position_ids among its inputs."
    if steps.decoder.mask is None:
        # acdc has told its uses of the position apart, so also try far on, and several tokens.
        for seen, width in ((length - 1, 1), (length // 2, 2)):
            inputs = maker.inputs(replace(recipe, length=width), {})
            with suppress(_BeyondTheOriginal):
                steps.take(inputs, {p: inputs[p][:, :, length - seen :] for p in steps.pairs}, seen)
        users = (node for past in steps.decoder.caches for node in past.consumers())
        first = min(users, key=lambda node: node.op_type != "Shape")
        remedy = (
            f"acdc could not follow what becomes of the cache from {origins.blame(first)} on. "
            "Export the decoder with attention_mask and position_ids among its inputs."
        )
    _require(steps.tally, "with a cache of fixed length", remedy)


class _BeyondTheOriginal(RunError):
    """The original does not run on these inputs, as past the end of its table of positions."""


class _Steps:
    """Runs a decoder with a growing cache beside that with a fixed one."""

    def __init__(self, growing: Result, fixed: Result, engine: Engine) -> None:
        self._reference, self.tally = Reference(growing.model, engine), Tally()
        self._candidate = Candidate([fixed.model], engine, "with a cache of fixed length, it")
        self._position = walk.name(fixed.model.graph.inputs[-1])
        self.decoder = cache.decoder_of(self._reference.model.graph)
        self.pairs = {walk.name(x): walk.name(y) for x, y in self.decoder.caches.items()}

    def take(self, inputs: Arrays, grown: Arrays, seen: int) -> tuple[dict[str, Any], ...]:
        """Runs and compares one step of both decoders. Returns the next cache of each."""
        tokens, mask, positions, _ = self.decoder
        rows, count = inputs[walk.name(tokens)].shape[:2]
        own = {} if mask is None else {walk.name(mask): np.ones((rows, seen + count), np.int64)}
        if positions is not None:
            shape = (rows, count)[-len(positions.shape or ()) :]
            own[walk.name(positions)] = np.resize(np.arange(seen, seen + count), shape)
        try:
            case = self._reference.case(taken_by(self._reference.model, {**inputs, **own, **grown}))
        except RunError as error:
            raise _BeyondTheOriginal(*error.args) from error
        position = np.full_like(inputs[self._position], seen)
        actual, verdicts = self._candidate.run({**inputs, self._position: position}), {}
        for name in (name for name in case.expected if name not in self.pairs.values()):
            found = _without_empty_slots(actual[name], case.expected[name], seen + count)
            verdicts[repr(name)] = case.judge(name, found, self._candidate.precision)
        self.tally.add(f"token {seen + 1} of a made-up text", verdicts)
        wanted, given = ({p: y[n] for p, n in self.pairs.items()} for y in (case.expected, actual))
        return wanted, given


def _without_empty_slots(actual: Any, expected: Any, tokens: int) -> Any:
    """Drops the empty slots from an output with an entry per slot, such as attention weights."""
    is_slotted = np.shape(expected)[-1:] == (tokens,) and np.shape(actual) != np.shape(expected)
    return actual[..., -tokens:] if is_slotted else actual


def _require(tally: Tally, guess: str, remedy: str) -> None:
    if not succeeded(checks := list(tally.checks().values())) and checks:
        worst = next((check for check in checks if check.status == FAILED), checks[0])
        verb = "is not" if worst.status == FAILED else "cannot be shown to be"
        raise Error(
            f"{guess}, {worst.output} {verb} what the original gives: {worst.detail}. {remedy}"
        )
