"""Checks a rewritten model against the original, on onnxruntime and on the other runtime."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import onnx_ir as ir

from acdc.ir import ops, walk
from acdc.ir.errors import Error, RunError, VerificationError
from acdc.ir.files import load
from acdc.ir.interface import DONE
from acdc.ir.quantized import is_quantized_op
from acdc.passes.config.options import Options
from acdc.passes.pipeline import Pipeline
from acdc.passes.report import Fit
from acdc.passes.result import Result, compile_model, initial_state
from acdc.runtime import feeds
from acdc.runtime.engine import Engine
from acdc.runtime.fitting import ceiling, draws
from acdc.runtime.fitting.failures import DeadEnd
from acdc.runtime.fitting.parts import fed, feeds_for
from acdc.runtime.fitting.remedies import Rules
from acdc.runtime.fitting.runners import Fault
from acdc.runtime.fitting.trials import Trials
from acdc.runtime.judge import precision
from acdc.runtime.judge.agreement import NOT_CHECKED
from acdc.runtime.judge.candidate import Candidate
from acdc.runtime.judge.cases import Cases
from acdc.runtime.judge.noise import StoredNoise, random_nodes
from acdc.runtime.judge.precision import FAST_FLOAT32, FLOAT16, Precision
from acdc.runtime.judge.real_data import RealData
from acdc.runtime.judge.reference import Case, Reference, sized_like
from acdc.runtime.judge.tally import Tally, succeeded

_BATCHES = 8
"""The most batches of real data. Most runtimes convert the model again for each."""
_RUNS_OF_THE_FILE = 2
_NOTABLE = 2e-2
"""An error that is worth a note in any precision."""


class RuntimeChecker:
    def __init__(
        self,
        source: load.Source,
        options: Options,
        pipeline: Pipeline,
        trials: Trials,
        given: Mapping[str, Any],
        data: RealData | None,
        engine: Engine,
    ) -> None:
        self._trials, self._engine = trials, engine
        self.name = f"{trials.runner.name} {trials.runner.version}".strip()
        asked = compile_model(source, options, pipeline)
        _refuse_what_cannot_be_judged(asked)
        self._noise = StoredNoise()
        plain = options.without_policy(["shape"] * bool(asked.report.batch or options.cut))
        reference = compile_model(source, plain, pipeline)
        self._precision = precision.of_models([reference.model])
        if trials.runner.manner and trials.runner.compares:  # an NPU, which large inputs overflow
            trials.measure_precision()
        narrowest = max(precision.of_models([asked.model]), trials.precision or self._precision)
        compared, is_narrowed = self.compared(reference), narrowest > self._precision
        self._inputs = _cases(compared, reference, asked, given, data, self._engine, is_narrowed)
        try:
            self._cases = list(islice(self._inputs, _BATCHES if data else None))
        except RunError as error:
            raise Error(
                f"there is nothing to compare with, since {error.args[0].rstrip('.')}. Try --data "
                "or --input."
            ) from error
        try:
            self.require_right(asked)
            self.is_runnable = True
        except RunError:  # it was asked for in a form that only the other runtime has
            self.is_runnable = False
        self._drawn: set[str] = set()
        """The random ops that were right alone, with their attributes."""

    def compared(self, result: Result) -> ir.Model:
        return self._noise.put_into(result.model) if self._trials.runner.compares else result.model

    def drawing(self, result: Result) -> list[ir.Node]:
        """The random ops that the comparison leaves out."""
        return random_nodes(result.model) if self._trials.runner.compares else []

    def require_right(self, result: Result) -> None:
        """Checks a result on onnxruntime, lest a repair's fault be blamed on the runtime."""
        model = Candidate([self.compared(result).clone()], self._engine, "onnxruntime")
        tally = Tally()
        allowed = max(self._precision, model.precision, precision.of_approximations(result.report))
        for case in (case for case in self._cases if case.is_declared):
            tally.add(
                case.label, model.verdicts(case, case.inputs, model.run(case.inputs), allowed)
            )
            if tally.has_failed:
                raise VerificationError([*tally.checks().values()], self._inputs.advice(case))

    def check(self, result: Result) -> Fault | DeadEnd | None:
        """Runs a result on the other runtime. A random op's fault comes as a DeadEnd."""
        if dead_end := self._wrong_draw(result):
            return dead_end
        if fault := self.fault(result, self._cases):
            self._cases.sort(key=lambda case: case.label != self._trials.case.label)
            return fault
        return self._failure_of_the_file(result)

    def _wrong_draw(self, result: Result) -> DeadEnd | None:
        for node in self.drawing(result):
            kind = f"{node.op_type} {[(n, one.value) for n, one in node.attributes.items()]}"
            if kind not in self._drawn and (blame := draws.blame(node, result.model, self._trials)):
                self._trials.require_working()
                return DeadEnd(blame.fault, blame, [])
            self._drawn.add(kind)
        return None

    def _failure_of_the_file(self, result: Result) -> DeadEnd | None:
        """Runs the model with its random ops, since only a copy without them was compared."""
        cases = (case for case in self._cases if case.is_declared and self.drawing(result))
        try:
            for case in islice(cases, _RUNS_OF_THE_FILE):
                self._trials.outputs(result.model, case.inputs)
        except Fault as fault:
            return DeadEnd(fault, None, ["It runs with stored noise in place of its random ops."])
        return None

    def fault(self, result: Result, cases: Sequence[Case]) -> Fault | None:
        """The runtime's fault on these cases. acdc's approximations allow it no more error."""
        model, allowed = self.compared(result), self._allowed(result)
        if precision.of_approximations(result.report) > allowed:
            own = Reference(model.clone(), self._engine)
            cases = [own.case(feeds_for(model, c.inputs), c.label) for c in cases if c.is_declared]
        return self._trials.fault(model, cases, allowed)

    def _allowed(self, result: Result) -> Precision:
        return max(FAST_FLOAT32, self._precision, precision.of_models([result.model]))

    def _require_close(self, result: Result) -> None:
        """Raises if the latest run was off by more than any rounding excuses."""
        narrowest = max(self._allowed(result), self._trials.precision or FAST_FLOAT32)
        is_quantized = any(map(is_quantized_op, walk.nodes(result.model.graph)))
        if failed := list(ceiling.breaches(self._trials.deviations, narrowest, is_quantized)):
            advice = (
                f"The model magnifies the rounding of {_type_name(narrowest)} on {self.name}, "
                "which no rewrite mends. Run it in float32, or give --data if it never gets "
                "such inputs."
            )
            raise VerificationError(failed, [advice])

    def describe(self, result: Result, rules: Rules) -> None:
        trials, warnings = self._trials, result.report.warnings
        self._require_close(result)
        checks = list(trials.tally.checks().values())
        if checks and not succeeded(checks):
            raise VerificationError(checks, ["Try --data or --input."])
        error = trials.tally.error if trials.runner.compares else None
        drawing = dict(Counter(map(ops.name_of, self.drawing(result))))
        result.report.fit = Fit(
            self.name,
            dict(rules),
            error,
            trials.count,
            self._inputs.summary,
            drawing,
            trials.runner.manner,
        )
        result.report.on_cpu = dict(Counter(layer.op for layer in trials.on_cpu).most_common())
        if result.report.control_edges or DONE in map(walk.name, result.model.graph.outputs):
            warnings.append(
                f"Only outputs were compared. {self.name} may drop or reorder effects, such as an "
                "Assert, which are lowered for onnxruntime."
            )
        if (own := trials.precision or FAST_FLOAT32) > self._allowed(result):
            warnings.append(_narrow_floats_note(self.name, own, result.model))
        if trials.tally.error > min(max(own, self._allowed(result)).tolerance * 10, _NOTABLE):
            warnings.append(
                "This model magnifies rounding errors: with errors of that size put in, its "
                f"outputs move about as far on onnxruntime as they did on {self.name}. Check "
                "that your task bears the error above."
            )
        if trials.skipped:
            warnings.append(f"The time ran out before the last {trials.skipped} of those inputs.")
        for check in (check for check in checks if check.status == NOT_CHECKED):
            warnings.append(f"{check.output!r} was not checked on {self.name}: {check.detail}.")
        warnings += self._inputs.notes() if checks else ()


