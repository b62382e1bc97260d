"""Running the model for inference on data: a trial before the first step, and validation."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import walk
from acdc.ir.errors import Error, RunError
from acdc.passes.config.options import Options
from acdc.passes.gradients.selection import Values
from acdc.passes.result import Result
from acdc.passes.training import losses
from acdc.runtime.engine import Engine
from acdc.runtime.session import Session
from acdc.runtime.training.batches import Rows
from acdc.runtime.training.data import Dataset
from acdc.runtime.training.signature import Prediction


class _BesideTheStep(Session):
    def _trains(self, step: ir.Model) -> bool:
        return True


class Evaluator:
    """`forward` is compiled with `options.for_evaluation`. Only `sums` needs its loss."""

    def __init__(self, forward: Result, options: Options, engine: Engine) -> None:
        self._kind, self._names = losses.chosen(options), forward.report.loss
        self._y = walk.name(Values(forward.model).target(options.grad[0]))
        self._session = _BesideTheStep(
            forward, provider=engine.provider, threads=engine.threads, custom_ops=engine.custom_ops
        )

    def predict(self, data: Dataset) -> Prediction:
        """For the first rows."""
        rows = np.arange(data.fixed_batch or 2) % data.rows
        try:
            y = self._session.run(data.batch(rows, training=False), [self._y])[self._y]
        except RunError as error:
            rest = f", with {data.made_up}" if data.made_up else ""
            raise Error(
                f"the model cannot run on the first {len(rows)} rows{rest}: {error}"
            ) from error
        return Prediction(self._y, y.shape, y.dtype, len(rows))

    def sums(self, data: Rows, rows: NDArray[Any]) -> NDArray[np.float64]:
        """The summed loss and its divisor, then the number of right classes and theirs."""
        missing = (data.fixed_batch or len(rows)) - len(rows)
        if not missing:
            return self._sums(data, rows)
        # A fixed batch is filled with copies of one row, whose part is then taken out.
        filled = np.pad(rows, (0, missing), "edge")
        copies = self._sums(data, np.full_like(filled, rows[-1]))
        return self._sums(data, filled) - copies * missing / len(filled)

    def _sums(self, data: Rows, rows: NDArray[Any]) -> NDArray[np.float64]:
        feeds, kind, names = data.batch(rows, training=False), self._kind, self._names
        loss, terms = names.get("output", self._y), names.get("terms", "")
        scores = self._y if isinstance(kind, losses.OfClasses) else ""
        outputs = self._session.run(feeds, filter(None, [loss, terms, scores]))
        count, hits = float(outputs.get(terms, len(rows))), (0, 0)
        if isinstance(kind, losses.OfClasses):
            hits = kind.hits(outputs[scores], feeds[names["target"]])
        return np.array([float(outputs[loss]) * count, count, *hits], np.float64)
