"""Runs that confirm what passes could only guess: a larger batch, and a cache of fixed length."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.errors import Error, RunError
from acdc.ir.files import load
from acdc.passes.config.options import Options
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.prepare import cache
from acdc.passes.report import Report
from acdc.passes.result import Result, compile_model
from acdc.runtime import feeds
from acdc.runtime.engine import Engine
from acdc.runtime.session import Session
from acdc.runtime.verification import sample_inputs
from acdc.runtime.verification.differences import EXACT, ROUGH, difference

_STEPS = 3
_ROUNDING_OPS = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}


def confirm(
    source: load.Source, options: Options, report: Report, given: Mapping[str, Any], engine: Engine
) -> None:
    """Raises an Error unless the model with the guess computes what the original does."""
    plain = Options(effects=options.effects, strip=options.strip)
    if report.cache_length:
        fixed = replace(plain, cache_length=report.cache_length)
        _confirm_cache(
            _Model(source, plain, engine), _Model(source, fixed, engine), report.cache_length
        )
    if report.batch:
        one = replace(
            plain, cache_length=options.cache_length, outputs=options.outputs, cut=options.cut
        )
        _confirm_batch(
            _Model(source, one, engine), source, replace(one, shape=options.shape), given, engine
        )


class _Model:
    def __init__(self, source: load.Source, options: Options, engine: Engine) -> None:
        self.result = compile_model(source, options, default_pipeline())
        self.inputs = {walk.name(value): value for value in self.result.model.graph.inputs}
        self._session = Session(self.result, custom_ops=engine.custom_ops)
        self._state = self._session.get_state()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        self._session.set_state(self._state)
        return dict(self._session.run({n: x for n, x in inputs.items() if n not in self._state}))


def _confirm_batch(
    small: _Model, source: load.Source, options: Options, given: Mapping[str, Any], engine: Engine
) -> None:
    remedy = "Export the model with that batch size, or with a dynamic one."
    try:
        large = _Model(source, options, engine)
        count = large.result.report.batch or 1
        inputs, rows = _workable(small, large, count, given)
        outputs = large.run(inputs)
    except RunError as error:
        raise Error(f"the batch cannot be enlarged: {error.args[0]} {remedy}") from error
    nodes = walk.nodes(large.result.model.graph)
    if any(node.op_type in _ROUNDING_OPS for node in nodes):
        raise Error(f"the model quantizes a whole batch at once, so its rows would mix. {remedy}")
    for name, y in outputs.items():
        for row, expected in rows.items():
            status, detail = difference(expected[name], _row_of(y, expected[name], row, count))
            if status == "failed":
                raise Error(
                    f"in a batch of {count}, row {row} of {name!r} is not what the original gives "
                    f"for that row ({detail}). {remedy}"
                )


def _workable(
    small: _Model, large: _Model, count: int, given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[int, dict[str, Any]]]:
    """A batch on whose rows the original runs, and its outputs for a few of them."""
    given = feeds.checked({n: x for n, x in given.items() if n in large.inputs}, large.inputs)
    failure = None
    for inputs in sample_inputs.attempts(large.result.model, given):
        try:
            rows = {row: _one_row(inputs, small.inputs, row) for row in {0, 1, count - 1}}
            return inputs, {row: small.run(one) for row, one in rows.items()}
        except RunError as error:
            failure = failure or error
    raise Error(f"the larger batch cannot be checked, since {failure} Give --verify and --input.")


def _one_row(
    inputs: Mapping[str, Any], declared: Mapping[str, ir.Value], row: int
) -> dict[str, Any]:
    def taken(x: Any, shape: ir.Shape | None) -> Any:
        grown = [axis for axis, size in enumerate(shape or ()) if size == 1 and x.shape[axis] > 1]
        return x.take([row], grown[0]) if grown else x

    return {name: taken(x, declared[name].shape) for name, x in inputs.items()}


def _row_of(y: Any, one: Any, row: int, count: int) -> Any:
    """The part of a batch's output that stands for `one`. All of it, if it has no batch."""
    if not isinstance(y, np.ndarray) or y.size != count * one.size or not y.size:
        return y
    axis = next((a for a, n in enumerate(one.shape) if y.ndim == one.ndim and y.shape[a] != n), 0)
    part = np.split(y, count, axis)[row] if y.shape[axis] % count == 0 else y
    return part.reshape(one.shape) if part.size == one.size else y


def _confirm_cache(growing: _Model, fixed: _Model, length: int) -> None:
    """Both read the same tokens, one by one."""
    decoder = cache.decoder_of(growing.result.model.graph)
    pairs = {walk.name(past): walk.name(present) for past, present in decoder.caches.items()}
    tokens, position = walk.name(decoder.tokens), list(fixed.inputs)[-1]
    inputs = next(sample_inputs.attempts(fixed.result.model, {}, lengths=(1,)))
    rows, count = inputs[tokens].shape[:2]
    buffers = {past: inputs[past] for past in pairs}
    grown = {past: x[:, :, :0] for past, x in buffers.items()}
    for seen in range(0, min(_STEPS * count, length + 1), count):
        inputs[tokens] = np.roll(inputs[tokens], 1, 0) + (seen > 0)
        own = {walk.name(decoder.mask): np.ones((rows, seen + count), np.int64)}
        if decoder.positions is not None:
            own[walk.name(decoder.positions)] = np.tile(np.arange(seen, seen + count), (rows, 1))
        expected = growing.run({n: x for n, x in inputs.items() if n != position} | own | grown)
        actual = fixed.run(inputs | buffers | {position: np.full(rows, seen)})
        for name in expected.keys() - set(pairs.values()):
            status, detail = difference(
                expected[name], actual[name], ROUGH if _rounds(fixed.result) else EXACT
            )
            if status == "failed":
                raise Error(
                    f"with a cache of fixed length, {name!r} is not what the original gives "
                    f"({detail}). Export the decoder with position_ids among its inputs."
                )
        grown, buffers = ({past: y[n] for past, n in pairs.items()} for y in (expected, actual))


def _rounds(result: Result) -> bool:
    return any("Quantize" in node.op_type or "NBits" in node.op_type for node in result.model.graph)
