"""Which column plays which role, and the text or number in a cell."""

import ast
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from acdc.ir.errors import Error, did_you_mean, some
from acdc.passes.training.losses import IGNORED
from acdc.runtime.readers import formats
from acdc.runtime.readers.numerals import decimal_marks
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
"""For each role, the column names that are taken for it, besides the role's own name."""

_OWN_NAMES = {"weight": "sample_weight", "features": ""}  # a weight may well be a feature
_NUMBERING = {"id", "idx", "index", "unnamed:_0"}
_NO_CLASS = -1
_LISTED = re.compile(r"\d+(,\d\d?)+")
_TRUTHS = {"false": "0", "true": "1"}


def parse(entries: Iterable[str]) -> dict[str, str]:
    """Parses the `ROLE=NAME` entries of `--column`."""
    found: dict[str, str] = {}
    for entry in entries:
        role, _, name = entry.partition("=")
        if role not in USUAL or not name:
            raise Error(
                f"--column {entry!r} names no role and column, as label=stars does. "
                f"The roles are {', '.join(USUAL)}."
            )
        found[role] = f"{found[role]},{name}" if role == "ignore" and role in found else name
    return found


class Table:
    """The rows of some files. `take` gives roles to the columns, which the first row shows."""

    def __init__(self, paths: DataPaths, given: Mapping[str, str]) -> None:
        rows = formats.read(paths.members, names_files=paths.members != [paths.given[0]])
        if (first := next(rows, None)) is None:
            raise Error("it has no rows.")
        self._rows, self._given = chain([first], rows), dict(given)
        self.ignored = set(map(plain, filter(None, self._given.pop("ignore", "").split(","))))
        self.first = {name: cell for name, cell in first.cells.items() if name not in self.ignored}
        self.columns: dict[str, str] = {}
        self.check: Callable[[Row], None] = lambda row: None
        """Is called with each row before that is yielded."""
        self._first, self._seen = first, dict.fromkeys(first.cells)
        self.needs_labels = True
        self.remarks: Counter[str] = Counter()
        """Sentences about what was not read, with `{}` for a number."""
        if paths.left_out:
            self.remarks[f"Read one split, and left out {some(paths.left_out, 3)}."] = 1

    def first_cell(self, role: str) -> Any:
        """The first row's parsed cell in the column that the role would take, or None."""
        found = self.candidates(role)
        row = Row(self._first, self.columns)
        return row.parsed(found[0]) if found and row.optional(found[0]) is not None else None

    def has(self, *roles: str, also: Container[str] = ()) -> bool:
        return all(self.candidates(role, also) for role in roles)

    def is_given(self, role: str) -> bool:
        return role in self._given

    def take(self, *roles: str, optional: bool = False, also: Container[str] = ()) -> None:
        """Finds the column of each role. `also` has more names that such a column may have."""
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
        """Like `take`, but falls back on the only column that has no role yet."""
        if not self.has(role) and len(others := self.others()) == 1:
            self.columns[role] = others[0]
        else:
            self.take(role)

    def others(self) -> list[str]:
        """The columns that have no role, and do not just number the rows."""
        return [n for n in self.first if n not in self.columns.values() and n not in _NUMBERING]

    def unused(self) -> list[str]:
        """The columns without a role, in all rows that were read so far."""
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
        for record in self._rows:
            self._seen |= dict.fromkeys(record.cells)
            cells = {name: x for name, x in record.cells.items() if name not in self.ignored}
            row = Row(record._replace(cells=cells), self.columns)
            if self.needs_labels and row.lacks_class(self.columns.get("label", "")):
                self.remarks["Left out {} rows whose label is -1, which means none."] += 1
                continue
            with blamed(record.place):
                self.check(row)
            yield row

    def candidates(self, role: str, also: Container[str] = ()) -> list[str]:
        if role in self._given:
            return [self.column(self._given[role])]
        taken = {*self.columns.values(), *map(plain, self._given.values())}
        free = [name for name in self.first if name not in taken]
        own = [name for name in free if name == _OWN_NAMES.get(role, role)]
        usual = USUAL[role].split()
        return own or [n for n in free if re.sub(r"_(?=\d$)", "", n) in usual or n in also]


@dataclass
class Row:
    record: Record
    columns: Mapping[str, str]

    @property
    def place(self) -> str:
        return self.record.place

    def cell(self, column: str) -> Any:
        value = self.record.cells.get(column)
        is_blank = isinstance(value, str) and not value.strip()
        if value is None and self.record.delimiter:
            raise Error(f"it has no column {column!r}. Give all files the same columns.")
        if value is None or is_blank or value != value:
            raise Error(f"{column!r} is empty. Fill it, or remove the row.")
        return value

    def optional(self, column: str) -> Any:
        """The cell in that column, or None if it is missing or empty."""
        value = self.record.cells.get(column)
        is_blank = isinstance(value, str) and not value.strip()
        return None if is_blank or value != value or value in ([], {}) else value

    def parsed(self, column: str) -> Any:
        """The cell, with a list or a dict decoded if it is written as JSON or as Python."""
        value = self.cell(column)
        if isinstance(value, str) and self.record.delimiter and value.lstrip()[0] in "[{":
            for parse in (json.loads, ast.literal_eval):
                with suppress(SyntaxError, ValueError, RecursionError):
                    return parse(value.strip())
        if isinstance(value, list) and column in self.record.class_names:
            if column == self.columns.get("tags"):
                return [IGNORED if tag == _NO_CLASS else tag for tag in value]
            return [label for label in value if label != _NO_CLASS]
        return value

    def text(self, role: str) -> str:
        """The role's cell as text. In a delimited file, it is stripped of spaces."""
        value = self.cell(column := self.columns[role])
        names = self.record.class_names.get(column, ())
        if names and role != "label" and isinstance(value, int):
            if not 0 <= value < len(names):
                raise Error(f"{column!r} is {value}, which is no class. Remove the row.")
            return names[value]
        if not isinstance(value, str | int | float):
            raise Error(f"{column!r} must be text, not {type(value).__name__}.")
        return str(value).strip() if self.record.delimiter else str(value)

    def label(self) -> str:
        """The label as text, with a number normalized if its column holds only numbers.

        In a file with commas, a list such as `1,3` is no number.
        """
        text, column = self.text("label").strip(), self.columns["label"]
        numerals = self.record.numerals if isinstance(self.cell(column), str) else None
        is_list = self.record.delimiter == "," and _LISTED.fullmatch(text)
        if numerals is None or is_list or text.isdecimal() or not decimal_marks(text):
            return text
        return numerals.plain(text, column) if numerals.fill(column) else text

    def number(self, column: str) -> float:
        value = self.cell(column)
        plain = self._plain(value.strip(), column) if isinstance(value, str) else value
        try:
            number = float(plain)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise Error(f"{column!r} must be a plain number, not {value!r}.")
        return number

    @property
    def class_names(self) -> Sequence[str]:
        """The names that the file gives to the numbers of its labels or tags."""
        named = self.record.class_names
        columns = (self.columns.get(role, "") for role in ("label", "labels", "tags"))
        return next((named[column] for column in columns if column in named), ())

    def lacks_class(self, column: str) -> bool:
        return column in self.record.class_names and self.record.cells.get(column) == _NO_CLASS

    def _plain(self, text: str, column: str) -> str:
        text = _TRUTHS.get(text.casefold(), text)
        return self.record.numerals.plain(text, column) if self.record.numerals else text
