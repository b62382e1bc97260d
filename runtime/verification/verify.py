"""`--verify`: the rewritten model on onnxruntime, against the original run node by node."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from acdc.ir import interface, origins, walk
from acdc.ir.errors import Check, Error, RunError, VerificationError
from acdc.ir.files import load
from acdc.passes.config.options import Options
from acdc.passes.result import Result, initial_state
from acdc.runtime import feeds
from acdc.runtime.engine import Engine
from acdc.runtime.judge import divergence, precision
from acdc.runtime.judge.agreement import FAILED, NOT_CHECKED, UNSTABLE, Verdict
from acdc.runtime.judge.candidate import Candidate, taken_by
from acdc.runtime.judge.cases import Cases
from acdc.runtime.judge.interpreter import Branch
from acdc.runtime.judge.real_data import RealData
from acdc.runtime.judge.reference import Arrays, Case
from acdc.runtime.judge.tally import Tally, succeeded
from acdc.runtime.verification.derivative_checks import DerivativeChecks
from acdc.runtime.verification.mixed_precision import MixedStep
from acdc.runtime.verification.original import Original
from acdc.runtime.verification.replay import Replay

_STEPS_WITH_STATE = 3
_SPOT_CHECKS = 2
"""Finite differences take several runs for each source, so later cases check only so many."""


def verify(
    source: load.Source,
    result: Result,
    options: Options,
    given: Mapping[str, Any],
    data: RealData | None,
    engine: Engine,
    mixed: Result | None = None,
) -> tuple[list[Check], Cases]:
    """Returns a check for each output, or raises. `mixed` is `result` in mixed precision."""
    graphs = [part.model.graph for part in (result, result.backward) if part]
    inputs_by_name = {walk.name(value): value for graph in graphs for value in graph.inputs}
    given = feeds.checked(given, inputs_by_name)
    outputs = [walk.name(v) for graph in graphs for v in graph.outputs if v.name != interface.DONE]
    verification = _Verification(source, result, options, given, data, engine, mixed)
    found = verification.checks(outputs)
    # What only passes from a forward model to its backward one shows in the gradients.
    checks = [
        found.get(name, Check(name, NOT_CHECKED, "the original lacks it"))
        for name in outputs
        if name in found or name not in inputs_by_name
    ]
    if not succeeded(checks):
        raise VerificationError(checks, verification.remarks)
    return checks, verification.cases


class _Verification:
    def __init__(
        self,
        source: load.Source,
        result: Result,
        options: Options,
        given: Arrays,
        data: RealData | None,
        engine: Engine,
        mixed: Result | None,
    ) -> None:
        self._report, self._given = result.report, given
        self._original = original = Original(source, options, result.report, given, engine)
        parts = [part.model.clone() for part in (result, result.backward) if part]
        self._rewritten = Candidate(parts, engine, "the rewritten model")
        self._mixed = MixedStep(mixed, self._rewritten.by_nodes[0], engine) if mixed else None
        own = precision.of_models([original.model])
        repaired = max(self._rewritten.precision, precision.of_approximations(result.report))
        self._allowed = max(own, repaired)
        self._initial = {name: feeds.to_array(t) for name, t in initial_state(result).items()}
        self.cases = Cases(
            original,
            original.given,
            data,
            is_narrowed=self._rewritten.precision > own or mixed is not None,
            grows=options.gradient.derivative not in ("jacobian", "hessian"),
        )
        self._tally, self._differentiated = Tally(), set[Branch]()
        self.remarks: list[str] = []
        """What to add to the message of a failure."""

    def checks(self, outputs: list[str]) -> dict[str, Check]:
        report, cases = self._report, iter(self.cases)
        try:
            case: Case | None = next(cases)
        except Error as error:
            if error.file is not None:  # the data's fault
                raise
            reason = f"the original does not run: {str(error).rstrip('.')}. Try --data or --input"
            return {name: Check(name, NOT_CHECKED, reason) for name in outputs}
        # A seed or a tangent that is given fits only one size.
        is_pinned = not self._given.keys().isdisjoint(
            [*report.seeds.values(), *report.tangents.values()]
        )
        is_first = True
        while case is not None:
            try:
                self._judge(case, is_first)
            except RunError as error:
                if case.is_declared:
                    self._tally.add(case.label, dict.fromkeys(outputs, Verdict(FAILED, str(error))))
            if self._tally.has_failed:
                self.remarks += self.cases.advice(case)
                break
            case, is_first = None if is_pinned else next(cases, None), False
        return self._tally.checks()

    def _judge(self, case: Case, is_first: bool) -> None:
        original, report = self._original, self._report
        derivatives = DerivativeChecks(original.options, report, original.known(case), self._given)
        fed = self._initial | case.inputs | derivatives.feeds
        actual, verdicts = self._outputs(case, fed)
        if self._tally.has_failed:
            return
        if (report.gradients or report.derivatives) and (is_first or case.is_ordinary):
            is_new = is_first or not case.branches <= self._differentiated
            self._differentiated |= case.branches
            is_unsteady = any(UNSTABLE in one.detail for one in verdicts.values())
            count = None if is_new else _SPOT_CHECKS
            self._differentiate(case, fed, actual, derivatives, count, is_unsteady)
        if self._mixed is not None:
            self._tally.add(case.label, self._mixed.verdicts(fed))
        for step in range(2, _STEPS_WITH_STATE + 1) if is_first and report.state else ():
            state = {v: case.expected[n] for v, n in report.state.items() if n in case.expected}
            if self._tally.has_failed or not (later := self.cases.following(case, state, step)):
                break
            carried = {v: actual[n] for v, n in report.state.items()}
            feeds = DerivativeChecks(original.options, report, original.known(later), {}).feeds
            actual, _ = self._outputs(case := later, carried | later.inputs | feeds)

    def _outputs(self, case: Case, fed: Arrays) -> tuple[dict[str, Any], dict[str, Verdict]]:
        actual = self._rewritten.run(fed)
        verdicts = self._rewritten.verdicts(case, fed, actual, self._allowed)
        self._tally.add(case.label, verdicts)
        for name in [name for name, one in verdicts.items() if one.status == FAILED][:1]:
            found = divergence.first(case, self._rewritten.by_nodes[0], fed, name, self._allowed)
            if found is not None:
                self.remarks.append(f"The two models part at {origins.blame(found.node)}.")
        return actual, verdicts

    def _differentiate(
        self,
        case: Case,
        fed: Arrays,
        actual: Arrays,
        derivatives: DerivativeChecks,
        count: int | None,
        is_unsteady: bool,
    ) -> None:
        original, own = self._original, self._rewritten.by_nodes[0]
        replay = partial(Replay, stops=original.options.gradient.stop_gradient)

        @cache
        def rewritten() -> Replay:
            watched = {*original.watched, *self._report.gradients.values()}
            return replay(own.interpreter, taken_by(own.model, fed), watched)

        if is_unsteady:  # two runs that round differently part ways, so it is its own reference
            actual = self._rewritten.run_by_nodes(fed)
        if is_unsteady and rewritten().known.keys() >= set(original.options.gradient.grad):
            reference = rewritten()
        else:
            reference = replay(original.interpreter, case.inputs, original.watched)
        found = derivatives.run(actual, reference, rewritten, count)
        self._tally.add(case.label, dict(found))
