"""Tries models on a runner, within a limit on time."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.errors import Error, printable
from acdc.ir.files import save
from acdc.runtime.fitting import digits
from acdc.runtime.fitting.ceiling import Deviation
from acdc.runtime.fitting.parts import case_of, feeds_for
from acdc.runtime.fitting.runners import DIFFERS, HANGS, Fault, Layer, Runner
from acdc.runtime.fitting.timeouts import AdaptiveTimeout, work_of
from acdc.runtime.judge.agreement import FAILED, Verdict
from acdc.runtime.judge.precision import FAST_FLOAT32, FLOAT32, Precision
from acdc.runtime.judge.reference import Arrays, Case
from acdc.runtime.judge.tally import Tally, succeeded

TIME_LIMIT = 600
"""The default limit, in seconds."""
_SILENCE = 10
"""The seconds after which a run is worth a line of progress."""
_SIMPLEST = """<ir_version: 7, opset_import: ["": 13]>
g (float[1, 3, 4, 4] x) => (float[1, 3, 4, 4] y) { y = OP(x) }"""
_SIMPLE_INPUT = np.linspace(-1, 1, 48, dtype=np.float32).reshape(1, 3, 4, 4)

Run = Callable[[Arrays], list[Any]]


class OutOfTime(Exception):
    pass


class Trials:
    def __init__(self, runner: Runner, limit: float, progress: bool) -> None:
        """Takes a `limit` in seconds, which holds once `end_at` is called."""
        if not limit > 0:
            raise Error("--time-limit must be above zero.")
        self.runner, self.limit, self.count = runner, limit, 0
        self._works, self._count_at_start = False, 0
        self.tally = Tally()
        """The verdicts on the latest model's cases."""
        self.deviations: list[Deviation] = []
        """How far each float output of the latest model was off, in each case."""
        self.precision: Precision | None = None
        """The runtime's precision, which is measured when an output first differs, if not before.
        """
        self.on_cpu: Sequence[Layer] = ()
        """The layers that the latest model left to the CPU."""
        self.skipped = 0
        """The cases of the latest model for which there was no time."""
        self._start, self._progress = time.monotonic(), progress
        self._deadline, self._said = math.inf, self._start
        self._timeout = AdaptiveTimeout()

    def end_at(self, share: float) -> None:
        """Sets the deadline at this share of the limit, counted from the start."""
        self._deadline = self._start + self.limit * share

    @contextmanager
    def of_the_whole(self) -> Iterator[None]:
        """Runs the whole model in a fresh process, with all the time that is left."""
        if self.count > self._count_at_start:
            self.runner.close()
        self._count_at_start, share = self.count, self._deadline
        self.end_at(1)
        try:
            yield
        finally:
            self._deadline = share

    def say(self, line: str) -> None:
        self._said = time.monotonic()
        if self._progress:
            print(f"{self._said - self._start:4.0f} s  {printable(line)}", file=sys.stderr)

    def heartbeat(self) -> None:
        """Checks the time limit and reports progress, during acdc's own long steps."""
        self.time_left()
        self._report_life("Rewriting, and computing the right outputs")

    def _report_life(self, line: str) -> None:
        if time.monotonic() - self._said > _SILENCE:
            self.say(line)

    def fault(
        self, model: ir.Model, cases: Sequence[Case], allowed: Precision = FAST_FLOAT32
    ) -> Fault | None:
        """Runs a model on the cases. Returns the first fault, whose case is then `self.case`."""
        self.count += 1
        self._report_life(f"Run {self.count}, of {len(model.graph)} nodes")
        self.tally, outputs = Tally(), list(map(walk.name, model.graph.outputs))
        self.deviations = []
        with self._saved(model) as run:
            start, self.skipped = time.monotonic(), 0
            for number, case in enumerate(cases if self.runner.compares else cases[:1]):
                seconds = (time.monotonic() - start) / (number or 1)
                if number > 1 and succeeded([*self.tally.checks().values()]):
                    if 2 * seconds > self._deadline - time.monotonic():
                        self.skipped = len(cases) - number
                        break
                    self._report_life(f"It is right on {number} of {len(cases)} inputs")
                self.case = case
                try:
                    found = run(case.inputs)
                except Fault as fault:
                    if case.is_declared:
                        return fault
                    continue
                self.on_cpu = self.runner.on_cpu
                if not self.runner.compares:
                    break
                if len(found) != len(outputs):
                    return Fault(DIFFERS, f"it gives {len(found)} outputs, not {len(outputs)}")
                self.tally.add(
                    case.label, self._verdicts(zip(outputs, found, strict=True), allowed)
                )
                for check in self.tally.checks().values():
                    if check.status == FAILED:
                        return Fault(DIFFERS, f"{check.output!r} differs: {check.detail}")
        return None

    def outputs(self, model: ir.Model, inputs: Arrays) -> list[Any]:
        """The outputs of one run, unjudged. Raises a Fault."""
        self.count += 1
        with self._saved(model) as run:
            found = run(inputs)
        if len(found) != len(model.graph.outputs):
            raise Fault(DIFFERS, f"it gives {len(found)} outputs, not {len(model.graph.outputs)}")
        return found

    def _verdicts(self, found: Iterable[tuple[str, Any]], allowed: Precision) -> dict[str, Verdict]:
        verdicts = {}
        for name, y in found:
            if (wanted := self.case.expected.get(name)) is None:
                continue
            if np.squeeze(y).shape == np.squeeze(wanted).shape:  # some drop or add axes of 1
                y = y.reshape(wanted.shape)
            self.deviations += filter(None, [Deviation.of(name, self.case.label, wanted, y)])
            verdicts[name] = self.case.judge(name, y, max(allowed, self.precision or allowed))
            if verdicts[name].status == FAILED and self.precision is None:
                verdicts[name] = self.case.judge(name, y, max(allowed, self.measure_precision()))
        return verdicts

    def measure_precision(self) -> Precision:
        self.precision = FLOAT32
        for model in digits.models():
            with suppress(Fault), self._saved(model) as run:
                found = map(digits.precision_of, run({"x": digits.INPUT}))
                self.precision = max(found, default=FLOAT32)
                break
        return self.precision

    @contextmanager
    def _saved(self, model: ir.Model, may_hang: bool = True) -> Iterator[Run]:
        """Yields a function that runs the model there."""
        outputs = list(map(walk.name, model.graph.outputs))

        def run(inputs: Arrays) -> list[Any]:
            given = feeds_for(model, inputs)
            work = work_of(len(model.graph), size + sum(x.nbytes for x in given.values()))
            seconds = self._timeout.seconds(work) if may_hang else TIME_LIMIT
            self.runner.start()
            start = time.monotonic()
            try:
                found = self.runner.run(path, given, outputs, min(seconds, self.time_left()))
            except Fault as fault:
                self.time_left()  # a run that was cut short did not hang
                if fault.kind == HANGS and may_hang and self._has_slowed(work, seconds):
                    return run(inputs)
                raise
            self._timeout.note(work, time.monotonic() - start)
            return found

        with self.runner.folder() as folder:
            files = save.save({(path := Path(folder, "model.onnx")): model})
            size = sum(file.stat().st_size for file in files)
            yield run

    def _has_slowed(self, work: float, waited: float) -> bool:
        """Whether the machine has become slower, as a run of the simplest model shows."""
        with suppress(Fault), self._saved(_simplest("Relu"), may_hang=False) as run:
            run({"x": _SIMPLE_INPUT})
        return self._timeout.seconds(work) > 1.5 * waited

    def require_working(self) -> None:
        """Raises if the simplest models fail too, since then the set-up is to blame."""
        for model in map(_simplest, ("Relu", "Sigmoid")):
            if self._works:
                return
            fault = self.fault(model, [case_of(model, {"x": _SIMPLE_INPUT})])
            self._works = fault is None
        if fault is not None:
            raise Error(f"{self.runner.name} {fault.kind} even a lone Relu: {fault.detail[-400:]}")

    def takes_open_sizes(self) -> bool:
        model = _simplest("Relu")
        for value in (*model.graph.inputs, *model.graph.outputs):
            value.shape = ir.Shape(["batch", *_SIMPLE_INPUT.shape[1:]])
        return self.fault(model, [case_of(model, {"x": _SIMPLE_INPUT})]) is None

    def time_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return left


def _simplest(op_type: str) -> ir.Model:
    return ir.from_proto(onnx.parser.parse_model(_SIMPLEST.replace("OP", op_type)))
