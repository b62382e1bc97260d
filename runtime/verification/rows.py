"""Checks a changed batch: each row of the result against the original on that row alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.effects.table import is_random
from acdc.ir.errors import RunError, VerificationError
from acdc.ir.files import load
from acdc.passes.config.options import Options
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.pipeline import watched
from acdc.passes.report import Batching, Report
from acdc.passes.result import compile_model, initial_state
from acdc.runtime import feeds
from acdc.runtime.engine import Engine
from acdc.runtime.judge.agreement import FAILED, Verdict
from acdc.runtime.judge.candidate import Candidate
from acdc.runtime.judge.cases import Cases
from acdc.runtime.judge.interpreter import Observer, Perturber
from acdc.runtime.judge.real_data import RealData
from acdc.runtime.judge.reference import Arrays, Reference
from acdc.runtime.judge.tally import Tally


def confirm(
    source: load.Source,
    options: Options,
    report: Report,
    given: Mapping[str, Any],
    data: RealData | None,
    engine: Engine,
) -> None:
    """Raises unless each row of a batch gets what the original gives for that row alone.

    The other checks start from the batched model, so they could not show this.
    """
    if (batching := report.batching) is None:
        return
    kept = ["effects", "strip", "pin", "cache_length", "outputs", "cut", "shape"]
    kept += ["gradient", "preparation", "loss"] * options.gradient.per_example
    plain, originals = Options(**{name: getattr(options, name) for name in kept}), []

    def keep(name: str | None, model: ir.Model, context: object) -> None:
        if name == ("gradients" if plain.gradient.per_example else "cut"):  # before the change
            originals.append(model.clone())

    large = compile_model(source, plain, watched(default_pipeline(), keep))
    if any(map(is_random, walk.nodes(large.model.graph))):
        report.warnings.append("Each row draws its own random numbers, so no run compared them.")
        return
    declared = {walk.name(value): value for value in large.model.graph.inputs}
    given = feeds.checked({name: x for name, x in given.items() if name in declared}, declared)
    state = {name: feeds.to_array(tensor) for name, tensor in initial_state(large).items()}
    reference = _RowByRow(originals[0], declared, batching, engine)
    candidate, tally = Candidate([large.model], engine, "the model for a batch"), Tally()
    for case in Cases(reference, state | given, data):
        try:
            outputs = candidate.run(case.inputs)
            shared = (name for name in case.expected if name in outputs)
            tally.add(
                case.label, {n: case.judge(n, outputs[n], candidate.precision) for n in shared}
            )
        except RunError as error:
            failed = dict.fromkeys(
                case.expected if case.is_declared else (), Verdict(FAILED, str(error))
            )
            tally.add(case.label, failed)
        if tally.has_failed:
            raise VerificationError([*tally.checks().values()], ["It was run on each row alone."])


class _RowByRow(Reference):
    """A reference that runs each row of a batch alone, and joins the outputs."""

    def __init__(
        self, one: ir.Model, inputs: Mapping[str, ir.Value], batching: Batching, engine: Engine
    ) -> None:
        self._batching = batching
        for value in one.graph.inputs:
            value.shape = inputs[walk.name(value)].shape if value.name in inputs else value.shape
        super().__init__(one, engine)

    def run(
        self, inputs: Arrays, observe: Observer | None = None, perturb: Perturber | None = None
    ) -> dict[str, Any]:
        before, axes, places, _ = self._batching
        counts = {inputs[name].shape[axis] for name, axis in axes.items()}
        if len(counts) > 1:
            raise RunError("the inputs have different numbers of rows")
        rows, work = [], 0
        for row in range(counts.pop()):
            own = {name: inputs[name].take([row] * before, axis) for name, axis in axes.items()}
            rows.append(super().run({**inputs, **own}, observe, perturb))
            work += self.interpreter.work
        self.interpreter.work = work

        def joined(name: str, axis: int | None) -> Any:
            if axis is None:
                return np.stack([row[name] for row in rows])
            return np.concatenate([np.split(row[name], before, axis)[0] for row in rows], axis)

        return rows[0] | {name: joined(name, axis) for name, axis in places.items()}
