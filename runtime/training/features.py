"""Runs the frozen part of a model once over the data, and keeps its results for every epoch."""

import shutil
import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from acdc.ir import interface, walk
from acdc.passes.config.options import Options
from acdc.passes.result import Result, compile_loaded
from acdc.passes.training import frozen
from acdc.runtime.engine import Engine
from acdc.runtime.readers.arrays import Arrays
from acdc.runtime.readers.spool import Spool
from acdc.runtime.session import Session
from acdc.runtime.training.batches import Drawn, Rows
from acdc.runtime.training.original import Original
from acdc.runtime.training.plan import Plan
from acdc.runtime.training.progress import Display

_ROWS_AT_ONCE = 8


class Rest(NamedTuple):
    step: Result
    inputs: list[str]


def split_off(
    original: Original,
    whole: Result,
    options: Options,
    sources: Sequence[Drawn],
    plan: Plan,
    engine: Engine,
) -> Rest | None:
    """The step from the features on, if there is one. The sources then give those."""
    is_plain = options.loss in ("bce", "cross-entropy", "mse") and options.precision != "int8"
    if not sources or not is_plain or whole.report.adapters:
        return None
    if not (names := tuple(frozen.features(original.model, options.grad[0], original.variables))):
        return None

    def compiled(options: Options) -> Result:
        return compile_loaded(original.model.clone(), None, options, plan.pipeline)

    trained = tuple(whole.report.trained)
    step = compiled(replace(options.posed(), cut=names, outputs=options.grad, wrt=trained))
    if (step.report.state, step.report.loss) != (whole.report.state, whole.report.loss):
        return None
    first = compiled(Options(effects=options.effects, strip=options.strip, outputs=names))
    of_the_loss = [step.report.loss["target"], *step.report.batch_inputs.values()]
    extract, data = Extractor(first, of_the_loss, engine), dict.fromkeys(s.data for s in sources)
    if not all(map(extract.suits, data)):
        return None
    with Display(0, sum(rows.rows for rows in data), plan.progress) as display:
        kept = {rows: Features(rows, extract, display.advance) for rows in data}
    for source in sources:
        source.data = kept[source.data]
    step.report.warnings = whole.report.warnings
    return Rest(step, list(names))


class Extractor:
    def __init__(self, first: Result, of_the_loss: Collection[str], engine: Engine) -> None:
        """`of_the_loss` are the inputs that the rest of the step takes as they are."""
        self._frozen = Session(
            first, provider=engine.provider, threads=engine.threads, custom_ops=engine.custom_ops
        )
        self._names = [walk.name(v) for v in first.model.graph.outputs if v.name != interface.DONE]
        self._inputs, self._of_the_loss = (
            set(map(walk.name, first.model.graph.inputs)),
            of_the_loss,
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
        return found | {name: feeds[name] for name in self._of_the_loss}


class Features:
    """Stands for `data`, with what the extractor makes of each row in the place of the inputs."""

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
