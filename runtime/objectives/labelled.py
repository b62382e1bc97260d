"""A label for each row: its class, or a number."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error
from acdc.passes.training.losses import CrossEntropy, Loss, MeanSquaredError, Traced
from acdc.runtime.folders.description import Kind
from acdc.runtime.objectives.objective import BY_ROW, Head, Objective
from acdc.runtime.readers import Examples
from acdc.runtime.readers.columns import Row, Table
from acdc.runtime.readers.examples import TARGET, Arrays
from acdc.runtime.readers.tokens import Tokens

SEPARATORS = re.compile("[,;|]")
SECOND_TEXTS = ("text", "sentence")
"""The columns that hold the document where they stand beside a query."""


class Labelled(Objective):
    task = "predict a label"
    needs = "text and label"
    kinds: tuple[Kind, ...] = (Kind.CLASSIFIER, Kind.SCORER, Kind.UNKNOWN)
    architecture = BY_ROW
    other_losses = (Loss,)

    def suits(self) -> bool:
        asked = self.spec.loss
        compares = isinstance(asked.loss, Traced) or (asked.kind and asked.kind.compares_rows)
        return super().suits() or bool(compares)

    def fits(self, table: Table) -> bool:
        return table.has("label")

    def take(self, table: Table) -> None:
        table.take("label")
        take_texts(table)

    def read_row(self, tokens: Tokens, row: Row) -> None:
        tokens.add([tokens.encoded(*texts_of(row))], row)

    def settle(self, data: Examples | Arrays | None) -> None:
        assert isinstance(data, Examples)
        spec, labels = self.spec, data.labels
        self.loss = loss = self.chosen_loss(self._usual())
        if isinstance(loss, CrossEntropy) and labels.are_measures:
            raise Error("its labels are not whole numbers. To predict a number, give --loss mse.")
        if not spec.loss.loss and (joined := _joined(labels.names)):
            raise Error(
                f"{joined!r} seems to be several labels. Give --loss bce to learn each of them, or "
                "--loss cross-entropy if that is the name of one class."
            )
        is_traced = not isinstance(loss, Loss)
        self._has_classes = not labels.are_measures if is_traced else _takes_classes(loss)
        if spec.head:
            count = None if isinstance(spec.head, str) else spec.head
            classes = labels.classes(count) if self._has_classes else []
            size = len(classes) or count or 1
            self.head = Head(size, tuple(classes), spec.declared_pooling or "mean")

    def targets(self, examples: Examples, classes: int | None) -> NDArray[Any]:
        labels = examples.labels
        if not self._has_classes:
            return labels.values()
        if isinstance(self.loss, Loss) and self.loss.compares_rows:
            return np.array(labels.codes)
        if classes == 1:
            raise Error("the model gives one number for each row. Give --loss mse, or bce.")
        return labels.numbered(self.classes, classes)

    def label(self, batch: Arrays) -> str:
        wanted = batch[TARGET].flat[0]
        return self.class_name(int(wanted)) if self._has_classes else f"{wanted:g}"

    def _usual(self) -> type[Loss]:
        is_regressor = self.spec.model.problem_type == "regression" and not self.spec.head
        return MeanSquaredError if is_regressor else CrossEntropy


def take_texts(table: Table) -> None:
    """Takes the column of the text, or the two columns that the model reads together."""
    is_query = {"query", "question"} & table.first.keys() or table.is_given("anchor")
    if is_query and not table.is_given("text") and table.has("positive", also=SECOND_TEXTS):
        table.take("anchor")
        table.take("positive", also=SECOND_TEXTS)
        return
    if not table.is_given("text") and {"anchor", "positive"} <= table.first.keys():
        table.take("anchor", "positive")
        return
    table.take("text2", optional=True)
    table.take_text("text")


def texts_of(row: Row) -> list[str]:
    return [
        row.text(role) for role in ("text", "text2", "anchor", "positive") if role in row.columns
    ]


def _joined(names: list[str]) -> str | None:
    """A label that is a list of parts, of which one is a label by itself too."""
    parts = {name: [part.strip() for part in SEPARATORS.split(name)] for name in names}
    lists = (name for name in names if len(parts[name]) > 1)
    return next((name for name in lists if not parts.keys().isdisjoint(parts[name])), None)


def _takes_classes(loss: Any) -> bool:
    return loss.target_type is not None
