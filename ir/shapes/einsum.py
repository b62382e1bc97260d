"""The equations of Einsum, with one letter for each axis."""

from collections.abc import Sequence
from string import ascii_letters

from acdc.ir.errors import Error

ELLIPSIS = "..."


def expand_equation(equation: str, ranks: Sequence[int | None]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with spare ones in place of an ellipsis.

    Where an unknown rank hides how many axes that stands for, it stays, and must come first.
    """
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        result = ELLIPSIS + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    widths = [_width(term, rank) for term, rank in zip(terms, ranks, strict=True)]
    known = [width for width in widths if width is not None]
    if len(known) < len(terms):
        if not result.startswith(ELLIPSIS) or any(term.find(ELLIPSIS) > 0 for term in terms):
            raise Error(f"{equation!r} needs its operands' ranks. Declare the inputs' shapes.")
        return terms, result
    spare = "".join(letter for letter in ascii_letters if letter not in equation)[: max(known)]
    expanded = [
        term.replace(ELLIPSIS, spare[len(spare) - width :])
        for term, width in zip(terms, known, strict=True)
    ]
    return expanded, result.replace(ELLIPSIS, spare)


def _width(term: str, rank: int | None) -> int | None:
    if ELLIPSIS not in term:
        return 0
    return None if rank is None else rank - len(term) + len(ELLIPSIS)
