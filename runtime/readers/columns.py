"""Which column plays which role, and the text or number in a cell."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from acdc.ir.errors import Error, did_you_mean, some
from acdc.runtime.readers import records
from acdc.runtime.readers.records import Record, plain

USUAL = {
    "messages": "conversation conversations chat dialogue",
    "prompt": "instruction question query source input article document",
    "completion": "response answer output target summary translation",
    "text": "sentence sentence1 text1 text_a premise question1 review content body comment",
    "text2": "sentence2 text_b hypothesis question2",
    "label": "labels target class category sentiment intent y score rating",
    "anchor": "query question sentence1 text1 question1",
    "positive": "answer passage document context sentence2 text2 question2",
    "negative": "",
    "weight": "",
    "features": "",
}
"""For each role, the names that are taken for it beside its own."""

_OWN_NAMES = {"weight": "sample_weight", "features": ""}  # a weight may well be a feature
_NUMBERING = {"id", "idx", "index", "unnamed:_0"}
_DECIMAL = re.compile(r"[+-]?\d*([.,])\d+([eE][+-]?\d+)?")


def parse(spelled: Iterable[str]) -> dict[str, str]:
    """From the `ROLE=NAME` of `--column`."""
    found = {}
    for entry in spelled:
        role, _, name = entry.partition("=")
        if role not in USUAL or not name:
            raise Error(f"--column {entry!r} is not ROLE=NAME. The roles are {', '.join(USUAL)}.")
        found[role] = name
    return found


class Table:
    """A file's rows. `take` settles the columns, which the first row shows."""

    def __init__(self, path: Path, given: Mapping[str, str]) -> None:
        rows = records.read(path)
        if (first := next(rows, None)) is None:
            raise Error("it has no rows.")
        self.first, self._rows, self._given = first.cells, chain([first], rows), given
        self.columns: dict[str, str] = {}

    def has(self, *roles: str) -> bool:
        return all(map(self._candidates, roles))

    def take(self, *roles: str, optional: bool = False) -> None:
        for role in roles:
            if len(found := self._candidates(role)) == 1:
                self.columns[role] = found[0]
            elif found or not optional:
                what = f"{some(found)} could each be" if found else "no column seems to be"
                raise Error(
                    f"{what} the {role}. Give --column {role}=NAME. The first line names "
                    f"{some(self.first, 12)}."
                )

    def others(self) -> list[str]:
        """The columns that have no role, and do not just number the rows."""
        return [n for n in self.first if n not in self.columns.values() and n not in _NUMBERING]

    def column(self, name: str) -> str:
        if plain(name) not in self.first:
            hint = did_you_mean(name, self.first) or f" It has {some(self.first, 12)}."
            raise Error(f"it has no column {name!r}.{hint}")
        return plain(name)

    def __iter__(self) -> Iterator["Row"]:
        for role in self._given.keys() - self.columns.keys():
            raise Error(f"--column {role} plays no part here. The roles are {some(self.columns)}.")
        marks: set[str] = set()
        return (Row(record, self.columns, marks) for record in self._rows)

    def _candidates(self, role: str) -> list[str]:
        if role in self._given:
            return [self.column(self._given[role])]
        taken = {*self.columns.values(), *map(plain, self._given.values())}
        free = [name for name in self.first if name not in taken]
        own = [name for name in free if name == _OWN_NAMES.get(role, role)]
        return own or [name for name in free if name in USUAL[role].split()]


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
