"""The batches of a run: which rows train and which judge, and how many steps they make."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error
from acdc.passes.training.losses import Loss
from acdc.runtime.readers.arrays import Arrays, Data
from acdc.runtime.replicas.world import World
from acdc.runtime.training import randomness
from acdc.runtime.training.batches import Batches, Drawn, Iterated, Rows, first_rows
from acdc.runtime.training.settings import Settings
from acdc.runtime.training.task import Task

_TOKENS_JUDGED = 512
_ONE_ROW = (
    " A language model reads a .txt file as running text. For a row on each line, give JSON Lines "
    'such as {"text": "..."}.'
)


class Loaders:
    def __init__(
        self, task: Task, validation: Data | float | None, settings: Settings, world: World
    ) -> None:
        self._settings, self.warnings = settings, list[str]()
        source, sample, loss = task.training, task.sample, task.options.loss
        self._sample, self._size = sample, self._batch_size(task, sample.fixed_batch, world)
        is_language = loss is not None and loss.predicts_next_token
        self._ranks, self._counts_tokens = world.size, is_language and not sample.fixed_batch
        if isinstance(loss, Loss) and loss.compares_rows and world.size > 1:
            self.warnings.append(
                "Each replica compares only the rows of its own slice, so the loss is lower than "
                f"in one process. For as many negatives, multiply --batch-size by {world.size}."
            )
        self.identity: dict[str, Any] = {"data": None, "validation": 0, "batch_size": self._size}
        self.training: Batches
        self.held_out: Batches | None = None
        if isinstance(source, Iterated):
            if settings.batch_size or isinstance(validation, int | float):
                raise Error(
                    "an iterable makes its own batches, so it takes no batch_size, and needs other "
                    "data as its validation."
                )
            self.training = source
        else:
            self.training = self._draw(source, validation)
        if validation is not None and not isinstance(validation, int | float):
            apart = task.validation(validation)
            self.identity["validation"] = None if isinstance(apart, Iterated) else apart.digest()
            self.held_out = (
                apart if isinstance(apart, Iterated) else self._judged(apart, np.arange(apart.rows))
            )
        self.steps = (
            None if self.training.count is None else self.training.count * settings.schedule.epochs
        )
        self.updates = self._count_updates(task.options.update.accumulate)

    @property
    def drawn(self) -> list[Drawn]:
        """The training and validation batches, or nothing if either comes from an iterable."""
        both = list(filter(None, (self.training, self.held_out)))
        found = [one for one in both if isinstance(one, Drawn)]
        return found if len(found) == len(both) else []

    @property
    def summary(self) -> str:
        def counted(batches: Batches) -> str:
            return f"{len(batches.rows):,}" if isinstance(batches, Drawn) else "batches"

        held_out = "" if self.held_out is None else f", {counted(self.held_out)} to validate"
        steps = "" if self.steps is None else f"; {self.steps:,} step{'s' * (self.steps != 1)}"
        size = f" in batches of {self._size}" * isinstance(self.training, Drawn)
        return f"{counted(self.training)} to train on{held_out}{steps}{size}"

    def first_rows(self) -> Arrays:
        """Returns the feeds of a small batch, the same in every run."""
        data = self.training.data if isinstance(self.training, Drawn) else self._sample
        return first_rows(data)[0]

    def largest_batch(self) -> Arrays:
        """One replica's share of a batch of the longest rows, or else an iterable's first batch."""
        if not isinstance(self.training, Drawn):
            return self._sample.batch(np.arange(self._sample.rows), training=False)
        data, rows = self.training.data, self.training.rows
        longest = rows[0 if data.lengths is None else data.lengths[rows].argmax()]
        count = data.fixed_batch or -(-min(self._size, len(rows)) // self._ranks)
        return data.batch(np.full(count, longest), training=False)

    def _batch_size(self, task: Task, fixed: int | None, world: World) -> int:
        whole = fixed and fixed * world.size
        if whole and self._settings.batch_size not in (None, whole):
            raise Error(
                f"an input takes batches of exactly {fixed}. Leave --batch-size out, and use "
                "--accumulate."
            )
        return int(whole or self._settings.batch_size or task.objective.batch_size)

    def _draw(self, source: Rows, validation: object) -> Drawn:
        rows, self.identity["data"] = np.arange(source.rows), source.digest()
        if isinstance(validation, int | float):
            count = round(validation * source.rows) if 0 < validation < 1 else 0
            if not 0 < count < source.rows:
                raise Error(
                    f"--validation {validation} must be a fraction that leaves some of the "
                    f"{source.rows} rows on either side." + _ONE_ROW * (source.rows == 1)
                )
            rows, rest = randomness.split(self._settings.seed, source.rows, count)
            self.held_out, self.identity["validation"] = self._judged(source, rest), count
        if source.fixed_batch and (left := len(rows) % self._size):
            self.warnings.append(
                f"The model's batch size is fixed, so each epoch skips {left} rows."
            )
        return Drawn(source, rows, self._size, self._settings.seed)

    def _judged(self, source: Rows, rows: NDArray[Any]) -> Drawn:
        """Returns the validation batches. A language model's are sized by their tokens."""
        if not self._counts_tokens:
            return Drawn(source, rows, self._size, None)
        longest = _TOKENS_JUDGED if source.lengths is None else source.lengths[rows].max()
        return Drawn(source, rows, self._ranks * max(_TOKENS_JUDGED // longest, 1), None)

    def _count_updates(self, accumulate: int) -> int:
        if self.steps is None:
            if self._settings.schedule.schedule != "constant":
                raise Error("a schedule needs the number of batches, and the data has no len().")
            return 0
        updates, unused = divmod(self.steps, accumulate)
        if not updates:
            given = (
                f"{len(self.training.rows)} rows make"
                if isinstance(self.training, Drawn)
                else "the data has"
            )
            raise Error(
                f"{given} {self.steps} batches of {self._size} in all, which is too few "
                "for one update."
            )
        if unused:
            self.warnings.append(f"The last {unused} batches are too few for an update.")
        return updates
