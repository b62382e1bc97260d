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
from acdc.runtime.fitting.parts import case_of, feeds_for
from acdc.runtime.fitting.runners import DIFFERS, Fault, Runner
from acdc.runtime.judge.agreement import FAILED, Verdict
from acdc.runtime.judge.precision import FAST_FLOAT32, FLOAT32, Precision
from acdc.runtime.judge.reference import Arrays, Case
from acdc.runtime.judge.tally import Tally

TIME_LIMIT = 600
"""The default, in seconds."""
_SIMPLEST = """<ir_version: 7, opset_import: ["": 13]>
g (float[1, 3, 4, 4] x) => (float[1, 3, 4, 4] y) { y = OP(x) }"""


class OutOfTime(Exception):
    pass


class Trials:
    def __init__(self, runner: Runner, limit: float, progress: bool) -> None:
        """Until `end_at` is called, the limit only sets how long each run may take."""
        if not limit > 0:
            raise Error("--time-limit must be above zero.")
        self.runner, self.limit, self.count = runner, limit, 0
        self._works = False
        self.tally = Tally()
        """Of the latest model's cases."""
        self.precision: Precision | None = None
        """The runtime's own. It is measured when an output first differs."""
        self._start, self._progress = time.monotonic(), progress
        self._deadline = math.inf

    def end_at(self, share: float) -> None:
        """Of the limit, counted from the start."""
        self._deadline = self._start + self.limit * share

    def say(self, line: str) -> None:
        if self._progress:
            print(f"{time.monotonic() - self._start:4.0f} s  {printable(line)}", file=sys.stderr)

    def fault(
        self, model: ir.Model, cases: Sequence[Case], allowed: Precision = FAST_FLOAT32
    ) -> Fault | None:
        """On the first case that shows one, which is then `self.case`."""
        self.count += 1
        self.tally, outputs = Tally(), list(map(walk.name, model.graph.outputs))
        with self._saved(model) as run:
            for case in cases if self.runner.compares else cases[:1]:
                self.case = case
                try:
                    found = run(case.inputs)
                except Fault as fault:
                    if case.is_declared:
                        return fault
                    continue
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
        """Of one run, unjudged. Raises a Fault."""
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
            verdicts[name] = self.case.judge(name, y, max(allowed, self.precision or allowed))
            if verdicts[name].status == FAILED and self.precision is None:
                self.precision = self._measured_precision()
                verdicts[name] = self.case.judge(name, y, max(allowed, self.precision))
        return verdicts

    def _measured_precision(self) -> Precision:
        for model in digits.models():
            with suppress(Fault), self._saved(model) as run:
                return max(map(digits.precision_of, run({"x": digits.INPUT})), default=FLOAT32)
        return FLOAT32

    @contextmanager
    def _saved(self, model: ir.Model) -> Iterator[Callable[[Arrays], list[Any]]]:
        """Yields a function that runs the model there."""
        outputs = list(map(walk.name, model.graph.outputs))

        def run(inputs: Arrays) -> list[Any]:
            try:
                seconds = min(patience, self.time_left())
                return self.runner.run(path, feeds_for(model, inputs), outputs, seconds)
            except Fault:
                self.time_left()  # a run that was cut short did not hang
                raise

        with self.runner.folder() as folder:
            files = save.save({(path := Path(folder, "model.onnx")): model})
            megabytes = sum(file.stat().st_size for file in files) / 2**20
            patience = self.limit / TIME_LIMIT * (20 + megabytes + len(model.graph) / 10)
            yield run

    def require_working(self) -> None:
        """If the simplest models fail too, the set-up is to blame, and no node."""
        for op_type in ("Relu", "Sigmoid"):
            if self._works:
                return
            proto = onnx.parser.parse_model(_SIMPLEST.replace("OP", op_type))
            model = ir.from_proto(proto)
            x = np.linspace(-1, 1, 48, dtype=np.float32).reshape(1, 3, 4, 4)
            self._works = (fault := self.fault(model, [case_of(model, {"x": x})])) is None
        if fault is not None:
            raise Error(f"{self.runner.name} {fault.kind} even a lone Relu: {fault.detail[-400:]}")

    def time_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return left
