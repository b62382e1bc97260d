"""Rewrites, runs, blames a node and rules it out, until the runtime gives the right outputs."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from itertools import islice
from typing import Any

import onnx_ir as ir

from acdc.ir import ops, walk
from acdc.ir.errors import Error, RunError, VerificationError, some
from acdc.ir.files import load, save
from acdc.ir.interface import DONE
from acdc.passes import targets
from acdc.passes.config.keys import PolicyKeys
from acdc.passes.config.layers import with_policy
from acdc.passes.config.options import Options
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.pipeline import Pipeline
from acdc.passes.report import Fit
from acdc.passes.result import Result, compile_model, initial_state
from acdc.runtime import feeds
from acdc.runtime.engine import Engine
from acdc.runtime.fitting import draws
from acdc.runtime.fitting.blame import Blame, Blamer
from acdc.runtime.fitting.failures import DeadEnd, FitError, first_obstacle
from acdc.runtime.fitting.noise import StoredNoise, random_nodes
from acdc.runtime.fitting.parts import Whole, fed, feeds_for
from acdc.runtime.fitting.remedies import ONLY_FLOATS, Rules, joined, remedies
from acdc.runtime.fitting.runners import Fault, Runner
from acdc.runtime.fitting.trials import OutOfTime, Trials
from acdc.runtime.judge import precision
from acdc.runtime.judge.agreement import NOT_CHECKED
from acdc.runtime.judge.candidate import Candidate
from acdc.runtime.judge.cases import Cases
from acdc.runtime.judge.precision import FAST_FLOAT32, Precision
from acdc.runtime.judge.real_data import RealData
from acdc.runtime.judge.reference import Case, Reference, sized_like
from acdc.runtime.judge.tally import Tally, succeeded

_DETOURS = 3
"""How many remedies for one fault are followed up, where none cures it at once."""
_DEPTH = 40
_BATCHES = 8
"""Of real data. Most runtimes convert the model again for each."""
_RUNS_OF_THE_FILE = 2
_SHARE_OF_TABLE = 0.4
"""Of the time. A table may rule out more than it must, and so lead the search astray."""


def fit(
    source: load.Source,
    options: Options,
    pipeline: Pipeline,
    trials: Trials,
    given: Mapping[str, Any],
    data: RealData | None,
    engine: Engine,
) -> tuple[Result, Options]:
    """The result that ran right, and the options that give it."""
    search = _Search(source, options, pipeline, trials, given, data, engine)
    tables: list[Rules] = [{"target": name} for name in _table_for(trials.runner)]
    is_late = False
    for start in (*tables, {}):
        trials.end_at(_SHARE_OF_TABLE if start else 1)
        try:
            if found := search.run_first([start, {**start, **ONLY_FLOATS}] if start else [start]):
                return found
        except OutOfTime:
            is_late = True
    raise search.failure(is_late)


def _table_for(runner: Runner) -> list[str]:
    """That of its major version, if there are several."""
    names = (runner.name + runner.version.partition(".")[0], runner.name)
    return [name for name in names if name in targets.shipped() and runner.version][:1]


class _Search:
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
        self._source, self._options, self._pipeline = source, options, pipeline
        self._trials, self._engine = trials, replace(engine, optimize=False)
        self._name = f"{trials.runner.name} {trials.runner.version}".strip()
        asked = compile_model(source, options, pipeline)
        _refuse_what_cannot_be_judged(asked)
        self._noise = StoredNoise()
        reference = compile_model(source, _unrepaired(options, asked), pipeline)
        self._precision = precision.of_models([reference.model])
        self._inputs = _cases(
            self._compared(reference), reference, asked, given, data, self._engine
        )
        try:
            self._cases = list(islice(self._inputs, _BATCHES if data else None))
        except RunError as error:
            raise Error(
                f"there is nothing to compare with, since {error.args[0].rstrip('.')}. Try --data "
                "or --input."
            ) from error
        try:
            self._require_right(asked)
            self._is_runnable = True
        except RunError:  # it was asked for in a form that only the other runtime has
            self._is_runnable = False
        self._tried: set[bytes] = set()
        self._drawn: set[str] = set()
        """The random ops that were right alone, with their attributes."""
        self._dead_ends: list[DeadEnd] = []
        self._latest: DeadEnd | None = None
        self._blamed: DeadEnd | None = None

    def compiled(self, rules: Rules, obstacles: list[str]) -> Result | None:
        """None if the rules cannot be met, or give a model that has been tried."""
        self._trials.time_left()
        try:
            result = compile_model(self._source, with_policy(self._options, rules), self._pipeline)
        except Error as error:
            obstacles.append(first_obstacle(error))
            return None
        digest = _digest(result.model)
        if digest in self._tried:
            return None
        self._tried.add(digest)
        try:
            if rules and self._is_runnable:
                self._require_right(result)
        except (RunError, VerificationError) as error:
            said = " ".join(error.args[0].split())[:300]
            obstacles.append(f"With {_spelled(rules)}, acdc's own result is at fault: {said}")
            self._trials.say(obstacles[-1])
            return None
        return result

    def _compared(self, result: Result) -> ir.Model:
        return self._noise.put_into(result.model) if self._trials.runner.compares else result.model

    def _drawing(self, result: Result) -> list[ir.Node]:
        """The random ops that the comparison leaves out."""
        return random_nodes(result.model) if self._trials.runner.compares else []

    def _require_right(self, result: Result) -> None:
        """On onnxruntime. A fault of a repair must not be blamed on the other runtime."""
        model, tally = (
            Candidate([self._compared(result).clone()], self._engine, "onnxruntime"),
            Tally(),
        )
        allowed = max(self._precision, model.precision, precision.of_approximations(result.report))
        for case in (case for case in self._cases if case.is_declared):
            tally.add(
                case.label, model.verdicts(case, case.inputs, model.run(case.inputs), allowed)
            )
            if tally.has_failed:
                raise VerificationError([*tally.checks().values()], self._inputs.advice(case))

    def run_first(self, starts: Sequence[Rules]) -> tuple[Result, Options] | None:
        """From the first rules that can be met."""
        for rules in starts:
            if result := self.compiled(rules, []):
                return self.run(rules, result)
        return None

    def run(
        self, rules: Rules, result: Result, earlier: Sequence[DeadEnd] = ()
    ) -> tuple[Result, Options] | None:
        """`earlier` are the faults on the way to these rules."""
        trials, model, options = (
            self._trials,
            self._compared(result),
            with_policy(self._options, rules),
        )
        trials.say(f"Running {len(model.graph)} nodes on {self._name}")
        trials.runner.close()  # so that nothing from an earlier run has a say in the verdict
        if dead_end := self._wrong_draw(result):
            return self._without_those_ops(rules, result, dead_end, earlier)
        if (fault := self._fault(result, self._cases)) is None:
            if dead_end := self._failure_of_the_file(result):
                return self._without_those_ops(rules, result, dead_end, earlier)
            self._describe(result, rules)
            return result, options
        obstacles: list[str] = []
        self._latest = DeadEnd(fault, None, obstacles, is_searched=False)
        inputs = trials.case.inputs
        self._cases.sort(key=lambda case: case.label != trials.case.label)  # it comes first now
        trials.require_working()
        trials.say(f"It {fault.kind} the model. Looking for the cause")
        blamer = Blamer(Whole(model, inputs, self._engine), fault, trials)
        try:
            blame = blamer.blame()
        except RunError as error:
            obstacles.append(f"No node can be blamed, since on onnxruntime {error.args[0]}")
            self._dead_ends.append(self._latest._replace(is_searched=True))
            return None
        self._latest = dead_end = DeadEnd(blame.fault if blame else fault, blame, obstacles)
        self._blamed = dead_end
        trials.say(f"It {dead_end.fault.kind} {dead_end.place}")
        if len(earlier) == _DEPTH or (earlier and earlier[-1].culprits == dead_end.culprits):
            return None  # the last remedy did not reach it
        known = len(self._dead_ends)
        for more, better in self._improvements(rules, options, blamer, blame, obstacles):
            trials.say(f"Trying {_spelled(more)}")
            blamer.whole.forget_values()
            if found := self.run(joined(rules, more), better, (*earlier, dead_end)):
                return found
            # Another remedy helps only if this one brought in, or left, the op that is stuck.
            stuck = self._dead_ends[-1].ops if len(self._dead_ends) > known else set()
            if stuck and stuck <= {ops.name_of(n) for n in blamer.whole.nodes} - dead_end.ops:
                return None
        if len(self._dead_ends) == known:  # else a deeper one tells more
            self._dead_ends.append(dead_end)
        return None

    def _wrong_draw(self, result: Result) -> DeadEnd | None:
        for node in self._drawing(result):
            kind = f"{node.op_type} {[(n, one.value) for n, one in node.attributes.items()]}"
            if kind not in self._drawn and (blame := draws.blame(node, result.model, self._trials)):
                self._trials.require_working()
                return DeadEnd(blame.fault, blame, [])
            self._drawn.add(kind)
        return None

    def _failure_of_the_file(self, result: Result) -> DeadEnd | None:
        """Only a copy was compared, so the model with its random ops must run too."""
        cases = (case for case in self._cases if case.is_declared and self._drawing(result))
        try:
            for case in islice(cases, _RUNS_OF_THE_FILE):
                self._trials.outputs(result.model, case.inputs)
        except Fault as fault:
            return DeadEnd(fault, None, ["It runs with stored noise in place of its random ops."])
        return None

    def _without_those_ops(
        self, rules: Rules, result: Result, dead_end: DeadEnd, earlier: Sequence[DeadEnd]
    ) -> tuple[Result, Options] | None:
        """Some random ops can be spelled with another."""
        self._latest, nodes = dead_end, dead_end.nodes or self._drawing(result)
        self._trials.say(f"It {dead_end.fault.kind} {dead_end.place}")
        stricter = joined(rules, {"deny": [ops.name_of(node) for node in nodes]})
        if better := self.compiled(stricter, dead_end.obstacles):
            return self.run(stricter, better, (*earlier, dead_end))
        drawn = " ".join(f"--cut {node.outputs[0].name}" for node in nodes)
        dead_end.obstacles.insert(0, f"{drawn} would let the host feed the random numbers.")
        self._dead_ends.append(dead_end)
        return None

    def _improvements(
        self,
        rules: Rules,
        options: Options,
        blamer: Blamer,
        blame: Blame | None,
        obstacles: list[str],
    ) -> Iterator[tuple[Rules, Result]]:
        """Each remedy is tried on the small part first. Those that cure it come first."""
        detours = []
        for more in remedies(blamer, blame):
            if joined(rules, more) == rules:
                continue
            is_cured = self._cures(blame, options, more, obstacles) if blame else False
            if is_cured and (result := self.compiled(joined(rules, more), obstacles)):
                yield more, result
            elif is_cured is False or "simplify" in more:
                detours.append(more)
        taken = 0
        for more in detours:
            if taken < _DETOURS and (result := self.compiled(joined(rules, more), obstacles)):
                taken += 1
                yield more, result

    def _cures(
        self, blame: Blame, options: Options, more: Rules, obstacles: list[str]
    ) -> bool | None:
        """None if it changes nothing in the part."""
        setting, kept = blame.setting, {field.name for field in fields(PolicyKeys)} - {"shape"}
        kept |= {"allow_lists", "effects", "runtimes", "waivers"}
        policy = Options(**{name: getattr(options, name) for name in kept})
        proto = save.whole_proto(setting.model)
        try:
            result = compile_model(proto, with_policy(policy, more), default_pipeline())
        except Error as error:
            obstacles.append(first_obstacle(error))
            return False  # in the whole, the op that the node came from may have another way
        if _outline(result.model) == _outline(setting.model):
            return None
        try:
            return self._fault(result, [setting.case]) is None
        except RunError:
            return False

    def _fault(self, result: Result, cases: Sequence[Case]) -> Fault | None:
        """What acdc approximated gives the runtime no leave to be further off itself."""
        model, allowed = self._compared(result), self._allowed(result)
        if precision.of_approximations(result.report) > allowed:
            own = Reference(model.clone(), self._engine)
            cases = [own.case(feeds_for(model, c.inputs), c.label) for c in cases if c.is_declared]
        return self._trials.fault(model, cases, allowed)

    def _allowed(self, result: Result) -> Precision:
        return max(FAST_FLOAT32, self._precision, precision.of_models([result.model]))

    def _describe(self, result: Result, rules: Rules) -> None:
        trials, warnings = self._trials, result.report.warnings
        checks = list(trials.tally.checks().values())
        if checks and not succeeded(checks):
            raise VerificationError(checks, ["Try --data or --input."])
        error = trials.tally.error if trials.runner.compares else None
        drawing = dict(Counter(map(ops.name_of, self._drawing(result))))
        result.report.fit = Fit(
            self._name, dict(rules), error, trials.count, self._inputs.summary, drawing
        )
        if result.report.control_edges or DONE in map(walk.name, result.model.graph.outputs):
            warnings.append(
                f"Only outputs were compared. {self._name} may drop or reorder effects, such as an "
                "Assert, which are spelled for onnxruntime."
            )
        if (own := trials.precision or FAST_FLOAT32) > self._allowed(result):
            bits = round(-math.log2(own.roundoff))
            warnings.append(f"{self._name} keeps {bits} bits of each float, and was judged so.")
        elif trials.tally.error > self._allowed(result).tolerance * 10:
            warnings.append(
                "This model magnifies rounding. The runtime's outputs are about as far off as "
                "onnxruntime's own move when last bits change."
            )
        for check in (check for check in checks if check.status == NOT_CHECKED):
            warnings.append(f"{check.output!r} was not checked on {self._name}: {check.detail}.")
        warnings += self._inputs.notes() if checks else ()

    def failure(self, is_late: bool) -> FitError:
        if is_late:
            ending = f"The {self._trials.limit:g} s are used up. --time-limit gives more."
        else:
            ending = "No rewrite avoids that."
        last = self._dead_ends[-1] if self._dead_ends and not is_late else self._latest
        if last is not None and not last.is_searched:
            last = self._blamed or last
        if last is None:
            return FitError(f"{self._name} gave no verdict. {ending}")
        return last.error(self._name, ending)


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
) -> Cases:
    """Inputs that suit the model as it was asked for."""
    model = sized_like(compared, asked.model)
    own = {walk.name(value): value for value in fed(model)}
    given = feeds.checked(given, {walk.name(v): v for v in asked.model.graph.inputs} | own)
    state = {name: feeds.to_array(x) for name, x in initial_state(reference).items()}
    fixed = {name: x for name, x in (state | given).items() if name in own}
    is_narrowed = precision.of_models([asked.model]) > precision.of_models([model])
    return Cases(Reference(model, engine), fixed, data, is_narrowed)


def _unrepaired(options: Options, asked: Result) -> Options:
    """What is to be computed, without a word on how. For inference, that is the original."""
    kept = ("strip", "unordered", *["shape"] * bool(asked.report.batch or options.cut))
    cleared = {field.name: field.default for field in fields(PolicyKeys) if field.name not in kept}
    return replace(options, **cleared, allow_lists=(), runtimes=(), opset=None)  # type: ignore[arg-type]


def _spelled(rules: Rules) -> str:
    return ", ".join(f"{key} = {some(v) if isinstance(v, list) else v}" for key, v in rules.items())


def _outline(model: ir.Model) -> object:
    nodes = [
        (n.op_type, len(n.inputs), repr(n.attributes.data.values()))
        for n in walk.nodes(model.graph)
        if not walk.bodies(n)
    ]
    types = [value.dtype for value in (*model.graph.inputs, *model.graph.initializers.values())]
    return nodes, types, model.opset_imports.get("")


def _digest(model: ir.Model) -> bytes:
    found = save.referring(model)
    return hashlib.sha256(found[0] if found else str(model).encode()).digest()
