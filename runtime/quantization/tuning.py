"""Trains a narrowed model's scales and biases towards the float model's outputs."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.interface import Interface
from acdc.passes.config.options import Options
from acdc.passes.config.parts import FED, Gradient, Update
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.quantize.writer import Offsets, Written
from acdc.passes.result import compile_loaded
from acdc.runtime.engine import Engine
from acdc.runtime.quantization.error_metric import ErrorMetric
from acdc.runtime.quantization.measurement import LOSS, with_loss
from acdc.runtime.quantization.routes import Batch, giving
from acdc.runtime.session import Session

_RATE = 0.02
"""The learning rate, in quantization steps at the end of a code's range."""
_WARMUP = 4


def tuned(
    written: Written,
    batches: Sequence[Batch],
    metric: ErrorMetric,
    engine: Engine,
    advance: Callable[[], object],
) -> Offsets:
    """Takes a step of Adam for each batch, and returns the tuned offsets."""
    model, fed = giving(written.model, metric.names), {}
    op, boundary = Builder(model), Interface(model)

    def right(y: Expr) -> Expr:
        rank = y.fact.shape
        value = ir.val("", y.dtype, None if rank is None else [None] * len(rank))
        fed[boundary.add_input(value, f"{y.value.name}/right")] = walk.name(y.value)
        return op(value)

    with_loss(op, [x * x for x in metric.residuals(op, right)])
    if not (wrt := tuple(name for name in written.tunable if name in model.graph.initializers)):
        return {}
    options = Options(
        gradient=Gradient(grad=(LOSS,), wrt=wrt, allow_unused=True),
        update=Update(optimizer="adam:eps=1e-12", lr=FED),
    )
    step = compile_loaded(model, None, options, default_pipeline())
    session = Session(step, threads=engine.threads, custom_ops=engine.custom_ops)
    for number, batch in enumerate(batches):
        wanted = metric.right(batch)
        rate = _RATE * min(
            (number + 1) / _WARMUP, (1 + math.cos(math.pi * number / len(batches))) / 2
        )
        feeds = {name: wanted[source] for name, source in fed.items()}
        session.run({**batch, **feeds, str(step.report.learning_rate): np.float32(rate)}, [LOSS])
        advance()
    state = session.get_state()
    return {name: state[name] for name in wrt}
