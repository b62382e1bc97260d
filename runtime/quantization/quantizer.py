"""The steps of `--quantize`: measure, choose, improve and confirm."""

import gc
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.arithmetic import operations
from acdc.ir.errors import Error, NoGainError
from acdc.ir.files.data_files import weight_bytes
from acdc.ir.shapes import Shapes
from acdc.passes.quantize import choice, layers
from acdc.passes.quantize.choice import Chooser, Plan
from acdc.passes.quantize.costs import Costs
from acdc.passes.quantize.eligibility import eligible
from acdc.passes.quantize.equalization import equalize
from acdc.passes.quantize.outputs import Meaning
from acdc.passes.quantize.ranges import Histogram
from acdc.passes.quantize.schemes import Kernels
from acdc.passes.quantize.sensitivity import Sensitivity
from acdc.passes.quantize.writer import Offsets, write
from acdc.passes.report import Quantization
from acdc.runtime.engine import Engine
from acdc.runtime.quantization import measurement, speed, tuning
from acdc.runtime.quantization.error_metric import ErrorMetric, Verdict
from acdc.runtime.quantization.examples import Examples, batches_of
from acdc.runtime.quantization.routes import Batch, by_route

_ALLOWANCES = {"float16": 0.01, "int8": 0.1, "int4": 0.15}
_FOR_WORDS_IN_INT4 = 0.38
"""The allowance for a language model, whose next word is uncertain anyway."""
_VOCABULARY = 5000
_WORK = {"float16": 4e11, "int8": 1e12, "int4": 2.5e12}
"""The budget, in operations, for all forward passes on the fitting set."""
_PER_ELEMENT = 30
_LEAST_BATCHES, _FOR_EQUALIZING = 8, 12
_STEPS = 64
_LEAST_GAINS = {"float16": 0.1, "int8": 0.1, "int4": 0.002}
"""What using up the whole allowance must save, as shares of the float model's time and size."""
_ROUNDS, _AIM, _NEAR = 5, 0.9, 0.8
_HEADROOM, _HEADROOM_FOR_MADE_UP = 4, 16
_NO_GAIN = 0.95


class _Candidate(NamedTuple):
    plan: Plan
    model: ir.Model
    verdict: Verdict


