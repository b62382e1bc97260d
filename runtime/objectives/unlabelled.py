"""Rows that only serve as a model's inputs: for a check, or for a teacher."""

from dataclasses import replace
from pathlib import Path

from acdc.ir.exporters import TOKENS
from acdc.runtime.folders.description import Kind
from acdc.runtime.objectives.labelled import take_texts, texts_of
from acdc.runtime.objectives.next_token import NextToken
from acdc.runtime.objectives.objective import Objective
from acdc.runtime.objectives.pairs import Pairs, documents
from acdc.runtime.objectives.task_spec import TaskSpec
from acdc.runtime.objectives.translation import Translation
from acdc.runtime.readers.columns import Row, Table
from acdc.runtime.readers.tokens import Tokens


class Unlabelled(Objective):
    """Reads the inputs that any other objective reads, without the labels."""

    task = "run on texts"

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(spec)
        self.request = replace(self.request, needs_labels=False)
        self._own: Objective | None = None

    def take(self, table: Table) -> None:
        kind = Kind.CLASSIFIER if self.spec.head else self.spec.model.kind
        continues = kind == Kind.NEXT_TOKEN or (
            TOKENS in self.request.inputs and table.has("messages")
        )
        self._own, self._is_joined = None, kind != Kind.ENCODER
        if table.is_given("label"):
            table.take("label")
        if continues or (kind == Kind.TRANSLATOR and table.has("completion")):
            self._own = (NextToken if continues else Translation)(self.spec)
            self._own.take(table)
        elif isinstance(table.first_cell("tokens"), list):
            table.take("tokens")
        elif not self._is_joined and table.has("anchor", "positive"):
            Pairs(self.spec).take(table)
        elif kind == Kind.SPANS:
            table.take("question", "context")
        elif kind == Kind.TRANSLATOR and table.has("prompt"):
            table.take("prompt")
        else:
            table.take("label", optional=True)
            take_texts(table)
        if "label" in table.columns:
            table.columns["unused"] = table.columns.pop("label")

    def minds(self, row: Row, column: str) -> bool:
        return False

    def read_row(self, tokens: Tokens, row: Row) -> None:
        prepared, roles = self.spec.prepared, row.columns
        if self._own is not None:
            self._own.read_row(tokens, row)
        elif "tokens" in roles:
            tokens.add([tokens.encoded(" ".join(map(str, row.parsed(roles["tokens"]))))], row)
        elif self._is_joined:
            others = (row.text(role) for role in ("prompt", "question", "context") if role in roles)
            tokens.add([tokens.encoded(*texts_of(row), *others)], row)
        else:
            uses = {"anchor": "query", **dict.fromkeys(documents(row), "document")}
            for role in (role for role in ("text", "text2", *uses) if role in roles):
                tokens.add([tokens.encoded(prepared(row.text(role), uses.get(role, "")))], row)

    def read_text(self, tokens: Tokens, path: Path) -> None:
        if self.spec.model.kind == Kind.NEXT_TOKEN and not self.spec.head:
            tokens.read_blocks(path)
        else:
            tokens.read_lines(path, self.spec.prepared)
