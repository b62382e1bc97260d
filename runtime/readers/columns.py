"""Which column plays which role, and the text or number in a cell."""

import ast
import json
import math
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from acdc.ir.errors import Error, did_you_mean, some
from acdc.runtime.readers import records
from acdc.runtime.readers.paths import DataPaths
from acdc.runtime.readers.records import Record, plain
from acdc.runtime.readers.request import blamed

USUAL = {
    "messages": "conversation conversations chat dialogue",
    "prompt": "instruction question query source input article document",
    "completion": "response answer output target summary translation",
    "text": "sentence sentence1 text1 text_a premise question1 review content body comment",
    "text2": "sentence2 text_b hypothesis question2",
    "label": "labels target class category sentiment intent y score rating gold_label is_duplicate",
    "anchor": "query question sentence1 text1 question1 sentence_a text_a",
    "positive": "answer passage document context sentence2 text2 question2 sentence_b text_b",
    "negative": "hard_negative",
    "tokens": "words",
    "tags": "ner_tags ner pos_tags upos chunk_tags labels label",
    "question": "query",
    "context": "passage paragraph document text",
    "answers": "answer",
    "weight": "",
    "features": "",
    "ignore": "",
}
"""For each role, the names that are taken for it beside its own."""

_OWN_NAMES = {"weight": "sample_weight", "features": ""}  # a weight may well be a feature
_NUMBERING = {"id", "idx", "index", "unnamed:_0"}
_DECIMAL = re.compile(r"[+-]?\d*([.,])\d+([eE][+-]?\d+)?")


def parse(spelled: Iterable[str]) -> dict[str, str]:
    """From the `ROLE=NAME` of `--column`."""
    found: dict[str, str] = {}
    for entry in spelled:
        role, _, name = entry.partition("=")
        if role not in USUAL or not name:
            raise Error(f"--column {entry!r} is not ROLE=NAME. The roles are {', '.join(USUAL)}.")
        found[role] = f"{found[role]},{name}" if role == "ignore" and role in found else name
    return found


class Table:
    """A file's rows. `take` settles the columns, which the first row shows."""

    def __init__(self, paths: DataPaths, given: Mapping[str, str]) -> None:
        rows = records.read(paths.members)
        if (first := next(rows, None)) is None:
            raise Error("it has no rows.")
        self._rows, self._given = chain([first], rows), dict(given)
        self.ignored = set(map(plain, filter(None, self._given.pop("ignore", "").split(","))))
        self.first = {name: cell for name, cell in first.cells.items() if name not in self.ignored}
        self.columns: dict[str, str] = {}
        self.check: Callable[[Row], None] = lambda row: None
        """It sees each row before that is read."""
        self._first, self._seen = first, dict.fromkeys(first.cells)

    def first_cell(self, role: str) -> Any:
        """Of the column that would be taken, parsed."""
        found = self.candidates(role)
        row = Row(self._first, self.columns, set())
        return row.parsed(found[0]) if found and row.optional(found[0]) is not None else None

    def has(self, *roles: str, also: Container[str] = ()) -> bool:
        return all(self.candidates(role, also) for role in roles)

    def is_given(self, role: str) -> bool:
        return role in self._given

    def take(self, *roles: str, optional: bool = False, also: Container[str] = ()) -> None:
        """`also` are further names that are usual here."""
        for role in roles:
            if len(found := self.candidates(role, also)) == 1:
                self.columns[role] = found[0]
            elif found or not optional:
                what = f"{some(found)} could each be" if found else "no column seems to be"
                raise Error(
                    f"{what} the {role}. Give --column {role}=NAME. The first line names "
                    f"{some(self.first, 12)}."
                )

    def take_text(self, role: str) -> None:
        """The only column that is left will do."""
        if not self.has(role) and len(others := self.others()) == 1:
            self.columns[role] = others[0]
        else:
            self.take(role)

    def others(self) -> list[str]:
        """The columns that have no role, and do not just number the rows."""
        return [n for n in self.first if n not in self.columns.values() and n not in _NUMBERING]

    def unused(self) -> list[str]:
        """Of all rows so far."""
        return [name for name in self._seen if name not in self.columns.values()]

    def column(self, name: str) -> str:
        if plain(name) not in self.first:
            hint = did_you_mean(name, self.first) or f" It has {some(self.first, 12)}."
            raise Error(f"it has no column {name!r}.{hint}")
        return plain(name)

    def __iter__(self) -> Iterator["Row"]:
        for role in (
            r for r, name in self._given.items() if plain(name) not in self.columns.values()
        ):
            raise Error(f"--column {role} plays no part here. The roles are {some(self.columns)}.")
        marks: set[str] = set()
        for record in self._rows:
            self._seen |= dict.fromkeys(record.cells)
            cells = {name: x for name, x in record.cells.items() if name not in self.ignored}
            with blamed(record.place):
                self.check(row := Row(record._replace(cells=cells), self.columns, marks))
            yield row

    def candidates(self, role: str, also: Container[str] = ()) -> list[str]:
        if role in self._given:
            return [self.column(self._given[role])]
        taken = {*self.columns.values(), *map(plain, self._given.values())}
        free = [name for name in self.first if name not in taken]
        own = [name for name in free if name == _OWN_NAMES.get(role, role)]
        return own or [name for name in free if name in USUAL[role].split() or name in also]


@dataclass
class Row:
    record: Record
    columns: Mapping[str, str]
    marks: set[str]
    """The decimal marks that the file has shown so far."""

    @property
    def place(self) -> str:
        return self.record.place

    def cell(self, column: str) -> Any:
        value = self.record.cells.get(column)
        is_blank = isinstance(value, str) and not value.strip()
        if value is None or is_blank or value != value:
            raise Error(f"{column!r} is empty. Fill it, or remove the row.")
        return value

    def optional(self, column: str) -> Any:
        """None for a cell that is missing or empty."""
        value = self.record.cells.get(column)
        is_blank = isinstance(value, str) and not value.strip()
        return None if is_blank or value != value or value in ([], {}) else value

    def parsed(self, column: str) -> Any:
        """A table's cell may hold a list or a dict, as JSON or as Python prints it."""
        value = self.cell(column)
        if isinstance(value, str) and self.record.delimiter and value.lstrip()[0] in "[{":
            for parse in (json.loads, ast.literal_eval):
                with suppress(SyntaxError, ValueError, RecursionError):
                    return parse(value.strip())
        return value

    def text(self, role: str) -> str:
        """A table's cell loses the spaces around it."""
        value = self.cell(self.columns[role])
        if not isinstance(value, str | int | float):
            raise Error(f"{self.columns[role]!r} must be text, not {type(value).__name__}.")
        return str(value).strip() if self.record.delimiter else str(value)

    def label(self) -> str:
        return self._with_point(self.text("label").strip())

    def number(self, column: str) -> float:
        value = self.cell(column)
        try:
            number = float(self._with_point(value.strip()) if isinstance(value, str) else value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise Error(f"{column!r} must be a plain number, not {value!r}.")
        return number

    def _with_point(self, text: str) -> str:
        """Where commas part the cells, one in a number may as well part its thousands."""
        if self.record.delimiter in ("", ",") or not (found := _DECIMAL.fullmatch(text)):
            return text
        self.marks.add(found[1])
        if len(self.marks) > 1:
            raise Error(f"numbers such as {text!r} come with points and with commas. Use one mark.")
        return text.replace(",", ".")
