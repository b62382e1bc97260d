"""`--data`: the user's examples, read as for training, as batches for a model's inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import exporters, walk
from acdc.ir.errors import Error, did_you_mean, in_file, some
from acdc.runtime import feeds, objectives
from acdc.runtime.folders.description import Description
from acdc.runtime.folders.folder import Folder
from acdc.runtime.judge.recipes import batch_axes
from acdc.runtime.objectives.task_spec import Reading, TaskSpec
from acdc.runtime.objectives.unlabelled import Unlabelled
from acdc.runtime.readers import DataKind, DataPaths, arrays
from acdc.runtime.readers.examples import TARGET

Batch = dict[str, Any]

_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 8, 1024
_BYTES_AT_ONCE = 1 << 21
_MOST_BATCHES = 512
_LABELS = (TARGET, "labels", "label", "sample_weight")
"""The arrays of labels, which are ignored so that the data for training serves as it is."""


@dataclass
class RealData:
    source: DataPaths | Mapping[str, Any]
    model: Path | None = None
    """The model's path, beside which its tokenizer or its image settings may lie."""
    processor: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list, init=False)
    _count: int = field(default=0, init=False)

    @property
    def _name(self) -> str:
        return "the data" if isinstance(self.source, Mapping) else str(self.source)

    def label(self, rows: Sequence[int]) -> str:
        listed = ", ".join(str(row + 1) for row in dict.fromkeys(rows))
        return f"example{'s' * (len(set(rows)) > 1)} {listed} of {self._name}"

    def summary(self, rows: int) -> str:
        share = f"{rows:,} of the " if rows < self._count else ""
        return f"{share}{self._count:,} example{'s' * (self._count > 1)} of {self._name}"

    def batches(self, model: ir.Model, least: int = 1) -> Iterator[tuple[list[int], Batch]]:
        """Yields batches with their rows: the likeliest to matter, then the rest at random.

        Where there are few rows, batches are so small that they number at `least` so many.
        """
        graph = model.graph
        declared = {walk.name(value): value for value in graph.inputs}
        fed = [value for value in graph.inputs if not value.is_initializer()]
        paths, axes = DataPaths.of(self.source), batch_axes(fed)
        with in_file(paths):
            if paths is not None and paths.kind != DataKind.ARRAYS:
                first, size, collate = self._examples(paths, model)
            elif self.processor or self.columns:
                raise Error("--processor and --column are for texts, tables and images.")
            else:
                first, size, collate = self._arrays(declared, axes)
        batches = (v.shape[axes[walk.name(v)]] for v in fed if v.shape and len(v.shape) > 1)
        fixed = [n for n in batches if isinstance(n, int) and n > 0]
        size = min(fixed, default=min(size, max(self._count // least, 1))) if size else 1
        ranks = {value.name: len(value.shape or ()) for value in fed}
        config = Folder.of(self.model).config if self.model and exporters.POSITIONS in ranks else {}
        order = list(dict.fromkeys([*first, *np.random.default_rng(0).permutation(self._count)]))
        for start in range(0, len(order), size)[:_MOST_BATCHES]:
            rows = sorted(map(int, order[start : start + size]))
            rows = np.resize(rows, size).tolist() if fixed else rows
            with in_file(paths):
                batch = collate(rows)
                found = exporters.from_tokens(batch, config).items()
                batch = {name: x for name, x in found if ranks.get(name) == 2} | batch
                batch = {name: x for name, x in batch.items() if name in declared}
                yield rows, feeds.checked(batch, declared)

    def _examples(
        self, paths: DataPaths, model: ir.Model
    ) -> tuple[list[int], int, Callable[[Sequence[int]], Batch]]:
        folder = None if self.model is None else Folder.of(self.model)
        described = Description(model, walk.name(model.graph.outputs[0]), folder)
        reading = Reading(processor=self.processor, columns=self.columns)
        examples = objectives.read(Unlabelled(TaskSpec(described, reading)), paths)
        self._count = examples.rows
        self.warnings = [f"{paths.name}: {warning}" for warning in examples.warnings()]
        longest, size = int(np.argmax(examples.lengths)), _ROWS_AT_ONCE
        if length := examples.lengths[longest]:
            size = min(size, max(_TOKENS_AT_ONCE // length, 2))

        def collate(rows: Sequence[int]) -> Batch:
            return {name: x for name, x in examples.arrays(rows).items() if name != TARGET}

        return [longest, *examples.extremes], size, collate

    def _arrays(
        self, declared: Mapping[str, ir.Value], batch_axes: Mapping[str, int]
    ) -> tuple[list[int], int, Callable[[Sequence[int]], Batch]]:
        """Reads arrays. One with an axis more than its input holds that input for each example."""
        found = arrays.read(self.source)
        for name in found.keys() - declared.keys() - set(_LABELS):
            hint = did_you_mean(name, declared) or f" Its inputs are {some(declared)}."
            raise Error(f"the array {name!r} is no input of the model.{hint}")
        found = {name: x for name, x in found.items() if name in declared}
        ranks = {
            n: x.ndim if (s := declared[n].shape) is None else len(s) for n, x in found.items()
        }
        whole = {name for name, x in found.items() if x.ndim > ranks[name]}
        axes = {n: 0 if n in whole else batch_axes.get(n, 0) for n, x in found.items() if x.ndim}
        are_at_odds = len({found[name].shape[axis] for name, axis in axes.items()}) > 1
        if are_at_odds and len({len(found[name]) for name in axes}) == 1:  # the rows come first
            found |= {name: np.moveaxis(found[name], 0, axis) for name, axis in axes.items()}
        counts = {name: found[name].shape[axis] for name, axis in axes.items()}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
            raise Error(f"each array needs one row for each example, but {listed}.")
        self._count = max(counts.values(), default=int(bool(found)))
        if not self._count:
            raise Error(f"it has no rows for any of the inputs {some(declared)}.")
        each = sum(x.nbytes for x in found.values()) // self._count

        def collate(rows: Sequence[int]) -> Batch:
            return found | {
                name: np.asarray(found[name].take(rows[0] if name in whole else rows, axis))
                for name, axis in axes.items()
            }

        return [], 0 if whole else min(_ROWS_AT_ONCE, _BYTES_AT_ONCE // (each + 1) + 1), collate
