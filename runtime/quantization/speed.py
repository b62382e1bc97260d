"""How long a narrowed model takes, beside the float one."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir
import onnxruntime as ort

from acdc.runtime.engine import Engine, failures
from acdc.runtime.quantization.routes import Batch
from acdc.runtime.timing import in_turns


def seconds(models: Sequence[ir.Model], batch: Batch, engine: Engine) -> list[float]:
    """Each model's least time in several runs, on this thread, whose own CPU time counts."""
    runs = [partial(_timed, replace(engine, threads=1).open(model), batch) for model in models]
    return list(map(min, in_turns(runs, least=3, most=199, seconds=2)))


def _timed(session: ort.InferenceSession, batch: Batch) -> float:
    start = time.thread_time()
    with failures("the model fails on the examples"):
        session.run(None, dict(batch))
    return time.thread_time() - start
