"""Running the model for inference on data: a trial before the first step, and validation."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir import walk
from acdc.ir.errors import Error, RunError
from acdc.passes.config.options import Options
from acdc.passes.gradients.selection import Values
from acdc.passes.result import Result
from acdc.passes.training import losses
from acdc.passes.training.objective import posed
from acdc.runtime.engine import Engine
from acdc.runtime.session import Session
from acdc.runtime.training.data import Dataset


class Evaluator:
    """`forward` is compiled with `options.for_evaluation`. Only `sums` needs its loss."""

    def __init__(self, forward: Result, options: Options, engine: Engine) -> None:
        self._kind = None if options.loss is None else losses.chosen(options)
        self._model, self._options = forward.model, options
        self._y = walk.name(Values(forward.model).target(options.grad[0]))
        self._target = forward.report.loss.get("target", "")
        self._loss = forward.report.loss.get("output", self._y)
        self._session = Session(
            forward, provider=engine.provider, threads=engine.threads, custom_ops=engine.custom_ops
        )

    def fit(self, data: Dataset, batch_size: int) -> Options:
        """Check the targets against what the model really gives for the first rows.

        Returns the options, with the axis of the classes settled.
        """
        rows = np.arange(data.fixed_batch or min(batch_size, 2)) % data.rows
        try:
            y = self._session.run(data.batch(rows, training=False), [self._y])[self._y]
        except RunError as error:
            rest = f", with {data.made_up}" if data.made_up else ""
            raise Error(
                f"the model cannot run on the first {len(rows)} rows{rest}: {error}"
            ) from error
        if self._kind is not None and self._kind.has_classes and y.ndim > 2:
            *_, self._kind = posed(self._model.clone(), self._options, data.class_axes(y.shape))
            self._options = replace(self._options, class_axis=self._kind.axis)
        if self._kind is not None:
            data.fit_target(self._kind, y, len(rows), self._y)
        elif y.ndim:
            raise Error(f"{self._y!r} is no scalar, so it is no loss. Give --loss, or --grad.")
        return self._options

    def sums(self, data: Dataset, rows: NDArray[Any]) -> NDArray[np.float64]:
        """The summed loss, the number of correct classes, and the count to divide both by."""
        missing = (data.fixed_batch or len(rows)) - len(rows)
        if not missing:
            return self._sums(data, rows)
        # A fixed batch is filled with copies of one row, whose part is then taken out.
        filled = np.pad(rows, (0, missing), "edge")
        copies = self._sums(data, np.full_like(filled, rows[-1]))
        return self._sums(data, filled) - copies * missing / len(filled)

    def _sums(self, data: Dataset, rows: NDArray[Any]) -> NDArray[np.float64]:
        feeds, kind = data.batch(rows, training=False), self._kind
        has_classes = kind is not None and kind.has_classes
        outputs = self._session.run(feeds, [self._loss, *[self._y] * has_classes])
        count = kind.weight(feeds[self._target]) if kind else len(rows)
        correct = kind.hits(outputs[self._y], feeds[self._target]) if kind and has_classes else 0
        return np.array([float(outputs[self._loss]) * count, correct, count], np.float64)
