"""CSV and TSV files: which character parts the cells, and whether quotes enclose them."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import NamedTuple

from acdc.ir.errors import Error
from acdc.runtime.readers import grids, packed
from acdc.runtime.readers.records import Record

_DELIMITERS = ",;\t|"
_LONGEST_CELL = 1 << 26


class _Layout(NamedTuple):
    delimiter: str
    has_quoting: bool = True
    start: int = 1
    """The line of the header."""


def read(path: Path) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    layout = _layout(path)
    if layout.delimiter == "\t":
        layout = layout._replace(has_quoting=_has_quoting(path, layout))
    return grids.records(partial(_grid, path, layout), layout.delimiter)


def _layout(path: Path) -> _Layout:
    """The layout under which most of the first rows have as many cells as their header."""
    with packed.opened(path) as file:
        # Excel may name the delimiter in a line of its own.
        numbered = dropwhile(
            lambda line: not line[1].strip(f"{_DELIMITERS} \n") or line[1].startswith("sep="),
            enumerate(file, 1),
        )
        start, first = next(numbered, (1, ""))
        lines = [first, *islice(file, grids.FIRST_ROWS)]
    best, found = (0.0, 0), _Layout("\t" if packed.suffix(path) == ".tsv" else ",", start=start)
    for layout in (*map(_Layout, _DELIMITERS), _Layout("\t", has_quoting=False)):
        sample = list(_rows(lines, layout._replace(start=start), is_strict=False))
        if not (rows := [cells for _, cells in sample]):
            continue
        width = len(rows[index := grids.header_index(rows)])
        fit = sum(len(row) == width for row in rows[index:]) / len(rows), width
        if width > 1 and fit > best:
            best, found = fit, _Layout(layout.delimiter, start=sample[index][0])
    return found


def _has_quoting(path: Path, layout: _Layout) -> bool:
    """Whether quotes enclose cells. Many programs write TSV in which they are plain text."""
    with suppress(Error):
        if _is_even(_grid(path, layout)):
            return True
    return not _is_even(_grid(path, layout._replace(has_quoting=False)))


def _is_even(grid: grids.Grid) -> bool:
    _, header = next(grid, ("", ()))
    named = len("".join("x" if cell.strip() else " " for cell in header).rstrip())
    return all(len(row) >= named and not "".join(row[len(header) :]).strip() for _, row in grid)


def _grid(path: Path, layout: _Layout) -> grids.Grid:
    with packed.opened(path) as file:
        for line, cells in _rows(islice(file, layout.start - 1, None), layout):
            if layout.delimiter == "\t" and _swallows_rows(cells):
                raise Error(
                    f"line {line}: a quote opens there that seems to swallow the next rows. Put "
                    "that cell in quotes, and write its own quote twice."
                )
            yield f"line {line}", cells


def _swallows_rows(cells: list[str]) -> bool:
    """Whether the cells span several lines that each have the tabs of a whole row."""
    lines = list(filter(str.strip, "\t".join(cells).split("\n")))
    return len(lines) > 1 and {line.count("\t") for line in lines} == {len(cells) - 1} != {0}


def _rows(
    lines: Iterable[str], layout: _Layout, is_strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not empty, each with the number of its first line."""
    reader = csv.reader(
        lines,
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_MINIMAL if layout.has_quoting else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=is_strict,
    )
    line = layout.start
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = layout.start + reader.line_num
    except csv.Error as error:
        if "limit" in str(error):
            raise Error(
                f"line {line}: a cell has over {_LONGEST_CELL:,} characters. Split it, or close "
                "its quote."
            ) from None
        raise Error(
            f"line {line}: its quotes do not pair up ({error}). Write a quote inside a quoted "
            "cell twice."
        ) from None
