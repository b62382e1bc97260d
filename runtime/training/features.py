"""Runs the frozen part of a model once over the data, and keeps its results for every epoch."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import interface, walk
from acdc.passes.config.options import Options
from acdc.passes.result import Result
from acdc.passes.training import frozen
from acdc.passes.training.losses import Loss
from acdc.runtime.engine import Engine
from acdc.runtime.readers.arrays import Arrays
from acdc.runtime.readers.spool import Spool
from acdc.runtime.session import Session
from acdc.runtime.training.batches import Drawn, Rows
from acdc.runtime.training.progress import Display
from acdc.runtime.training.task import Task

_ROWS_AT_ONCE = 8


def split_off(task: Task, sources: Sequence[Drawn], engine: Engine, shown: bool) -> tuple[str, ...]:
    """Precomputes the frozen layers' features, if that pays, and returns their names.

    The sources then give those features in place of the model's inputs.
    """
    options, prepared, loss = task.options, task.prepared, task.options.loss
    if not sources or not isinstance(loss, Loss) or loss.compares_rows or prepared.added.adapters:
        return ()
    (y,) = options.gradient.grad
    if not (names := tuple(frozen.features(task.model, y, task.trainable))):
        return ()
    first = Options(effects=options.effects, strip=options.strip, outputs=names)
    extract = Extractor(prepared.compile(task.model.clone(), first), task.model, engine)
    data = dict.fromkeys(source.data for source in sources)
    if not all(map(extract.suits, data)):
        return ()
    with Display(0, sum(rows.rows for rows in data), shown) as display:
        kept = {rows: Features(rows, extract, display.advance) for rows in data}
    for source in sources:
        source.data = kept[source.data]
    return names


class Extractor:
    def __init__(self, first: Result, whole: ir.Model, engine: Engine) -> None:
        self._frozen = Session(
            first, provider=engine.provider, threads=engine.threads, custom_ops=engine.custom_ops
        )
        self._names = [walk.name(v) for v in first.model.graph.outputs if v.name != interface.DONE]
        self._inputs, self._of_the_model = (
            set(map(walk.name, model.graph.inputs)) for model in (first.model, whole)
        )

    def suits(self, data: Rows) -> bool:
        """Whether a row has the same features in any batch, and whether all fit on disk."""
        size = data.fixed_batch or 3
        mixed, alone = (self(data, np.arange(size) * step % data.rows) for step in (1, 0))
        if any(x.shape[:1] != (size,) or x.shape != alone[n].shape for n, x in mixed.items()):
            return False
        tolerance = {name: 1e-4 * np.abs(alone[name]).max(initial=0) for name in self._names}
        are_own = all(np.allclose(mixed[n][0], alone[n][0], 0, tolerance[n]) for n in self._names)
        needed = sum(x[0].nbytes for x in mixed.values()) * data.rows
        return are_own and needed < shutil.disk_usage(tempfile.gettempdir()).free / 2

    def __call__(self, data: Rows, rows: NDArray[Any]) -> Arrays:
        feeds = data.batch(rows, training=True)
        found = self._frozen.run({name: x for name, x in feeds.items() if name in self._inputs})
        return found | {name: x for name, x in feeds.items() if name not in self._of_the_model}


class Features:
    """Rows like those of `data`, with precomputed features in place of the inputs."""

    def __init__(self, data: Rows, extract: Extractor, advance: Callable[[int], object]) -> None:
        self.rows, self.fixed_batch, self.lengths = data.rows, data.fixed_batch, data.lengths
        self._data, self._items = data, Spool[Arrays]()
        order = (
            np.arange(data.rows) if data.lengths is None else data.lengths.argsort(kind="stable")
        )
        self._places, size = order.argsort(), data.fixed_batch or _ROWS_AT_ONCE
        for start in range(0, data.rows, size):
            rows = order[start : start + size]
            found = extract(data, np.resize(rows, data.fixed_batch or len(rows)))
            for index in range(len(rows)):
                self._items.append({name: array[index] for name, array in found.items()})
            advance(len(rows))

    def digest(self) -> str:
        return self._data.digest()

    def batch(self, rows: NDArray[Any], training: bool) -> Arrays:
        items = [self._items[place] for place in self._places[rows]]
        return {name: np.stack([item[name] for item in items]) for name in items[0]}
