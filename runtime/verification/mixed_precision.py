"""`--precision float16`: the step in real float16, against the same step in float32."""

import numpy as np

from acdc.ir import walk
from acdc.passes.result import Result
from acdc.runtime.engine import Engine
from acdc.runtime.judge.agreement import Verdict
from acdc.runtime.judge.candidate import Candidate, taken_by
from acdc.runtime.judge.precision import FLOAT16
from acdc.runtime.judge.reference import Arrays, Reference

_SCALES = [np.array(2.0**power, np.float32) for power in range(16, -17, -4)]


class MixedStep:
    def __init__(self, mixed: Result, wide: Reference, engine: Engine) -> None:
        """Takes two steps that return their gradients and update nothing."""
        self._step = Candidate([mixed.model.clone()], engine, "the step in float16")
        self._wide, self._gradients = wide, list(mixed.report.gradients.values())
        shared = {value.name for value in wide.model.graph.inputs}
        own = (value for value in mixed.model.graph.inputs if value.name not in shared)
        self._scale = walk.name(next(own))

    def verdicts(self, inputs: Arrays) -> dict[str, Verdict]:
        """Judges each output, lowering the loss scale until no gradient overflows."""
        case = self._wide.case(taken_by(self._wide.model, inputs))
        for scale in _SCALES:
            outputs = self._step.run_by_nodes({**inputs, self._scale: scale})
            finite = {name for name, y in outputs.items() if np.isfinite(y).all()}
            if finite >= set(self._gradients) or not finite >= outputs.keys() - self._gradients:
                break
        found = {n: case.judge(n, y, FLOAT16) for n, y in outputs.items() if n in case.expected}
        return {
            n: one._replace(detail=f"{one.detail}, in real float16") for n, one in found.items()
        }
