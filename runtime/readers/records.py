"""The rows of a CSV, JSON or Parquet file, one at a time."""

import csv
import json
from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any, NamedTuple

from acdc.ir.errors import Error, in_file
from acdc.ir.files import texts
from acdc.runtime.readers.request import blamed, library

_DELIMITERS = ",;\t|"
_LONGEST_CELL = 1 << 26
_ROWS_AT_ONCE = 1024


class Record(NamedTuple):
    place: str
    cells: dict[str, Any]
    """By the name of each column, as `plain` spells it."""
    delimiter: str = ""


def plain(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def read(files: Sequence[Path]) -> Iterator[Record]:
    for file in files:
        with in_file(file):
            for record in _read(file):
                place = f"{record.place} of {file}" if len(files) > 1 else record.place
                yield record._replace(place=place)


def _read(path: Path) -> Iterator[Record]:
    if (reader := SUFFIXES.get(path.suffix.lower())) is None:
        raise Error("plain text is for a language model, and this one has no input 'input_ids'.")
    return reader(path)


def _csv(path: Path) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    with texts.opened(path) as file:
        # Excel may name the delimiter in a line of its own.
        lines = dropwhile(
            lambda line: not line[1].strip(f"{_DELIMITERS} \n") or line[1].startswith("sep="),
            enumerate(file),
        )
        before, first = next(lines, (0, ""))
        delimiter = max(_DELIMITERS, key=lambda d: len(next(csv.reader([first], delimiter=d), ())))
        rest = chain([first], (line for _, line in lines))
        rows = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        start, header = before + 1, None
        try:
            for cells in rows:
                place, start = f"line {start}", before + rows.line_num + 1
                if header is None:
                    header = _header(cells, place)
                elif any(map(str.strip, cells)):
                    yield Record(place, _named(header, cells, place, delimiter), delimiter)
        except csv.Error as error:
            raise Error(
                f"line {start}: its quotes do not pair up ({error}). Write a quote inside a "
                "quoted cell twice."
            ) from None


def _header(cells: list[str], place: str) -> list[str]:
    names = list(map(plain, cells))
    for name in (name for name in names if name and names.count(name) > 1):
        raise Error(f"{place} must name the columns, and has {name!r} twice. Add or mend a header.")
    return names


def _named(header: list[str], cells: list[str], place: str, delimiter: str) -> dict[str, str]:
    """A column without a name is the index that pandas writes, or a spreadsheet's margin."""
    if any(map(str.strip, cells[len(header) :])) or any(header[len(cells) :]):
        raise Error(
            f"{place} has {len(cells)} cells, but the header has {len(header)}. The header must be "
            f"the first line, and a cell that holds {delimiter!r} needs quotes."
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _json(path: Path) -> Iterator[Record]:
    """One object on each line, or a list of them."""
    with texts.opened(path) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        for index, (number, line) in enumerate(lines):
            if not index and line.lstrip().startswith("["):
                items = enumerate(texts.read_json(path), 1)
                yield from (_record(f"item {count}", item) for count, item in items)
                return
            with blamed(f"line {number} is not one whole JSON object"):
                item = json.loads(line)
            yield _record(f"line {number}", item)


def _parquet(path: Path) -> Iterator[Record]:
    parquet = library("pyarrow.parquet")
    with blamed("cannot read it as Parquet"), parquet.ParquetFile(path) as file:
        rows = (row for part in file.iter_batches(_ROWS_AT_ONCE) for row in part.to_pylist())
        for number, row in enumerate(rows, 1):
            yield _record(f"row {number}", {k: x for k, x in row.items() if "__index" not in k})


def _record(place: str, item: Any) -> Record:
    if not isinstance(item, dict):
        raise Error(f"{place} must be an object with named fields.")
    return Record(place, {plain(name): value for name, value in item.items()})


SUFFIXES = {
    **dict.fromkeys((".csv", ".tsv"), _csv),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json),
    ".parquet": _parquet,
}
