"""The rows of a file, ready to be put together into batches."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from acdc.ir.errors import Error
from acdc.runtime.readers.columns import Row
from acdc.runtime.readers.labels import Labels
from acdc.runtime.readers.spool import Spool

TARGET = "target"
Arrays = dict[str, NDArray[Any]]


class Examples:
    def __init__(self, collate: Callable[[Sequence[Any]], Arrays]) -> None:
        """`collate` makes a batch of some items. That batch's `target` goes to the loss."""
        self._collate = collate
        self.labels = Labels()
        self.targets: NDArray[Any] | None = None
        """For each of the labels, what the loss is given."""
        self.lengths = array("q")
        self.weights = array("d")
        self.columns: dict[str, str] = {}
        """The column that was taken for each role."""
        self.unused: list[str] = []
        """The columns without a role."""
        self.features: list[str] = []
        """The columns of a table that fill a model's one input."""
        self.remarks: Counter[str] = Counter()
        """Sentences about rows, with `{}` for their number."""
        self.extremes: list[int] = []
        """The rows that are the likeliest not to fit the model."""
        self._items: Spool[Any] = Spool()
        self._digest = hashlib.sha256()

    @property
    def rows(self) -> int:
        return len(self._items)

    def add(self, item: Any, content: bytes, length: int = 0, row: Row | None = None) -> None:
        """Adds an example. `content` goes into the digest, and `row` has the label and weight."""
        self._items.append(item)
        self._digest.update(hashlib.sha256(content).digest())
        self.lengths.append(length)
        if row is None:
            return
        self.labels.declare(row.class_names)
        if "label" in row.columns:
            self.labels.add(row.label(), row.place)
        if "weight" in row.columns:
            if (weight := row.number(row.columns["weight"])) < 0:
                raise Error("its weight is below zero.")
            self.weights.append(weight)

    def arrays(self, rows: Sequence[int]) -> Arrays:
        return self._collate([self._items[row] for row in rows])

    def digest(self) -> str:
        whole = self._digest.copy()
        whole.update(self.labels.identity() + self.weights.tobytes())
        return whole.hexdigest()

    def warnings(self) -> list[str]:
        return [
            text.replace("{}", f"{count:,}", 1) for text, count in self.remarks.items() if count
        ]
