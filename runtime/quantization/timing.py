"""Times some models against each other."""

import time
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from acdc.runtime.engine import Engine, failures
from acdc.runtime.quantization.routes import Batch

_LEAST_RUNS, _MOST_RUNS, _SECONDS = 3, 200, 2


def seconds(models: Sequence[ir.Model], batch: Batch, engine: Engine) -> list[float]:
    """The least of several runs each. They take turns on this thread, whose own time counts."""
    sessions = [replace(engine, threads=1).open(model) for model in models]
    best, start = [float("inf")] * len(models), time.perf_counter()
    for run in range(1, _MOST_RUNS):
        for number, session in enumerate(sessions):
            before = time.thread_time()
            with failures("the model fails on the examples"):
                session.run(None, dict(batch))
            best[number] = min(best[number], time.thread_time() - before)
        if run >= _LEAST_RUNS and time.perf_counter() - start > _SECONDS:
            break
    return best
