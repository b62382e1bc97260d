"""JSON files: an object on each line, or one document that holds the rows."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from acdc.ir.errors import Error, some
from acdc.runtime.readers import packed, records
from acdc.runtime.readers.records import Record
from acdc.runtime.readers.request import blamed

_PARTS_OF_A_ROW = {"role", "from", "answer_start"}
"""An object with such a field is a turn or an answer."""


def read(path: Path) -> Iterator[Record]:
    for place, item in _items(path):
        yield from _questions(records.of_object(place, item))


def _items(path: Path) -> Iterator[tuple[str, Any]]:
    with packed.opened(path) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        first = list(islice(lines, 2))
        if first and _opens_a_document([line.strip() for _, line in first]):
            file.seek(0)
            text = file.read()
            with blamed("it is not JSON"):
                document = json.loads(text)
            if (rows := _rows_in(document)) is None:
                yield f"line {first[0][0]}", document
            yield from ((f"item {count}", row) for count, row in enumerate(rows or (), 1))
            return
        for number, line in chain(first, lines):
            with blamed(f"line {number} is not one whole JSON object"):
                item = json.loads(line)
            yield f"line {number}", item


def _opens_a_document(lines: list[str]) -> bool:
    return len(lines) == 1 or lines[0].startswith("[") or lines[0].endswith(("{", "[", ","))


def _rows_in(document: Any) -> list[Any] | None:
    """The rows that a JSON document holds, or None if it is a row itself."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    if rows := _rows_of_a_frame(document):
        return rows
    lists = {name: value for name, value in document.items() if _holds_objects(value)}
    if not lists or any(_PARTS_OF_A_ROW & value[0].keys() for value in lists.values()):
        return [] if document.get("data") == [] else None
    if len(lists) > 1 and "data" not in lists:
        raise Error(f"{some(lists)} could each hold the rows. Save one as a file of its own.")
    return list(lists.get("data") or next(iter(lists.values())))


def _rows_of_a_frame(document: dict[str, Any]) -> list[Any]:
    """The rows of a frame as pandas writes it, an object for each column. Empty if it is none."""
    columns = list(document.values())
    if not all(isinstance(one, dict) and all(map(str.isdecimal, one)) for one in columns):
        return []
    numbers = dict.fromkeys(chain.from_iterable(columns))
    return [{name: column.get(n) for name, column in document.items()} for n in numbers]


def _questions(record: Record) -> Iterator[Record]:
    """Yields a row for each question of a SQuAD article. Any other row stays as it is."""
    cells = record.cells
    paragraphs = cells["paragraphs"] if _holds_objects(cells.get("paragraphs")) else [cells]
    if not any("context" in one and _holds_objects(one.get("qas")) for one in paragraphs):
        yield record
        return
    asked = ((one.get("context"), qa) for one in paragraphs for qa in one.get("qas") or ())
    for number, (context, qa) in enumerate(asked, 1):
        question = records.of_object(f"question {number} of {record.place}", qa)
        yield question._replace(cells={"context": context} | question.cells)


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) for x in value)