def _type_name(narrow: Precision) -> str:
    return "float16" if narrow == FLOAT16 else "bfloat16"


def _narrow_floats_note(runtime: str, own: Precision, model: ir.Model) -> str:
    type_name = _type_name(own)
    note = (
        f"{runtime} computes float32 values in {type_name}, so the comparison with onnxruntime "
        f"allowed for {type_name}'s rounding."
    )
    return note + any(map(is_quantized_op, walk.nodes(model.graph))) * (
        " The file stays quantized: this concerns its remaining floats, and the scaling of its "
        "integers, some of which may come out one step higher or lower."
    )


def _refuse_what_cannot_be_judged(asked: Result) -> None:
    if asked.backward is not None:
        raise Error("--split makes two models. Write them, and then try each on the runtime.")
    for value in (*fed(asked.model), *asked.model.graph.outputs):
        if not isinstance(value.type, ir.TensorType | None):
            raise Error(f"{value.name!r} is no tensor, and only tensors can be compared.")


def _cases(
    compared: ir.Model,
    reference: Result,
    asked: Result,
    given: Mapping[str, Any],
    data: RealData | None,
    engine: Engine,
    is_narrowed: bool,
) -> Cases:
    """The cases to compare on, with inputs that suit the model as it was asked for."""
    model = sized_like(compared, asked.model)
    own = {walk.name(value): value for value in fed(model)}
    given = feeds.checked(given, {walk.name(v): v for v in asked.model.graph.inputs} | own)
    state = {name: feeds.to_array(x) for name, x in initial_state(reference).items()}
    fixed = {name: x for name, x in (state | given).items() if name in own}
    return Cases(Reference(model, engine), fixed, data, is_narrowed)
