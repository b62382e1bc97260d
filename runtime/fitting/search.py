"""Rewrites, runs, blames a node and rules it out, until the runtime gives the right outputs."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from acdc.ir import ops, walk
from acdc.ir.errors import Error, PolicyError, RunError, VerificationError, some
from acdc.ir.files import load, save
from acdc.passes import targets
from acdc.passes.config.layers import with_policy
from acdc.passes.config.options import Options
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.pipeline import Pipeline, watched
from acdc.passes.result import Result, compile_model
from acdc.runtime.engine import Engine
from acdc.runtime.fitting import fallbacks
from acdc.runtime.fitting.blame import Blame, Blamer
from acdc.runtime.fitting.checker import RuntimeChecker
from acdc.runtime.fitting.failures import DeadEnd, FitError, first_obstacle, open_sizes_error
from acdc.runtime.fitting.parts import Whole, has_open_sizes
from acdc.runtime.fitting.remedies import ONLY_FLOATS, Rules, joined, remedies
from acdc.runtime.fitting.runners import DIFFERS, Runner
from acdc.runtime.fitting.trials import OutOfTime, Trials
from acdc.runtime.judge.real_data import RealData

_DETOURS = 3
"""How many remedies for one fault are followed up, where none cures it at once."""
_DEPTH = 40
_REWRITES, _AGAINST_THE_TABLE = 8, 2
"""How often one of the user's nodes may be blamed again, and one that the table has no way for."""
_ROUNDS_OF_FALLBACKS = 3
_SHARE_OF_TABLE = 0.4
"""The share of the time for a search from the table, which may rule out too much."""


class _Hopeless(Exception):
    """Ends a search, since going back to try other remedies would only use the time up."""


def fit(
    source: load.Source,
    options: Options,
    pipeline: Pipeline,
    trials: Trials,
    given: Mapping[str, Any],
    data: RealData | None,
    engine: Engine,
) -> tuple[Result, Options]:
    """Fits a model to a runtime. Returns the result that ran right, and its options."""
    engine = replace(engine, optimize=False, heartbeat=trials.heartbeat)
    pipeline = watched(pipeline, lambda *_: trials.heartbeat())
    trials.end_at(1)
    try:
        checker = RuntimeChecker(source, options, pipeline, trials, given, data, engine)
    except OutOfTime:
        raise FitError(f"nothing ran on {trials.runner.name}. {_used_up(trials)}") from None
    search = _Search(source, options, pipeline, trials, checker, engine)
    tables: list[Rules] = [{"target": name} for name in _table_for(trials.runner)]
    is_late = False
    for start in (*tables, {}):
        trials.end_at(_SHARE_OF_TABLE if start else 1)
        try:
            if found := search.run_first([start, {**start, **ONLY_FLOATS}] if start else [start]):
                return found
        except OutOfTime:
            is_late = True
            search.tried.clear()  # their searches were cut short
        except _Hopeless:
            is_late = False
            if not start:
                break
    raise search.failure(is_late)


def _table_for(runner: Runner) -> list[str]:
    """The runtime's shipped table, if any: that of its major version, if there are several."""
    names = (runner.name + runner.version.partition(".")[0], runner.name)
    return [name for name in names if name in targets.shipped() and runner.version][:1]


