"""Any number of labels for each row, each of which is a question of its own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error
from acdc.passes.training.losses import BinaryCrossEntropy
from acdc.runtime.folders.description import Kind
from acdc.runtime.objectives.labelled import SEPARATORS, take_texts, texts_of
from acdc.runtime.objectives.objective import BY_ROW, Head, Objective
from acdc.runtime.readers import Examples
from acdc.runtime.readers.columns import Row, Table
from acdc.runtime.readers.examples import TARGET, Arrays
from acdc.runtime.readers.tokens import BOUNDS, Tokens

_PROBLEM = "multi_label_classification"
_TRUTHS = dict.fromkeys(("0", "0.0", "false"), False) | dict.fromkeys(("1", "1.0", "true"), True)


class SeveralLabels(Objective):
    task = "predict several labels"
    needs = "text and a list of labels"
    kinds = (Kind.CLASSIFIER, Kind.UNKNOWN)
    architecture = BY_ROW
    usual_loss = BinaryCrossEntropy

    def fits(self, table: Table) -> bool:
        is_declared = self.spec.model.problem_type == _PROBLEM and not self.spec.head
        is_list = isinstance(table.first_cell("label"), list) or table.first.get("labels") == []
        is_asked = self.spec.loss.kind is not None and self.spec.loss.kind.squashing == "Sigmoid"
        are_words = is_asked and not _is_number(table.first_cell("label"))
        return is_list or bool(_flags(table)) or ((is_declared or are_words) and table.has("label"))

    def take(self, table: Table) -> None:
        if self.spec.model.problem_type not in (None, _PROBLEM) and not self.spec.head:
            raise Error(
                f"its labels are lists, but the model is for {self.spec.model.problem_type}. "
                "Give --head auto."
            )
        self._lengths, self._flags = set[int](), _flags(table)
        table.columns |= {f"label {name}": name for name in self._flags}
        table.take(*["label"] * (not self._flags))
        take_texts(table)
        if not self._flags:
            table.columns["labels"] = table.columns.pop("label")

    def read_row(self, tokens: Tokens, row: Row) -> None:
        labels = tokens.examples.labels
        start = len(labels.codes)
        for label in filter(None, (str(one).strip() for one in self._listed(row))):
            labels.add(label, row.place)
        self._lengths.add(len(labels.codes) - start)
        bounds = np.array([start, len(labels.codes)])
        tokens.add([tokens.encoded(*texts_of(row)) | {BOUNDS: bounds}], row)

    def _listed(self, row: Row) -> list[Any]:
        for name in (name for name in self._flags if _truth(row.cell(name)) is None):
            raise Error(f"{name!r} is a class, so it must be 0 or 1, not {row.cell(name)!r}.")
        if self._flags:
            return [name for name in self._flags if _truth(row.cell(name))]
        cell = [] if row.optional(column := row.columns["labels"]) is None else row.parsed(column)
        return cell if isinstance(cell, list) else SEPARATORS.split(str(cell))

    def settle(self, data: Examples | Arrays | None) -> None:
        assert isinstance(data, Examples)
        super().settle(data)
        # Lists of one length with numbers from 0 to 1 have a place for each class.
        is_even = len(self._lengths) == 1 and min(self._lengths) > 1
        self._is_dense = is_even and data.labels.are_shares
        if head := self.spec.head:
            count = None if isinstance(head, str) else head
            classes = [] if self._is_dense else data.labels.classes(count)
            size = len(classes) or min(self._lengths)
            self.head = Head(size, tuple(classes), self.spec.declared_pooling or "mean")

    def targets(self, examples: Examples, classes: int | None) -> NDArray[Any]:
        self._count = classes or 1
        if not self._is_dense:
            return examples.labels.numbered(self.classes, classes)
        if classes and self._lengths != {classes}:
            raise Error(f"the model has {classes} classes, and a row {max(self._lengths)} numbers.")
        return examples.labels.values()

    def target(self, examples: Examples, rows: NDArray[Any], batch: Arrays) -> NDArray[Any]:
        assert examples.targets is not None
        listed = [examples.targets[start:end] for start, end in batch[BOUNDS]]
        if self._is_dense:
            return np.array(listed)
        return np.array([np.isin(np.arange(self._count), classes) for classes in listed])

    def label(self, batch: Arrays) -> str:
        return (
            ", ".join(map(self.class_name, np.flatnonzero(batch[TARGET][0] > 0.5).tolist()))
            or "none"
        )

    @property
    def problem_type(self) -> str:
        return _PROBLEM


def _flags(table: Table) -> list[str]:
    """The columns of 0 and 1 that each stand for a class, in a table without a label column."""
    found = [name for name in table.others() if _truth(table.first[name]) is not None]
    return found if len(found) > 1 and not table.has("label") else []


def _truth(cell: Any) -> bool | None:
    return _TRUTHS.get(str(cell).strip().lower())


def _is_number(cell: Any) -> bool:
    return _truth(cell) is not None or str(cell).replace(",", "").replace(".", "").isdigit()
