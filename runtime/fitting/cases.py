"""Inputs, and the outputs that onnxruntime gives for them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import exporters, functions, walk
from acdc.ir.errors import Error, RunError
from acdc.runtime import feeds
from acdc.runtime.engine import Engine, failures
from acdc.runtime.fitting.runners import Arrays
from acdc.runtime.verification import sample_inputs
from acdc.runtime.verification.differences import relative_error
from acdc.runtime.verification.interpreter import Interpreter

TOLERANCE = 2e-3
PLAIN = Engine(optimize=False)
_JITTER = 8
"""In last bits. Two kernels that sum in different orders are about so far apart."""
_MARGIN, _FARTHEST = 3, 0.2
"""An output may be off by so many times the noise, up to this share of its norm."""


class Distance(NamedTuple):
    worst: float
    """The relative error of the worst element."""
    overall: float
    """The norm of the difference, as a share of the output's."""


class Case:
    def __init__(self, model: ir.Model, inputs: Arrays, engine: Engine = PLAIN) -> None:
        self._model, self._engine, self.inputs = model, engine, inputs
        self.expected = run(model, inputs, engine)

    def for_model(self, model: ir.Model) -> dict[str, Any]:
        """The inputs that a rewritten model takes, in its types and its order."""
        return {walk.name(v): feeds.fitted(self.inputs[walk.name(v)], v) for v in fed(model)}

    def objection(self, name: str, found: Any, tolerance: float) -> str | None:
        """Why an output is not right."""
        wanted = self.expected[name]
        if np.squeeze(found).shape != np.squeeze(wanted).shape:  # some drop or add axes of 1
            return f"{name!r} has the shape {list(found.shape)}, not {list(wanted.shape)}"
        off = distance(wanted, found.reshape(wanted.shape))
        if off.worst <= (tolerance if wanted.dtype.kind == "f" else 0):
            return None
        noise = self.noise[name]
        is_within = all(a <= _MARGIN * b for a, b in zip(off, noise, strict=True))
        if is_within and off.overall < _FARTHEST:
            return None
        return f"{name!r} has a relative error of {off.worst:.1e}"

    @cached_property
    def noise(self) -> dict[str, Distance]:
        """How far onnxruntime's own outputs move with rounding. In a quantized model, codes tip."""
        random = np.random.default_rng(0)

        def jitter(_: object, x: Any) -> Any:
            if not isinstance(x, np.ndarray) or x.dtype.kind != "f":
                return x
            eps = _JITTER * np.finfo(np.float32).eps
            noisy = x * (1 + eps * np.asarray(random.uniform(-1, 1, x.shape), x.dtype))
            return np.where(x == np.round(x), x, noisy).astype(x.dtype)  # sizes stay whole

        functions.inline(model := self._model.clone())
        interpreter = Interpreter(model, replace(self._engine, threads=1))
        try:
            with np.errstate(all="ignore"):
                runs = [
                    interpreter.run({n: jitter(n, x) for n, x in self.inputs.items()}, jitter)
                    for _ in range(2)
                ]
        except RunError:
            runs = [self.expected]
        return {
            name: max(distance(y, again[name]) for again in runs)
            for name, y in self.expected.items()
        }


def distance(wanted: Any, found: Any) -> Distance:
    if wanted.dtype.kind in "OSU" or found.dtype.kind in "OSU" or wanted.shape != found.shape:
        return Distance(
            *[0 if np.array_equal(wanted.astype(str), found.astype(str)) else np.inf] * 2
        )
    a, b = wanted.astype(np.float64), found.astype(np.float64)
    finite = np.isfinite(a)
    if (
        not np.array_equal(a[~finite], b[~finite], equal_nan=True)
        or not np.isfinite(b[finite]).all()
    ):
        return Distance(np.inf, np.inf)
    a, b = a[finite], b[finite]
    beside_largest = float(np.abs(a - b).max(initial=0) / (np.abs(a).max(initial=0) or 1))
    worst = max(relative_error(a, b), beside_largest)
    return Distance(worst, float(np.linalg.norm(a - b) / (np.linalg.norm(a) or 1)))


def fed(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def run(model: ir.Model, inputs: Arrays, engine: Engine = PLAIN) -> dict[str, Any]:
    session = engine.open(model)
    given = {walk.name(v): feeds.fitted(inputs[walk.name(v)], v) for v in fed(model)}
    with failures("onnxruntime cannot run it"):
        results = session.run(None, given)
    return dict(zip(map(walk.name, model.graph.outputs), results, strict=True))


def workable(
    reference: ir.Model, model: ir.Model, given: Mapping[str, Any], engine: Engine
) -> Case:
    """Inputs that suit `model`, on which the reference runs and gives numbers."""
    for value in (*fed(model), *model.graph.outputs):
        if not isinstance(value.type, ir.TensorType | None):
            raise Error(f"{value.name!r} is no tensor, and only tensors can be compared.")
    declared = {walk.name(value): value for value in model.graph.inputs}
    own = {walk.name(value): value for value in fed(reference)}
    given = feeds.checked(given, declared | own)
    failure = "its outputs are not finite"
    drawn_for = model.clone()
    for value in fed(drawn_for):  # integers that became floats must still be whole
        value.type = own.get(walk.name(value), value).type
    for made in sample_inputs.attempts(drawn_for, given):
        inputs = {name: x if name in given else _padded(name, x) for name, x in made.items()}
        try:
            case = Case(reference, {n: feeds.fitted(inputs[n], v) for n, v in own.items()}, engine)
        except RunError as error:
            failure = error.args[0]
            continue
        floats = [y for y in case.expected.values() if y.dtype.kind == "f" and y.size]
        if all(np.isfinite(y).any() for y in floats):
            return case
    raise Error(f"there is nothing to compare with, since {failure.rstrip('.')}. Try --input.")


def _padded(name: str, x: Any) -> Any:
    """A mask of ones alone would hide a runtime that ignores it."""
    if not exporters.names_mask(name) or not x.ndim or x.shape[-1] < 4:
        return x
    return x * (np.arange(x.shape[-1]) != x.shape[-1] // 2).astype(x.dtype)
