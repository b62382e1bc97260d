"""The table in an Excel workbook."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from acdc.ir.errors import Error, some
from acdc.runtime.readers import grids, packed
from acdc.runtime.readers.records import Record
from acdc.runtime.readers.request import blamed, library


def read(path: Path) -> Iterator[Record]:
    return grids.records(partial(_grid, path), "\t")  # as its cells are when they are pasted


def _grid(path: Path) -> grids.Grid:
    openpyxl = library("openpyxl")
    with blamed("cannot read it as a workbook"):
        packed.check_archive(path)
        with warnings.catch_warnings(action="ignore"):  # of styles, which play no part
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with closing(book):
        rows = _rows(_only_table(book))
        first = list(islice(rows, grids.FIRST_ROWS))
        width = max((len(cells) for _, cells in first), default=0)
        start = grids.header_index([_widened(cells, width) for _, cells in first])
        for place, cells in chain(first[start:], rows):
            yield place, _widened(cells, width)


def _only_table(book: Any) -> Any:
    """The one sheet that holds a table. Sheets of a single column count only if all are such."""
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    widths = {
        sheet: [sum(map(grids.is_filled, row)) for _, row in islice(_rows(sheet), grids.FIRST_ROWS)]
        for sheet in visible
    }
    tables = [sheet for sheet in visible if len(widths[sheet]) > 1]
    tables = [sheet for sheet in tables if max(widths[sheet]) > 1] or tables
    if len(tables) > 1:
        raise Error(
            f"the sheets {some(sheet.title for sheet in tables)} could each be the data. Save the "
            "right one as a file of its own."
        )
    return (tables or book.worksheets)[0]


def _rows(sheet: Any) -> Iterator[tuple[str, list[Any]]]:
    sheet.reset_dimensions()  # many programs state them wrongly
    with blamed(f"cannot read the sheet {sheet.title!r}"):
        for number, row in enumerate(sheet.iter_rows(), 1):
            if any(map(grids.is_filled, cells := list(map(_value, row)))):
                yield f"row {number}", cells


def _value(cell: Any) -> Any:
    """The cell's number or text. An error such as #N/A counts as empty, and a date as text."""
    if cell.value is None or cell.data_type == "e":
        return ""
    return cell.value if isinstance(cell.value, int | float) else str(cell.value)


def _widened(cells: list[Any], width: int) -> list[Any]:
    return cells + [""] * (width - len(cells))
