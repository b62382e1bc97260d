"""A model that is judged on onnxruntime."""

import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from acdc.ir import walk
from acdc.ir.effects.table import is_random
from acdc.runtime.engine import Engine, failures
from acdc.runtime.judge import precision
from acdc.runtime.judge.agreement import FAILED, PASSED, UNSTABLE, Verdict
from acdc.runtime.judge.precision import FLOAT16, Precision
from acdc.runtime.judge.reference import Arrays, Case, Reference, made_repeatable
from acdc.runtime.judge.straight_through import expose_codes


class Candidate:
    """Takes over `parts`, which run in turn. Each may take the outputs of those before."""

    def __init__(self, parts: Sequence[ir.Model], engine: Engine, title: str) -> None:
        self.parts = [expose_codes(made_repeatable(part)) for part in parts]
        self._engine, self._title = engine, title
        self.precision = precision.of_models(self.parts)
        self._draws = any(is_random(node) for part in parts for node in walk.nodes(part.graph))

    @cached_property
    def by_nodes(self) -> list[Reference]:
        return [Reference(part, self._engine) for part in self.parts]

    @cached_property
    def _sessions(self) -> list[ort.InferenceSession]:
        return [self._engine.open(part) for part in self.parts]

    def run(self, inputs: Arrays) -> dict[str, Any]:
        """Runs the parts as users will, in onnxruntime's sessions."""
        if self._draws:  # each run starts on the first numbers, as the reference's does
            vars(self).pop("_sessions", None)
        outputs: dict[str, Any] = {}
        for part, session in zip(self.parts, self._sessions, strict=True):
            with failures(f"{self._title} fails"):
                results = session.run(None, taken_by(part, {**inputs, **outputs}))
            outputs |= zip(map(walk.name, part.graph.outputs), results, strict=True)
        return outputs

    def seconds(self, inputs: Arrays) -> float:
        """The time that one run of the first part takes."""
        session, fed = self._sessions[0], taken_by(self.parts[0], inputs)
        with failures(f"{self._title} fails"):
            start = time.perf_counter()
            session.run(None, fed)
            return time.perf_counter() - start

    def run_by_nodes(self, inputs: Arrays) -> dict[str, Any]:
        """Runs without optimizations, and with each value really rounded to its type."""
        outputs: dict[str, Any] = {}
        for part in self.by_nodes:
            outputs |= part.run(taken_by(part.model, {**inputs, **outputs}))
        return outputs

    def verdicts(
        self, case: Case, inputs: Arrays, outputs: Arrays, allowed: Precision
    ) -> dict[str, Verdict]:
        """The verdict on each of the `outputs` that the model gave for `inputs`."""
        interpreter = case.reference.interpreter
        if interpreter.quantizes:  # where a number lies between two codes, either is right
            interpreter.rival_codes = outputs
            case = case.reference.case(case.inputs)
        shared = [name for name in outputs if name in case.expected]
        found = {name: case.judge(name, outputs[name], allowed) for name in shared}
        unstable = [name for name in shared if UNSTABLE in found[name].detail]
        # The CPU provider computes float16 in float32, and so hides its rounding and its overflow.
        is_narrow = self.precision >= FLOAT16
        if not (unstable or is_narrow):
            return found
        plain = self.run_by_nodes(inputs)
        for name in shared if is_narrow else unstable:
            again = case.judge(name, plain[name], allowed)
            if name in unstable and again.status == PASSED:
                detail = f"{again.detail} without optimizations. With them, {UNSTABLE}"
                found[name] = again._replace(detail=detail)
            elif is_narrow and found[name].status != FAILED:
                found[name] = again._replace(detail=f"{again.detail}, in real float16")
        return found


def taken_by(model: ir.Model, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays that a model has an input for, in its declared types and its order."""

    @np.errstate(all="ignore")
    def converted(x: Any, value: ir.Value) -> Any:
        is_tensor = isinstance(x, np.ndarray) and isinstance(value.type, ir.TensorType)
        return x.astype(value.dtype.numpy(), copy=False) if is_tensor and value.dtype else x

    inputs = (value for value in model.graph.inputs if value.name in arrays)
    return {walk.name(value): converted(arrays[walk.name(value)], value) for value in inputs}
