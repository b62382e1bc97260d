"""Running the model for inference on data: a trial before the first step, and validation."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import edits, names, opsets, schemas, walk
from acdc.ir.build.builder import Builder
from acdc.ir.errors import Error, RunError
from acdc.passes.config.options import Options
from acdc.passes.context import Context
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.gradients import efficient, expose
from acdc.passes.gradients.selection import Values
from acdc.passes.result import Result, compile_loaded
from acdc.passes.training.modes import switch_to_inference
from acdc.runtime.engine import Engine
from acdc.runtime.readers.arrays import Arrays
from acdc.runtime.replicas.world import World
from acdc.runtime.session import Session
from acdc.runtime.training.batches import Batch, Rows, first_rows
from acdc.runtime.training.data import Dataset
from acdc.runtime.training.prepared import State
from acdc.runtime.training.signature import Prediction, is_open

_NOT_PLAIN = (schemas.ACDC, "ai.onnx.preview.training")


class _BesideTheStep(Session):
    def __init__(self, model: Result, engine: Engine) -> None:
        super().__init__(
            model, provider=engine.provider, threads=engine.threads, custom_ops=engine.custom_ops
        )

    def _trains(self, step: ir.Model) -> bool:
        return True


class Predictor:
    """Runs a model for one of its values. A plain model runs without being compiled."""

    def __init__(self, model: ir.Model, name: str, options: Options, engine: Engine) -> None:
        switch_to_inference(model := model.clone())
        expose(model, [name])
        graph, y = model.graph, Values(model).target(name)
        self._y = walk.name(y)
        if options.strip or any(domain in model.opset_imports for domain in _NOT_PLAIN):
            plain = Options(effects=options.effects, strip=options.strip)
            result = compile_loaded(model, None, plain, default_pipeline())
        else:
            graph.outputs[:] = [y]
            edits.remove(set(graph).difference(walk.needed_for(graph, [y])))
            if efficient.suits(model, options):  # then it opens quickly, and copies no weight
                efficient.finish(Builder(model), Context(options))
                opsets.harmonize(model)
                names.settle(model)
                edits.remove(set(graph).difference(walk.needed_for(graph, graph.outputs)))
            result = Result(model, Context(), None)
        self._inputs = {walk.name(value): value.shape for value in result.model.graph.inputs}
        self._session = _BesideTheStep(result, engine)

    def __call__(self, feeds: Arrays) -> NDArray[Any]:
        """Ignores the feeds that are for a loss."""
        own = {name: x for name, x in feeds.items() if name in self._inputs}
        return np.asarray(self._session.run(own, [self._y])[self._y])

    def takes_any_length(self, inputs: Iterable[str]) -> bool:
        return all(is_open((self._inputs[name] or [1])[-1]) for name in inputs)

    def trial(self, data: Dataset) -> Prediction:
        """Runs the first rows, and returns the prediction's shape and type."""
        feeds, rows = first_rows(data)
        try:
            y = self(feeds)
        except RunError as error:
            rest = f", with {data.made_up}" if data.made_up else ""
            raise Error(f"the model cannot run on the first {rows} rows{rest}: {error}") from error
        return Prediction(self._y, y.shape, y.dtype, rows)


class Score(NamedTuple):
    loss: float | None = None
    accuracy: float | None = None
    variance: float = 0
    """Of the predictions in a batch."""
    power: float = 0
    """Their mean square."""


class Evaluator:
    """Computes validation scores with `forward`, which takes the weights as inputs."""

    def __init__(
        self, forward: Result, loss: str, weights: Collection[str], engine: Engine, world: World
    ) -> None:
        self._names, self._world = {"output": loss} | forward.report.loss, world
        self._weights = {value.name for value in forward.model.graph.inputs}.intersection(weights)
        self._session = _BesideTheStep(forward, engine)

    @property
    def measures_spread(self) -> bool:
        return "variance" in self._names

    def score(self, state: State, batches: Iterable[Batch]) -> Score:
        """Returns the loss and accuracy over the batches. All replicas must call it."""
        sums, weights = np.zeros(6), {name: state[name] for name in state if name in self._weights}
        self._session.reset()
        for data, rows in batches:
            if len(own := self._world.share(rows)):
                sums += self._filled_sums(weights, data, own)
        self._world.add_up(sums)
        terms, loss, variance, power, right, counted = sums.tolist()
        if not terms:
            return Score()
        accuracy = right / counted if counted else None
        return Score(loss / terms, accuracy, variance / terms, power / terms)

    def _filled_sums(self, weights: Arrays, data: Rows, rows: NDArray[Any]) -> NDArray[np.float64]:
        missing = (data.fixed_batch or len(rows)) - len(rows)
        if not missing:
            return self._sums(weights, data, rows)
        # A fixed batch is filled with copies of one row, whose part is then taken out.
        filled = np.pad(rows, (0, missing), "edge")
        copies = self._sums(weights, data, np.full_like(filled, rows[-1]))
        return self._sums(weights, data, filled) - copies * missing / len(filled)

    def _sums(self, weights: Arrays, data: Rows, rows: NDArray[Any]) -> NDArray[np.float64]:
        """Returns the loss's divisor, three means times that, and the accuracy's two counts."""
        keys = ("terms", "output", "variance", "power", "right", "counted")
        wanted = {key: self._names[key] for key in keys if key in self._names}
        outputs = self._session.run(data.batch(rows, training=False) | weights, wanted.values())
        found = {"terms": len(rows)} | {key: float(outputs[name]) for key, name in wanted.items()}
        sums = np.array([found.get(key, 0) for key in keys], np.float64)
        sums[1:4] *= sums[0]
        return sums