class Quantizer:
    def __init__(
        self,
        model: ir.Model,
        kernels: Kernels,
        examples: Examples,
        allowance: float | None,
        engine: Engine,
        progress: bool,
    ) -> None:
        """Takes a model that went through `prepare`, and changes it."""
        self._start, self._progress = time.monotonic(), progress
        self._model, self._kernels = model, kernels
        self._engine = replace(engine, takes_turns=True)
        if not layers.weights(model):
            raise Error("--quantize narrows weights of float32, and the model has none.")
        routes = by_route(model, batches_of(examples.fitting[:_LEAST_BATCHES]), self._engine)
        self._sizes = measurement.sizes(routes, self._engine)
        self._examples = examples.at_most(self._affordable(routes[0][0]))
        self._fitting = batches_of(self._examples.fitting)
        self._metric = ErrorMetric(model, self._fitting, self._engine)
        self._allowance = allowance or self._default_allowance()
        self._least_price = _LEAST_GAINS[kernels.type] / self._allowance**2
        self._may_be_narrow = True

    def run(self) -> tuple[ir.Model, Quantization]:
        original = self._model.clone()
        if self._kernels.is_static or self._kernels.is_dynamic:
            self._equalize()
        chooser = self._measured()
        best = self._search(chooser)
        if self._kernels.is_cpu and self._kernels.is_static and best.plan.narrow:
            times = speed.seconds([original, best.model], self._fitting[-1], self._engine)
            if times[1] > times[0] * _NO_GAIN:
                self._say("Static layers are no faster on this CPU")
                self._may_be_narrow = False
                best = self._search(chooser)
        best = self._tuned(best)
        confirming = batches_of(self._examples.confirming)
        for tries in range(_ROUNDS + 1):
            self._say("Confirming")
            if (verdict := self._verdict(best.model, confirming)).error <= self._allowance:
                break
            if tries == _ROUNDS:
                raise self._refusal(chooser)
            budget = best.plan.error * max(_AIM * self._allowance / verdict.error, 0.1) ** 2
            best = self._tuned(self._tried(self._within(chooser, budget), {}))
        seconds = speed.seconds([original, best.model], confirming[-1], self._engine)
        sizes = weight_bytes(original), weight_bytes(best.model)
        if all(after >= before * _NO_GAIN for before, after in (sizes, seconds)):
            raise self._refusal(chooser)
        return best.model, self._report(best.plan, verdict, (seconds[0], seconds[1]))

    def _affordable(self, model: ir.Model) -> int:
        shapes = Shapes(model)
        work = sum(operations(node, shapes, self._sizes) for node in model.graph)
        work += _PER_ELEMENT * sum(map(math.prod, self._sizes.values()))
        return max(round(_WORK[self._kernels.type] / max(work, 1)), _LEAST_BATCHES)

    def _default_allowance(self) -> float:
        logits = (part for part in self._metric.parts if part.meaning == Meaning.LOGITS)
        widths = (self._sizes.get(part.name, [0])[part.axis] for part in logits)
        has_words = max(widths, default=0) >= _VOCABULARY
        is_rough = has_words and self._kernels.type == "int4"
        return _FOR_WORDS_IN_INT4 if is_rough else _ALLOWANCES[self._kernels.type]

    def _measure(
        self, title: str, observers: Sequence[measurement.Observer], batches: Sequence[Batch]
    ) -> None:
        with self._counting(title, len(batches)) as advance:
            routes = by_route(self._model, batches, self._engine)
            measurement.measure(routes, observers, self._metric, self._engine, advance)
        gc.collect()

    def _equalize(self) -> None:
        products = {layers.Kind.PRODUCT, layers.Kind.CONVOLUTION}
        weights = (one for one in layers.weights(self._model) if one.kinds <= products)
        found = [Sensitivity(one, is_thorough=False, rounds_inputs=False) for one in weights]
        self._measure("Equalizing", found, self._fitting[:_FOR_EQUALIZING])
        equalize(self._model, found, worthwhile=self._allowance**2 / max(len(found), 1) / 2)
        self._sizes = measurement.sizes(
            by_route(self._model, self._fitting, self._engine), self._engine
        )

    def _measured(self) -> Chooser:
        model, kernels = self._model, self._kernels
        weights = layers.weights(model)
        found = [Sensitivity(w, kernels.type != "float16", kernels.is_dynamic) for w in weights]
        nodes = eligible(model, weights, self._metric.names, kernels)
        histograms = {(n := walk.name(v)): Histogram(n) for _, v in choice.narrow_values(nodes)}
        self._measure("Measuring", [*found, *histograms.values()], self._fitting)
        self._say("Choosing")
        headroom = _HEADROOM_FOR_MADE_UP if self._examples.is_made_up else _HEADROOM
        costs = Costs(model, self._sizes, kernels)
        return Chooser(model, kernels, costs, nodes, found, histograms, headroom)

    def _within(self, chooser: Chooser, budget: float) -> Plan:
        return chooser.within(budget, self._least_price, self._may_be_narrow)

    def _search(self, chooser: Chooser) -> _Candidate:
        """Finds a plan just within the allowed error. Each trial corrects the predicted error."""
        aim, tried = _AIM * self._allowance, list[_Candidate]()
        budget, low, high = aim**2, 0.0, math.inf
        for _ in range(_ROUNDS):
            plan = self._within(chooser, budget)
            if any(plan.error == one.plan.error for one in tried):
                break
            tried.append(latest := self._tried(plan, {}))
            if _NEAR * aim <= (error := latest.verdict.error) <= aim:
                return latest
            low, high = (low, plan.error) if error > aim else (plan.error, high)
            budget = plan.error * min(max(aim / max(error, 1e-30), 0.25), 4) ** 2
            budget = budget if low < budget < high else math.sqrt(low * high)
        fitting = [one for one in tried if one.verdict.error <= aim]
        return max(fitting, key=_expected) if fitting else min(tried, key=_expected)

    def _tried(self, plan: Plan, offsets: Offsets) -> _Candidate:
        model = write(self._model, plan, self._kernels, offsets).model
        verdict = self._verdict(model, batches_of(self._examples.steering))
        self._say(
            f"Tried {weight_bytes(model) / 1e6:,.1f} MB, with an error of {verdict.error:.2g}"
        )
        gc.collect()
        return _Candidate(plan, model, verdict)

    def _tuned(self, plain: _Candidate) -> _Candidate:
        """The candidate after tuning, if that helps on unseen examples, else as it was."""
        if not any(scheme.gains_by_tuning for scheme in plain.plan.schemes.values()):
            return plain
        written = write(self._model, plain.plan, self._kernels, {}, for_tuning=True)
        epochs = 1 if self._kernels.type == "int4" else 2  # so many scales soon overfit
        batches = (self._fitting * epochs)[:_STEPS]
        with self._counting("Tuning", len(batches)) as advance:
            offsets = tuning.tuned(written, batches, self._metric, self._engine, advance)
        better = self._tried(plain.plan, offsets)
        return min(plain, better, key=lambda candidate: candidate.verdict.error)

    def _verdict(self, model: ir.Model, batches: Sequence[Batch]) -> Verdict:
        return self._metric.verdict(model, batches, self._kernels.type == "float16")

    def _refusal(self, chooser: Chooser) -> NoGainError:
        most = write(self._model, chooser.at(0), self._kernels, {}).model
        verdict = self._verdict(most, batches_of(self._examples.confirming))
        share = weight_bytes(most) / max(weight_bytes(self._model), 1)
        said = f"within an error of {self._allowance:g}, {self._kernels.type} gains nothing."
        if share >= _NO_GAIN or not math.isfinite(verdict.error):
            return NoGainError(
                f"{said} Nor does it with any other: the model is best left as it is."
            )
        return NoGainError(
            f"{said} Narrowed throughout, it has {share:.0%} of the size, and an error of "
            f"{verdict.error:.2g} in {verdict.part}. A larger --max-error allows some of that."
        )

    def _report(self, plan: Plan, verdict: Verdict, seconds: tuple[float, float]) -> Quantization:
        examples, named = self._examples, {}
        for weight, reason in plan.reasons.items():
            named[weight.layers[0].node.name or weight.name] = reason
        counts = (
            sum(one.rows for one in own)
            for own in (examples.fitting + examples.steering, examples.confirming)
        )
        return Quantization(
            type=self._kernels.type,
            error=verdict.error,
            max_error=self._allowance,
            part=verdict.part,
            examples=(next(counts), next(counts)),
            is_made_up=examples.is_made_up,
            seconds=seconds,
            forms=dict(Counter(map(str, plan.schemes.values())).most_common()),
            wide=named,
            took=time.monotonic() - self._start,
        )

    def _say(self, line: str) -> None:
        if self._progress:
            print(f"[{time.monotonic() - self._start:4.0f} s] {line}", file=sys.stderr, flush=True)

    @contextmanager
    def _counting(self, title: str, total: int) -> Iterator[Callable[[], object]]:
        """Yields a function that counts a step, and prints the progress every 20 seconds."""
        done, last = 0, time.monotonic()

        def advance() -> None:
            nonlocal done, last
            done += 1
            if time.monotonic() - last > 20:
                self._say(f"{title}: {done} of {total}")
                last = time.monotonic()

        self._say(f"{title}, on {total} batches")
        yield advance


def _expected(candidate: _Candidate) -> float:
    return candidate.plan.error
