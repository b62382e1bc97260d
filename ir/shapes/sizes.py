"""Symbolic sizes: an integer times some symbols. Equal ones are equal at run time."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Monomial:
    """A positive factor times symbols, each of which stands for a size of zero or more."""

    factor: int
    symbols: tuple[int, ...]


Size = int | Monomial


def _parts(size: Size) -> tuple[int, tuple[int, ...]]:
    return (size.factor, size.symbols) if isinstance(size, Monomial) else (size, ())


def _size(factor: int, symbols: Iterable[int]) -> Size:
    ordered = tuple(sorted(symbols))
    return Monomial(factor, ordered) if ordered and factor else factor


def product(sizes: Iterable[Size]) -> Size:
    parts = [_parts(size) for size in sizes]
    return _size(math.prod(f for f, _ in parts), (s for _, symbols in parts for s in symbols))


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """The exact quotient, where there provably is one."""
    (top, top_symbols), (bottom, bottom_symbols) = _parts(dividend), _parts(divisor)
    if bottom <= 0 or top % bottom or Counter(bottom_symbols) - Counter(top_symbols):
        return None
    return _size(top // bottom, (Counter(top_symbols) - Counter(bottom_symbols)).elements())


class Symbols:
    """Makes symbols. The same formula of the same sizes gives the same symbol."""

    def __init__(self) -> None:
        self._by_formula: dict[Hashable, Monomial] = {}
        self._names: dict[Size, str | None] = {}
        self._absorbs: dict[Size, frozenset[Size]] = {}
        self._clamped_from: dict[Size, Size] = {}
        self._terms: dict[Size, list[Size]] = {}
        self.fresh_count = 0

    def of(self, formula: Hashable) -> Monomial:
        return self._by_formula.setdefault(formula, Monomial(1, (len(self._by_formula),)))

    def fresh(self) -> Monomial:
        self.fresh_count += 1
        return self.of(object())

    def named(self, name: str) -> Monomial:
        symbol = self.of(name)
        self._names[symbol] = name
        return symbol

    def unnamed(self, place: Hashable) -> Monomial:
        """An input's size that has no name."""
        self._names[symbol := self.of(place)] = None
        return symbol

    def is_free(self, size: Size) -> bool:
        """Whether it is a product of the inputs' open sizes, and so can be no fixed number."""
        return isinstance(size, Monomial) and all(
            Monomial(1, (symbol,)) in self._names for symbol in size.symbols
        )

    def name(self, size: Size) -> str | None:
        """What the model's inputs call this size."""
        return self._names.get(size)

    def sum(self, sizes: Iterable[Size]) -> Size:
        terms = [size for size in sizes if size != 0]
        parts = [_parts(term) for term in terms]
        if len({symbols for _, symbols in parts}) <= 1:
            return _size(sum(factor for factor, _ in parts), parts[0][1] if parts else ())
        total = self.of(("sum", *sorted(parts)))
        self._terms[total] = terms
        return total

    def terms(self, size: Size) -> list[Size]:
        """The sizes that `size` is the sum of, if it is a sum."""
        return self._terms.get(size, [])

    def difference(self, total: Size | None, part: Size | None) -> Size | None:
        """What is left of a sum without one of its terms."""
        if total is None or part is None:
            return None
        if total == part:
            return 0
        rest = list(self.terms(total))
        if part not in rest:
            return total if part == 0 else None
        rest.remove(part)
        return self.sum(rest)

    def clamp(self, size: Size, limit: int) -> Size:
        """The smaller of a size and a limit."""
        if isinstance(size, int) or limit == 0:
            return min(size, limit) if isinstance(size, int) else 0
        clamped = self.of(("min", size, limit))
        self._clamped_from[clamped] = size
        return clamped

    def broadcast(self, a: Size, b: Size) -> Size:
        """The size that two sizes broadcast to, given that they do."""
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if isinstance(a, int) or isinstance(b, int):
            return a if isinstance(a, int) else b
        members = self._absorbs.get(a, frozenset({a})) | self._absorbs.get(b, frozenset({b}))
        # Where n and min(n, limit) broadcast, the result is n.
        members -= {m for m in members if self._clamped_from.get(m) in members}
        if len(members) == 1:
            return next(iter(members))
        result = self.of(members)
        self._absorbs[result] = members
        return result
