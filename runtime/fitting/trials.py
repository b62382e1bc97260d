"""Tries models on a runner, within a limit on time."""

import math
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.errors import Error, printable
from acdc.ir.files import save
from acdc.runtime.fitting.cases import TOLERANCE, Case, distance
from acdc.runtime.fitting.runners import DIFFERS, Fault, Runner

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
        self.error = 0.0
        """Of the latest run's worst element."""
        self._start, self._progress = time.monotonic(), progress
        self._deadline = math.inf

    def end_at(self, share: float) -> None:
        """Of the limit, counted from the start."""
        self._deadline = self._start + self.limit * share

    def say(self, line: str) -> None:
        if self._progress:
            print(f"{time.monotonic() - self._start:4.0f} s  {printable(line)}", file=sys.stderr)

    def fault(self, model: ir.Model, case: Case, tolerance: float = TOLERANCE) -> Fault | None:
        self.count += 1
        self.error = 0
        outputs = list(map(walk.name, model.graph.outputs))
        with self.runner.folder() as folder:
            files = save.save({(path := Path(folder, "model.onnx")): model})
            megabytes = sum(file.stat().st_size for file in files) / 2**20
            patience = self.limit / TIME_LIMIT * (20 + megabytes + len(model.graph) / 10)
            try:
                seconds = min(patience, self.time_left())
                found = self.runner.run(path, case.for_model(model), outputs, seconds)
            except Fault as fault:
                self.time_left()  # a run that was cut short did not hang
                return fault
        if not self.runner.compares:
            return None
        if len(found) != len(outputs):
            return Fault(DIFFERS, f"it gives {len(found)} outputs, not {len(outputs)}")
        for name, y in zip(outputs, found, strict=True):
            if (wanted := case.expected.get(name)) is not None:
                if objection := case.objection(name, y, tolerance):
                    return Fault(DIFFERS, objection)
                self.error = max(self.error, distance(wanted, y.reshape(wanted.shape)).worst)
        return None

    def require_working(self) -> None:
        """If the simplest models fail too, the set-up is to blame, and no node."""
        for op_type in ("Relu", "Sigmoid"):
            if self._works:
                return
            proto = onnx.parser.parse_model(_SIMPLEST.replace("OP", op_type))
            model = ir.from_proto(proto)
            case = Case(model, {"x": np.linspace(-1, 1, 48, dtype=np.float32).reshape(1, 3, 4, 4)})
            self._works = (fault := self.fault(model, case)) is None
        if fault is not None:
            raise Error(f"{self.runner.name} {fault.kind} even a lone Relu: {fault.detail[-400:]}")

    def time_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return left
