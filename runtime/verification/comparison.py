"""Runs the original and the result on the same inputs, and judges each output."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from acdc.ir import edits, functions, interface, names, ops, opsets, walk
from acdc.ir.errors import Check, Error, RunError
from acdc.ir.files import load
from acdc.passes.config.options import Options
from acdc.passes.context import Context
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.gradients import gather_weights
from acdc.passes.gradients.selection import Values
from acdc.passes.pipeline import posing
from acdc.passes.result import Result, initial_state
from acdc.passes.training import losses
from acdc.runtime import feeds
from acdc.runtime.engine import Engine, failures
from acdc.runtime.seeds import seed_in_order
from acdc.runtime.verification import sample_inputs
from acdc.runtime.verification.derivative_checks import DerivativeChecks
from acdc.runtime.verification.differences import (
    NOT_FINITE,
    difference,
    is_float,
    tolerance_for,
)
from acdc.runtime.verification.probe import Probe
from acdc.runtime.verification.straight_through import (
    QuantizedInterpreter,
    expose_codes,
    hidden_rounding,
)

_STEPS_WITH_STATE = 3
_OLD, _NEW = 0, 1


def succeeded(checks: list[Check]) -> bool:
    statuses = {check.status for check in checks}
    return "passed" in statuses and "failed" not in statuses


def verify(
    source: load.Source, result: Result, options: Options, given: Mapping[str, Any], engine: Engine
) -> list[Check]:
    """A check for each output of the result."""
    graphs = [part.model.graph for part in (result, result.backward) if part]
    inputs_by_name = {walk.name(value): value for graph in graphs for value in graph.inputs}
    given = feeds.checked(given, inputs_by_name)
    outputs = [walk.name(v) for graph in graphs for v in graph.outputs if v.name != interface.DONE]
    comparison = _Comparison(source, result, options, engine)
    try:
        inputs = comparison.workable_inputs(given)
    except Error as error:
        reason = f"the original does not run: {str(error).rstrip('.')}. Try --input"
        return [Check(name, "not checked", reason) for name in outputs]
    try:
        found = {check.output: check for check in comparison.checks(inputs, given)}
    except RunError as error:
        return [Check(name, "failed", str(error)) for name in outputs]
    # What only passes from a forward model to its backward one shows in the gradients.
    return [
        found.get(name, Check(name, "not checked", "the original lacks it"))
        for name in outputs
        if name in found or name not in inputs_by_name
    ]


class _Comparison:
    def __init__(
        self, source: load.Source, result: Result, options: Options, engine: Engine
    ) -> None:
        self._original = _pinned(load.load(source))
        _strip(self._original, options)
        context = Context(options)
        posing(default_pipeline()).run(self._original, context)
        if options.grad:  # as in the result, all weights can then be fed by name
            gather_weights(self._original, options)
        opsets.harmonize(self._original)
        names.settle(self._original)
        values = Values(self._original)
        self._loss = losses.chosen(replace(options, class_axis=result.report.class_axis))
        self._predicted = values.target(options.grad[0]) if self._loss else None
        options = replace(
            options,
            grad=tuple(walk.name(values.target(name)) for name in context.targets),
            stop_gradient=tuple(walk.name(values.named(n, "")) for n in options.stop_gradient),
        )
        self._plain_engine = replace(engine, optimize=False, threads=1, provider="cpu")
        self._reference = QuantizedInterpreter(self._original, self._plain_engine)
        self._parts = [_pinned(part.model.clone()) for part in (result, result.backward) if part]
        self._result, self._options, self._engine = result, options, engine
        self._values = {walk.name(value): value for value in walk.values(self._original.graph)}
        self._initial = {name: feeds.to_array(t) for name, t in initial_state(result).items()}

    def workable_inputs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Inputs on which the original runs, with finite outputs if any attempt gives those."""
        failure, fallback = None, None
        given = {name: array for name, array in given.items() if name in self._values}
        given = self._in_types(given, _OLD)
        for inputs in sample_inputs.attempts(self._original, self._shapeless_target() | given):
            try:
                inputs |= self._fitted_target(inputs) | given
                self._reference.reset()
                outputs = self._reference.run(inputs)
            except RunError as error:
                failure = failure or error
                continue
            if all(np.isfinite(x).all() for x in outputs.values() if is_float(x)):
                return inputs
            fallback = fallback or inputs
        if fallback is None and failure is not None:
            raise failure
        return fallback or {}

    def _shapeless_target(self) -> dict[str, Any]:
        """A start for `_fitted_target`, where no declaration gives one."""
        target = self._values.get(self._result.report.loss.get("target", ""))
        if target is None or target.shape is not None or target.dtype is None:
            return {}
        return {walk.name(target): np.array([0, 1], target.dtype.numpy())}

    def _fitted_target(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """A loss's target has the sizes of the prediction, which may show only in a run."""
        if (kind := self._loss) is None:
            return {}
        name = self._result.report.loss["target"]
        fitted = {}

        def watch(value: ir.Value, content: Any) -> Any:
            if value is self._predicted:
                fitted[name] = np.resize(inputs[name], kind.target_sizes(content.shape))
            return content

        with suppress(RunError):
            self._reference.run(inputs, watch)
        return fitted

    def checks(self, inputs: dict[str, Any], given: Mapping[str, Any]) -> Iterator[Check]:
        options, report = self._options, self._result.report
        watched = {*options.grad, *report.gradients, *report.derivatives, *report.tangents}
        probe = partial(Probe, watched=watched, stops=options.stop_gradient)
        original = probe(self._reference, inputs)
        derivatives = DerivativeChecks(options, report, original.known, given)
        fed = self._in_types(self._initial | inputs | derivatives.feeds, _NEW)
        first = self._run_rewritten(fed)
        if self._reference.roundings:  # now with the rewritten model's codes
            original = probe(self._reference, inputs)
        exposed = {name: x for name, x in original.known.items() if name in watched}
        checks = self._compare(exposed | original.outputs, first)

        @cache
        def rewritten() -> Probe:
            interpreter = QuantizedInterpreter(self._parts[0], self._plain_engine)
            return probe(interpreter, fed, watched={*watched, *report.gradients.values()})

        failed = [name for name, check in checks.items() if check.status == "failed"]
        if unsteady := failed and original.unsteady(failed, _agree):
            # Two runs that round differently part ways, so the result must be its own reference.
            first = self._run_rewritten(fed, forward=rewritten().outputs)
            checks = self._compare(exposed | original.outputs, first)
            checks |= {name: _excused(checks[name]) for name in unsteady}
            if rewritten().known.keys() >= set(options.grad):
                original = rewritten()
        else:
            checks |= self._failures_in_later_steps(inputs, fed, original.outputs, first)
        yield from checks.values()
        yield from derivatives.run(first, original, rewritten)

    def _failures_in_later_steps(
        self,
        inputs: Mapping[str, Any],
        fed: Mapping[str, Any],
        expected: Mapping[str, Any],
        actual: Mapping[str, Any],
    ) -> dict[str, Check]:
        state = self._result.report.state
        failed: dict[str, Check] = {}
        for _ in range(_STEPS_WITH_STATE - 1 if state else 0):
            carried = {v: expected[out] for v, out in state.items() if out in expected}
            growth = sample_inputs.cache_length(carried) - sample_inputs.cache_length(inputs)
            fresh = {name: x for name, x in inputs.items() if name not in state}
            fresh = sample_inputs.grown(self._original, fresh, growth)
            failure = None
            try:
                actual = self._run_rewritten(
                    {
                        **fed,
                        **self._in_types(fresh, _NEW),
                        **{v: actual[n] for v, n in state.items()},
                    }
                )
            except RunError as error:
                failure = error
            try:
                expected = self._reference.run(fresh | carried)
            except RunError:
                break  # a state that grows can outgrow the other inputs
            if failure is not None:
                raise failure
            later = self._compare(expected, actual)
            failed |= {name: check for name, check in later.items() if check.status == "failed"}
        return failed

    def _in_types(self, arrays: Mapping[str, Any], side: int) -> dict[str, Any]:
        """For the original or for the result, where the policy changed an input or an output."""
        retyped = self._result.report.retyped
        return {
            name: x.astype(ir.DataType[retyped[name][side].upper()].numpy())
            if name in retyped
            else x
            for name, x in arrays.items()
        }

    @cached_property
    def _sessions(self) -> list[tuple[ir.Model, ort.InferenceSession]]:
        return [(part, self._engine.open(expose_codes(part))) for part in self._parts]

    def _run_rewritten(
        self, fed: Mapping[str, Any], forward: Mapping[str, Any] = {}
    ) -> dict[str, Any]:
        """`forward` stands in for a run of the first model, which a backward one may follow."""
        outputs = dict(forward)
        for part, session in self._sessions[bool(forward) :]:
            known = {**fed, **outputs}
            taken = {v.name: known[v.name] for v in part.graph.inputs if v.name in known}
            with failures("the rewritten model fails"):
                results = session.run(None, taken)
            outputs |= zip(map(walk.name, part.graph.outputs), results, strict=True)
        self._reference.rival_codes = outputs
        return outputs

    def _compare(self, expected: Mapping[str, Any], actual: Mapping[str, Any]) -> dict[str, Check]:
        tolerance = tolerance_for(self._result.report)
        held = self._reference.state
        state = {out: held[v] for v, out in self._result.report.state.items() if v in held}
        checks = {
            name: Check(name, *difference(wanted, actual[name], tolerance))
            for name, wanted in self._in_types(state | dict(expected), _NEW).items()
            if name in actual
        }
        for name, node in hidden_rounding(self._original.graph).items():
            check = checks.get(name)
            if check and check.status == "failed" and check.detail.startswith("relative error"):
                reason = f"{check.detail}, but {ops.describe(node)} can magnify a last bit so"
                checks[name] = Check(name, "not checked", reason)
        return checks


def _pinned(model: ir.Model) -> ir.Model:
    functions.inline(model)
    names.settle(model)
    seed_in_order(model.graph)
    for node in walk.nodes(model.graph):
        if node.op_type == "MatMulNBits":  # it would round its input, unless it runs alone
            node.attributes.pop("accuracy_level", None)
    return model


def _strip(model: ir.Model, options: Options) -> None:
    """Switch off in the original the effects that the user asked to be rid of."""
    for node in list(walk.nodes(model.graph)):
        if ops.matches_any(options.strip, ops.key_of(node)):
            if ops.key_of(node) == ("", "Dropout"):
                node.resize_inputs(1)
            elif node.op_type == "StopGradient":
                node.domain, node.op_type = "", "Identity"
            elif not any(map(walk.is_used, node.outputs)):
                edits.remove([node])


def _agree(expected: Any, actual: Any) -> bool:
    return difference(expected, actual)[0] != "failed"


def _excused(check: Check) -> Check:
    why = "the original magnifies a change in a last bit"
    if check.detail == NOT_FINITE:
        return check
    if check.status == "failed":
        return Check(check.output, "not checked", f"{check.detail}, but {why} as much")
    return replace(check, detail=f"{check.detail}, without optimizations, since {why}")
