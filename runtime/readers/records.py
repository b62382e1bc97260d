"""A row of a table, whatever file it came from."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from acdc.ir.errors import Error
from acdc.runtime.readers.numerals import Numerals


class Record(NamedTuple):
    place: str
    cells: dict[str, Any]
    """The cells by column name, as `plain` normalizes it."""
    delimiter: str = ""
    """Empty where the file has types of its own for lists and for exact text."""
    numerals: Numerals | None = None
    class_names: Mapping[str, Sequence[str]] = MappingProxyType({})
    """What the numbers in a column stand for, where the file says so."""


def plain(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def of_object(place: str, item: Any) -> Record:
    if not isinstance(item, dict):
        raise Error(f"{place} must be an object with named fields.")
    return Record(place, {plain(name): value for name, value in item.items()})
