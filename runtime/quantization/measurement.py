"""Backward passes with random seeds, whose gradients show what each rounding would cost."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import methodcaller
from typing import Any, Protocol

import onnx_ir as ir

from acdc.ir import names, opsets, walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.interface import Interface
from acdc.passes.config.options import Options
from acdc.passes.config.parts import Gradient
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.quantize.threads import in_parallel
from acdc.passes.result import Result, compile_loaded
from acdc.runtime.engine import Engine, failures
from acdc.runtime.quantization.error_metric import ErrorMetric
from acdc.runtime.quantization.routes import Batch, giving

LOSS = "acdc.error"
_LAST_WITH_RANDOM_KERNELS = 21
_UNIT_VARIANCE = math.sqrt(3)


class Observer(Protocol):
    @property
    def reads(self) -> Sequence[str]:
        """The names of the values that it needs."""

    @property
    def slopes(self) -> Sequence[str]:
        """The names of the values whose gradients it needs."""

    def add(self, values: Mapping[str, Any], gradients: Mapping[str, Any]) -> None: ...


def measure(
    routes: Sequence[tuple[ir.Model, list[Batch]]],
    observers: Sequence[Observer],
    metric: ErrorMetric,
    engine: Engine,
    advance: Callable[[], object],
) -> None:
    """Runs a randomly seeded backward pass on each batch, and feeds the observers.

    Over all batches, the squares of the gradients add up to the curvature of the error.
    """
    count = sum(len(batches) for _, batches in routes)
    for model, batches in routes:
        defined = {value.name for value in walk.values(model.graph)}
        slopes = [name for one in observers for name in one.slopes if name in defined]
        reads = [name for one in observers for name in one.reads if name in defined]
        if not slopes:
            continue
        step = _backward(giving(model, [*metric.names, *reads]), slopes, metric, count)
        observe(step.model, step.report.gradients, batches, observers, engine, advance)


def observe(
    step: ir.Model,
    gradients: Mapping[str, str],
    batches: Sequence[Batch],
    observers: Sequence[Observer],
    engine: Engine,
    advance: Callable[[], object] = lambda: None,
) -> None:
    """Runs a backward pass on each batch, and shows each observer the values that it asks for."""
    made = {value.name for value in step.graph.outputs}
    reads = (name for one in observers for name in one.reads if name in made)
    wanted = list(dict.fromkeys([*reads, *gradients.values()]))
    session = replace(engine, trains=True).open(step)
    for batch in batches:
        with failures("the gradients could not be measured"):
            values = {**batch, **dict(zip(wanted, session.run(wanted, dict(batch)), strict=True))}
        found = {name: values[output] for name, output in gradients.items()}
        reached = (one for one in observers if not found.keys().isdisjoint(one.slopes))
        in_parallel(methodcaller("add", values, found), reached)
        del values, found
        advance()


def with_loss(op: Builder, terms: Sequence[Expr]) -> None:
    """Adds the output `LOSS`: the sum of all elements of the terms."""
    loss = op.Sum(*(op.ReduceSum(term, keepdims=0) for term in terms))
    op.append(op.model.graph, loss)
    Interface(op.model).add_output(loss.value, LOSS, loss.fact.type, ir.Shape([]))
    opsets.harmonize(op.model)
    names.settle(op.model)


def _backward(model: ir.Model, slopes: Sequence[str], metric: ErrorMetric, count: int) -> Result:
    op, reach = Builder(model), _UNIT_VARIANCE / math.sqrt(count)
    residuals = metric.residuals(op, op["acdc::StopGradient"])
    with_loss(
        op,
        [
            x * op.RandomUniformLike(x, low=-reach, high=reach, seed=float(number))
            for number, x in enumerate(residuals, 1)
        ],
    )
    defined = {value.name for value in walk.values(model.graph)}
    wrt = tuple(name for name in dict.fromkeys(slopes) if name in defined)
    gradient = Gradient(grad=(LOSS,), wrt=wrt, allow_unused=True)
    options = Options(gradient=gradient, max_opset=_LAST_WITH_RANDOM_KERNELS)
    return compile_loaded(model, None, options, default_pipeline())


def sizes(
    routes: Sequence[tuple[ir.Model, list[Batch]]], engine: Engine
) -> dict[str, Sequence[int]]:
    """The shape of each tensor, for the first batch that reaches it."""
    found: dict[str, Sequence[int]] = {}
    for model, batches in reversed(routes):
        op = Builder(copy := model.clone())
        made = (value for value in walk.values(copy.graph) if not value.is_initializer())
        tensors = [v for v in made if v.name and isinstance(op.shapes[v].type, ir.TensorType)]
        shapes = [op.Shape(value) for value in tensors]
        op.append(copy.graph, *shapes)
        for shape in shapes:
            shape.value.type = ir.TensorType(ir.DataType.INT64)
        copy.graph.outputs[:] = [shape.value for shape in shapes]
        names.settle(copy)
        with failures("the model fails on the examples"):
            results = replace(engine, optimize=False).open(copy).run(None, dict(batches[0]))
        found |= {walk.name(v): x.tolist() for v, x in zip(tensors, results, strict=True)}
    return found
