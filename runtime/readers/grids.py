"""Rows of cells under a header, which may have a title above it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from acdc.ir.errors import Error
from acdc.runtime.readers.numerals import Numerals, decimal_marks
from acdc.runtime.readers.records import Record, plain

Cells = Sequence[Any]
Grid = Iterator[tuple[str, Cells]]
"""The header and then the other rows, each with its place. An empty cell is an empty string."""

FIRST_ROWS = 50
"""How many rows are searched for the header."""
_LONGEST_NAME = 64


def is_filled(cell: Any) -> bool:
    return bool(str(cell).strip())


def header_index(rows: Sequence[Cells]) -> int:
    """The header's index: 0, unless the first rows look like a title and a row of names follows."""
    filled = [sum(map(is_filled, row)) for row in rows]
    widths = Counter(map(len, rows))
    width = max(widths, key=lambda n: (widths[n], n), default=0)
    counts = sorted(n for n, row in zip(filled, rows, strict=True) if len(row) == width) or [0]
    usual = counts[len(counts) * 2 // 3]  # neither the titles nor a few notes in the margin
    for index, row in enumerate(rows[:-1]):
        is_sparse = 2 * filled[index] <= usual and (is_filled(row[0]) or filled[index] < usual - 1)
        if is_sparse or filled[index] > width or (len(row) != width and str(row[0])[:1] == "#"):
            continue
        body = rows[index:]
        is_even = sum(len(other) == len(row) for other in body) >= 0.9 * len(body)
        return index if is_even and _are_names(row) else 0
    return 0


def records(grid: Callable[[], Grid], delimiter: str) -> Iterator[Record]:
    """Yields the rows under the header. Each call of `grid` reads the file anew."""
    numerals = Numerals(lambda: (row for _, row in _named(grid(), delimiter)), delimiter == ",")
    return (Record(place, row, delimiter, numerals) for place, row in _named(grid(), delimiter))


def _are_names(row: Cells) -> bool:
    names = [str(cell).strip() for cell in row if is_filled(cell)]
    are_words = all(len(name) <= _LONGEST_NAME and not decimal_marks(name) for name in names)
    return are_words and len(set(names)) == len(names) > 1


def _named(grid: Grid, delimiter: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each row's place and its cells by column name.

    Columns without a name are dropped: they are pandas' index, or a spreadsheet's margin.
    """
    place, first = next(grid, ("", ()))
    header = [plain(str(cell)) for cell in first]
    for name in (name for name, count in Counter(header).items() if name and count > 1):
        raise Error(f"{place} must name the columns, and has {name!r} twice. Add or mend a header.")
    for place, cells in grid:
        if any(map(is_filled, cells[len(header) :])) or any(header[len(cells) :]):
            raise Error(
                f"{place} has {len(cells)} cells, but the header has {len(header)}. Each column "
                f"needs a name, and a cell that holds {delimiter!r} needs quotes."
            )
        if cells != first or len(header) == 1:  # files that were joined repeat their header
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}
