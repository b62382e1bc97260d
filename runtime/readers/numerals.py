"""Numbers as a spreadsheet writes them, with a point or a comma for decimals or for thousands."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from acdc.ir.errors import Error

_SPACERS = " '\u2019\u00a0\u202f"
_FORMS = {
    mark: re.compile(
        rf"[+-]?(?=\D?\d)([1-9]\d{{0,2}}([{other}{_SPACERS}]\d{{3}})+|\d*)([{mark}]\d*)?(e[+-]?\d+)?",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}
"""The pattern of a number, for each decimal mark."""


def decimal_marks(text: str) -> list[str]:
    """The decimal marks with which the text is a number: both for `1,200`, none for a word."""
    return [mark for mark, form in _FORMS.items() if form.fullmatch(text)]


class _Survey(NamedTuple):
    shown: Mapping[str, Mapping[str, str]]
    """For each column, the decimal marks that it leaves no doubt of, with an example."""
    with_words: set[str]


class Numerals:
    """Reads a file's numbers. An ambiguous one goes by the rest of its column, or of the file."""

    def __init__(self, rows: Callable[[], Iterable[Mapping[str, Any]]], has_points: bool) -> None:
        """`rows` reads the file anew. `has_points` says that its format implies decimal points."""
        self._rows, self._has_points = rows, has_points

    def plain(self, text: str, column: str) -> str:
        """The number as Python writes it. Any other text stays as it is."""
        if text.isdecimal() or not (marks := decimal_marks(text)):
            return text
        mark = self._mark(text, column, marks) if "." in text or "," in text else "."
        replacements = dict.fromkeys(f".,{_SPACERS}", "") | {mark: "."}
        return text.translate(str.maketrans(replacements))

    def fill(self, column: str) -> bool:
        """Whether the column holds nothing but numbers."""
        return column not in self._survey.with_words

    def _mark(self, text: str, column: str, possible: list[str]) -> str:
        shown, with_words = self._survey
        if len(own := shown[column]) > 1:
            raise Error(
                f"{column!r} has numbers such as {own['.']!r} and {own[',']!r}. Use one decimal "
                "mark."
            )
        if own or len(possible) == 1:
            return next(iter(own or possible))
        if self._has_points and "." in text:
            return "."
        if len(others := {mark for name in shown.keys() - with_words for mark in shown[name]}) == 1:
            return others.pop()
        raise Error(
            f"{text!r} in {column!r} is ambiguous: it may be {text.replace(',', '.')} or "
            f"{re.sub('[.,]', '', text)}. Save the numbers without marks for thousands or, if "
            f"those are decimals, write this one as {text}0."
        )

    @cached_property
    def _survey(self) -> _Survey:
        shown, with_words = defaultdict[str, dict[str, str]](dict), set()
        for row in self._rows():
            for column, cell in row.items():
                if not isinstance(cell, str) or not (text := cell.strip()) or text.isdecimal():
                    continue
                if not (marks := decimal_marks(text)):
                    with_words.add(column)
                elif len(marks) == 1:
                    shown[column].setdefault(marks[0], text)
        return _Survey(shown, with_words)