class _Search:
    def __init__(
        self,
        source: load.Source,
        options: Options,
        pipeline: Pipeline,
        trials: Trials,
        checker: RuntimeChecker,
        engine: Engine,
    ) -> None:
        self._source, self._options, self._pipeline = source, options, pipeline
        self._trials, self._checker, self._engine = trials, checker, engine
        self._name = checker.name
        self.tried: set[bytes] = set()
        self._stuck: set[str] = set()
        """The user's nodes for which the runtime's table knows no way."""
        self._dead_ends: list[DeadEnd] = []
        self._latest: DeadEnd | None = None
        self._blamed: DeadEnd | None = None

    def compiled(self, rules: Rules, obstacles: list[str]) -> Result | None:
        """Rewrites under these rules. None if they cannot be met, or give a model tried before."""
        self._trials.time_left()
        try:
            result = compile_model(self._source, with_policy(self._options, rules), self._pipeline)
        except Error as error:
            obstacles.append(first_obstacle(error))
            if isinstance(error, PolicyError) and rules.keys() == {"target"}:
                self._stuck |= error.culprits
            return None
        digest = _digest(result.model)
        if digest in self.tried:
            return None
        self.tried.add(digest)
        try:
            if rules and self._checker.is_runnable:
                self._checker.require_right(result)
        except (RunError, VerificationError) as error:
            said = " ".join(error.args[0].split())[:300]
            obstacles.append(f"With {_as_text(rules)}, acdc's own result is at fault: {said}")
            self._trials.say(obstacles[-1])
            return None
        return result

    def run_first(self, starts: Sequence[Rules]) -> tuple[Result, Options] | None:
        """Searches from the first of these rules that can be met."""
        for rules in starts:
            if result := self.compiled(rules, []):
                return self.run(rules, result)
        return None

    def run(
        self, rules: Rules, result: Result, earlier: Sequence[DeadEnd] = ()
    ) -> tuple[Result, Options] | None:
        """Runs a result, and tightens the rules until it is right. `earlier` has past faults."""
        trials, model = self._trials, self._checker.compared(result)
        trials.say(f"Running {len([*walk.nodes(model.graph)])} nodes on {self._name}")
        with trials.of_the_whole():
            if (fault := self._checker.check(result)) is None:
                self._checker.describe(result, rules)
                rules, result = self._off_the_cpu(rules, result)
                return result, with_policy(self._options, rules)
        if isinstance(fault, DeadEnd):
            return self._without_those_ops(rules, result, fault, earlier)
        obstacles: list[str] = []
        self._latest = DeadEnd(fault, None, obstacles, is_searched=False)
        inputs = trials.case.inputs
        trials.require_working()
        if fault.kind != DIFFERS and has_open_sizes(model) and not trials.takes_open_sizes():
            raise open_sizes_error(self._name, model)
        trials.say(f"It {fault.kind} the model. Looking for the cause")
        suspects = earlier[-1].origins if earlier else set() if "target" in rules else self._stuck
        blamer = Blamer(Whole(model, inputs, self._engine), fault, trials, suspects)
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
        repeats = sum(bool(one.origins & dead_end.origins) for one in earlier)
        if repeats >= (_AGAINST_THE_TABLE if dead_end.origins & self._stuck else _REWRITES):
            obstacles.append(f"{repeats} other rewrites of it failed too.")
            first = next(one for one in earlier if one.origins & dead_end.origins)
            self._dead_ends.append(first._replace(obstacles=[*obstacles, *first.obstacles]))
            raise _Hopeless
        known, options = len(self._dead_ends), with_policy(self._options, rules)
        for more, better in self._improvements(rules, options, blamer, blame, obstacles):
            trials.say(f"Trying {_as_text(more)}")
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

    def _off_the_cpu(self, rules: Rules, result: Result) -> tuple[Rules, Result]:
        """Tries to leave fewer layers to the CPU, starting from a result that is right."""
        trials, best = self._trials, (rules, result)
        fewest = len(trials.on_cpu)
        with suppress(OutOfTime, VerificationError):
            for _ in range(_ROUNDS_OF_FALLBACKS):
                if not (forms := fallbacks.forms_of(result.model, trials.on_cpu)):
                    break
                rules = joined(rules, {"avoid": sorted(forms)})
                trials.say(f"Trying to avoid the {len(trials.on_cpu)} layers left to the CPU")
                if (other := self.compiled(rules, [])) is None or self._checker.check(other):
                    break
                self._checker.describe(result := other, rules)
                if len(trials.on_cpu) < fewest:
                    best, fewest = (rules, result), len(trials.on_cpu)
        return best

    def _without_those_ops(
        self, rules: Rules, result: Result, dead_end: DeadEnd, earlier: Sequence[DeadEnd]
    ) -> tuple[Result, Options] | None:
        """Denies the random ops at fault, since some can be expressed by another."""
        self._latest, nodes = dead_end, dead_end.nodes or self._checker.drawing(result)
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
        """Yields each remedy with its result, first those that cure the small part."""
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
        """Whether a remedy cures the part, or None if it changes neither it nor its fault."""
        setting, policy = blame.setting, options.policy()
        proto = save.whole_proto(setting.model)
        try:
            result = compile_model(proto, with_policy(policy, more), default_pipeline())
        except Error as error:
            obstacles.append(first_obstacle(error))
            return False  # in the whole, the op that the node came from may have another way
        if _outline(result.model) == _outline(setting.model):
            return None
        try:
            fault = self._checker.fault(result, [setting.case])
        except RunError:
            return False
        left = {(n.name, n.op_type) for n in result.model.graph}
        is_there = left >= {(n.name, n.op_type) for n in blame.culprit.nodes}
        return None if fault and is_there and fault.is_like(blame.fault) else fault is None

    def failure(self, is_late: bool) -> FitError:
        ending = _used_up(self._trials) if is_late else "No rewrite avoids that."
        last = self._dead_ends[-1] if self._dead_ends and not is_late else self._latest
        if last is not None and not last.is_searched:
            last = self._blamed or last
        if last is None:
            return FitError(f"{self._name} gave no verdict. {ending}")
        return last.error(self._name, ending)


def _used_up(trials: Trials) -> str:
    return f"The {trials.limit:g} s are used up. --time-limit gives more."


def _as_text(rules: Rules) -> str:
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
