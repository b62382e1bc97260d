"""An objective owns a task: its columns, its loss, its head, and what `config.json` says of it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.exporters import MASK
from acdc.passes.training.loss_pass import SAMPLE_WEIGHT
from acdc.passes.training.losses import CrossEntropy, Loss, Traced
from acdc.runtime.folders.description import Kind
from acdc.runtime.objectives import embeddings
from acdc.runtime.objectives.task_spec import TaskSpec
from acdc.runtime.readers import DataKind, DataPaths, Examples, images, numbers
from acdc.runtime.readers.columns import Row, Table
from acdc.runtime.readers.examples import TARGET, Arrays
from acdc.runtime.readers.labels import Labels
from acdc.runtime.readers.tokens import Tokens

MEANINGFUL = re.compile(
    r"(gold_)?labels?|is_duplicate|weight|reward|context|history|system(_prompt)?|tools|choices"
    r"|options|chosen|rejected|(hard_)?neg(ative)?s?(_\d+)?|pos(itive)?s?|answers|messages"
    r"|query|question[12]?|passage|(sentence|text)_?[2b]|hypothesis"
)
"""The names of columns that would change what a row means."""
BY_ROW, BY_TOKEN = "ForSequenceClassification", "ForTokenClassification"
_PROBLEMS = {"Softmax": "single_label_classification", "Sigmoid": "multi_label_classification"}
_TASK_IN_A_NAME = re.compile(r"(For[A-Z]\w+|LMHeadModel|(Encoder)?Model)$")


class Head(NamedTuple):
    size: int
    classes: tuple[str, ...] = ()
    pooling: str | None = None


class Objective:
    """A training task: which models and columns it is for, and what a row becomes."""

    task: str
    """What the model learns to do."""
    needs: str = ""
    """Names the columns that it needs, for a message."""
    kinds: tuple[Kind, ...] = ()
    """The kinds of model that it trains without a new head."""
    architecture: str | None = None
    """How transformers ends the name of a model with such a head, if it can train a new one."""
    usual_loss: type[Loss] | None = CrossEntropy
    other_losses: tuple[type[Loss], ...] = ()
    optional: tuple[str, ...] = ()
    """The columns that it reads where a row has them."""
    batch_size: int = 32

    def __init__(self, spec: TaskSpec) -> None:
        self.spec, self.request = spec, spec.request
        self.loss: Loss | Traced | None = None
        self.head: Head | None = None

    def suits(self) -> bool:
        """Whether this objective is for the model."""
        return bool(self.architecture) if self.spec.head else self.spec.model.kind in self.kinds

    def fits(self, table: Table) -> bool:
        """Whether this objective is for the table's columns."""
        return True

    def take(self, table: Table) -> None:
        """Assigns the table's columns to their roles."""
        raise NotImplementedError

    def read_row(self, tokens: Tokens, row: Row) -> None:
        raise NotImplementedError

    def reads(self, row: Row, column: str) -> bool:
        """Whether the optional `column` has a use in this row."""
        return True

    def minds(self, row: Row, column: str) -> bool:
        """Whether ignoring the row's cell in `column` would change what the row means."""
        return bool(MEANINGFUL.fullmatch(column))

    def read_text(self, tokens: Tokens, path: Path) -> None:
        raise Error("plain text is for a model that predicts the next token, and this is none.")

    def read(self, paths: DataPaths) -> Examples:
        """Reads and checks every row, and returns the examples, which stay on disk."""
        if paths.kind == DataKind.IMAGES:
            return images.read(paths, self.request)
        if not self.request.takes_tokens:
            examples = numbers.read(paths, self.request)
            self.request = replace(self.request, features=examples.features)
            return examples
        sentences = self.spec.model.sentences
        tokens = Tokens(self.request, sentences.max_length if sentences else None)
        if paths.kind == DataKind.TEXT:
            for path in paths.members:
                self.read_text(tokens, path)
        else:
            self._read_table(tokens, Table(paths, self.request.columns))
        if MASK not in self.request.inputs and self.spec.model.kind != Kind.NEXT_TOKEN:
            tokens.examples.remarks[
                "The model takes no attention_mask, so it sees the padding."
            ] = 1
        return tokens.examples

    def settle(self, data: Examples | Arrays | None) -> None:
        """Chooses the loss and the head for the training data, which is None for an iterable."""
        self.loss = self.chosen_loss(self.usual_loss)

    def chosen_loss(self, usual: type[Loss] | None, **implied: Any) -> Loss | Traced | None:
        asked, known = self.spec.loss, (*filter(None, [self.usual_loss]), *self.other_losses)
        if asked.kind is not None and not issubclass(asked.kind, known):
            raise Error(f"such data is for --loss {known[0]().name}, not {asked.loss}.")
        takes = (asked.kind or usual or Loss).__dataclass_fields__
        return asked.make(usual, **{name: x for name, x in implied.items() if name in takes})

    def prediction(self, op: Builder, y: Expr) -> Expr:
        """Builds the loss's input from the output `y`. The trained model will lack these ops."""
        return embeddings.embedding(op, y, self.spec) if self.embeds else y

    @property
    def embeds(self) -> bool:
        return isinstance(self.loss, Loss) and self.loss.compares_rows and not self.head

    @property
    def pooling(self) -> str | None:
        """How embeddings are pooled, if the flags or the folder say so."""
        return self.spec.declared_pooling if self.embeds else None

    def numbered(self, arrays: Arrays) -> Arrays:
        """The arrays, with the names of a new head's classes replaced by their indices."""
        words = arrays.get(TARGET)
        if not (self.head and self.head.classes) or words is None or words.dtype.kind != "U":
            return arrays
        return arrays | {TARGET: Labels.of(words).numbered(self.classes, None).reshape(words.shape)}

    def targets(self, examples: Examples, classes: int | None) -> NDArray[Any] | None:
        """The loss's target for each label. `classes` is their number, once a run has shown it."""
        return None

    def batch(self, examples: Examples, rows: Sequence[int]) -> Arrays:
        named = examples.arrays(rows)
        # One row may hold several texts, each of which is a row for the model.
        each = np.repeat(rows, len(next(iter(named.values()))) // len(rows))
        if examples.weights:
            named[SAMPLE_WEIGHT] = np.frombuffer(examples.weights)[each]
        if (target := self.target(examples, each, named)) is not None:
            named[TARGET] = target
        return named

    def target(self, examples: Examples, rows: NDArray[Any], batch: Arrays) -> NDArray[Any] | None:
        """The loss's target for a batch, or None if its sequences hold one already."""
        return None if examples.targets is None else examples.targets[rows]

    def marks(self, batch: Arrays) -> dict[int, str]:
        """For the plan: the first row's tokens that the loss counts, each with its target."""
        return {}

    def label(self, batch: Arrays) -> str | None:
        """For the plan: the target of the first row as a whole, as text."""
        return None

    @property
    def classes(self) -> Sequence[str]:
        return self.head.classes if self.head else self.spec.model.classes

    def class_name(self, number: int) -> str:
        return self.classes[number] if 0 <= number < len(self.classes) else str(number)

    @property
    def problem_type(self) -> str | None:
        """transformers' `problem_type`, where `config.json` needs to give one."""
        loss, is_needed = self.loss, self.head or self.spec.model.problem_type
        if not (is_needed and self.architecture == BY_ROW and isinstance(loss, Loss)):
            return None
        return None if loss.compares_rows else _PROBLEMS.get(loss.squashing or "", "regression")

    def config(self) -> dict[str, Any]:
        """The changes to `config.json`. A key whose value is None is removed."""
        changes: dict[str, Any] = {"problem_type": self.problem_type} if self.problem_type else {}
        if self.head is None:
            return changes
        labels = self.head.classes or [f"LABEL_{number}" for number in range(self.head.size)]
        if (old := self.spec.model.config.get("architectures")) and self.architecture:
            task = self.architecture if self.request.takes_tokens else "ForImageClassification"
            changes["architectures"] = [_TASK_IN_A_NAME.sub("", old[0]) + task]
        return changes | {
            **dict.fromkeys(("num_labels", "_num_labels")),
            "problem_type": self.problem_type,
            "id2label": dict(enumerate(labels)),
            "label2id": {name: number for number, name in enumerate(labels)},
        }

    def _read_table(self, tokens: Tokens, table: Table) -> None:
        self.take(table)
        table.take("weight", optional=True)
        table.check = self._refuse_what_is_left
        tokens.read_table(table, self.read_row)
        left = table.unused()
        read = [name for name in left if name in self.optional and name not in table.ignored]
        tokens.examples.columns = table.columns | {name: name for name in read}
        tokens.examples.unused = [name for name in left if name not in read]

    def _refuse_what_is_left(self, row: Row) -> None:
        for column in row.record.cells:
            is_optional = column in self.optional and self.reads(row, column)
            is_read = is_optional or column in row.columns.values()
            if not is_read and row.optional(column) is not None and self.minds(row, column):
                raise Error(
                    f"{column!r} would change what the row means, and learning to {self.task} has "
                    f"no use for it. Give it a role with --column, or --column ignore={column}."
                )
