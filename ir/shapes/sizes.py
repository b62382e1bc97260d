"""Symbolic sizes: an integer times some symbols. Equal ones are equal at run time."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple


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
    if bottom <= 0 or top % bottom:
        return None
    left = list(top_symbols)
    for symbol in bottom_symbols:
        if symbol not in left:
            return None
        left.remove(symbol)
    return _size(top // bottom, left)


class _Ties(NamedTuple):
    """How a size depends on symbols at 1, where it broadcasts, and at 0, where it is empty."""

    one_if: frozenset[int]
    """The size is 1 if all of these symbols are."""
    one_only_if: frozenset[int]
    """If the size is 1, so are all of these symbols."""
    zero_with: frozenset[int]
    """The size is 0 exactly if one of these symbols is."""


class Symbols:
    """Makes symbols. The same formula of the same sizes gives the same symbol."""

    def __init__(self) -> None:
        self._by_formula: dict[Hashable, Monomial] = {}
        self._names: dict[Size, str | None] = {}
        self._ties: dict[int, _Ties] = {}
        self._members: dict[Size, list[Monomial]] = {}
        self._terms: dict[Size, list[Size]] = {}
        self._ratios: set[Size] = set()
        self._volumes: set[tuple[Size, Size]] = set()
        self.equated: dict[int, Size] = {}
        """The symbols that have turned out to be other sizes."""
        self.fresh_count = 0

    @property
    def are_forced(self) -> bool:
        """Whether some sizes are taken as equal because a node would fail otherwise."""
        return bool(self.equated or self._volumes)

    def of(self, formula: Hashable) -> Monomial:
        return self._by_formula.setdefault(formula, Monomial(1, (len(self._by_formula),)))

    def fresh(self) -> Monomial:
        self.fresh_count += 1
        return self.of(object())

    def fed(self, place: Hashable, name: str | None, may_be_zero: bool = True) -> Monomial:
        """The symbol for an input's open size. Exporters use one name for several sizes."""
        self._names[symbol := self.of((place, name))] = name
        if not may_be_zero:
            self._tie(symbol, zero_with=())
        return symbol

    def is_free(self, size: Size) -> bool:
        """Whether a size is a product of the inputs' open sizes, and so can be no fixed number."""
        return isinstance(size, Monomial) and all(
            Monomial(1, (symbol,)) in self._names for symbol in size.symbols
        )

    def name(self, size: Size) -> str | None:
        """What the model's inputs call this size. They may call others the same."""
        return self._names.get(size)

    def sum(self, sizes: Iterable[Size]) -> Size:
        terms = [size for size in sizes if size != 0]
        parts = [_parts(term) for term in terms]
        if len({symbols for _, symbols in parts}) <= 1:
            return _size(sum(factor for factor, _ in parts), parts[0][1] if parts else ())
        total = self.of(("sum", *sorted(parts)))
        self._terms[total] = terms
        if any(isinstance(term, int) for term in terms):
            self._tie(total, zero_with=())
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
        clamped, ties = self.of(("min", size, limit)), self._ties_of(size)
        if size.factor == 1:
            self._tie(clamped, ties.one_if, ties.one_only_if if limit > 1 else (), ties.zero_with)
        return clamped

    def ratio(self, dividend: Size, divisor: Size) -> Size:
        """The quotient of two sizes, given that it is whole."""
        if (exact := quotient(dividend, divisor)) is not None:
            return exact
        self._ratios.add(result := self.of(("/", dividend, divisor)))
        if dividend != 0:
            self._tie(result, zero_with=self._ties_of(dividend).zero_with)
        return result

    def unless_zero(self, size: Monomial, instead: Size) -> Size:
        """`size`, or `instead` where that is 0."""
        if self.vanishes_with(instead, size):
            return size
        result, ties = self.of(("or", size, instead)), self._ties_of(size)
        self._tie(
            result,
            ties.one_if if size.factor == 1 else None,
            ties.one_only_if if _is_never_one(instead) else (),
            None if self._ties_of(instead).zero_with else (),
        )
        return result

    def vanishes_with(self, size: Size, other: Monomial) -> bool:
        """Whether `size` is 0 wherever `other` is."""
        return size == 0 or self._ties_of(other).zero_with <= self._ties_of(size).zero_with

    def absorbs(self, size: Size, other: Size) -> bool:
        """Whether `size` is 1 only where `other` is, so that `other` never stretches it."""
        if other in (1, size) or _is_never_one(size):
            return True
        is_open = not _is_never_one(other)
        return is_open and self._is_one_with(other, self._ties_of(size).one_only_if)

    def broadcast(self, a: Size, b: Size) -> Size:
        """The size that two sizes broadcast to, given that they do."""
        if a == b or b == 1:
            return a
        a, b = sorted((a, b), key=_age)
        if self.absorbs(a, b):
            return a
        if isinstance(a, int) or isinstance(b, int) or self.absorbs(b, a):
            return b
        members: list[Monomial] = []
        ones: frozenset[int] = frozenset()
        for member in sorted({*self._members.get(a, [a]), *self._members.get(b, [b])}, key=_age):
            if not self._is_one_with(member, ones):
                members.append(member)
                ones |= self._ties_of(member).one_only_if
        if len(members) == 1:
            return members[0]
        result = self.of(("broadcast", *members))
        self._members[result] = members
        self._tie(result, *self._ties_of(product(members)))
        if all(map(self.is_free, members)):
            names = set(map(self.name, members))
            self._names[result] = names.pop() if len(names) == 1 else None
        return result

    def equate(self, a: Size, b: Size) -> bool:
        """Record that two sizes are equal. Returns whether a symbol now stands for another size.

        What a caller chooses stays open: an input's size only joins another of its name.
        """
        old, new = sorted((self.resolved(a), self.resolved(b)), key=_age)
        if isinstance(new, int) or len(new.symbols) > 1 or new.symbols[0] in _parts(old)[1]:
            return False
        symbol, value = Monomial(1, new.symbols), quotient(old, new.factor)
        if value is None or (isinstance(value, int) and symbol not in self._ratios):
            return False
        is_fed = symbol in self._names and symbol not in self._members
        if is_fed and self.name(value) != self.name(symbol):
            return False
        self.equated[new.symbols[0]] = value
        if isinstance(value, Monomial) and value == Monomial(1, value.symbols[:1]):
            own, gained = self._ties_of(value), self._ties_of(symbol).one_only_if
            self._ties[value.symbols[0]] = own._replace(one_only_if=own.one_only_if | gained)
        return True

    def equate_volumes(self, a: Size, b: Size) -> None:
        """Record that two products are equal. A shared symbol cannot cancel, since it may be 0."""
        (m, left), (n, right) = _parts(a), _parts(b)
        if m == n != 0 and left != right:
            one, other = _size(1, left), _size(1, right)
            self._volumes |= {(one, other), (other, one)}

    def have_one_volume(self, a: Iterable[Size], b: Iterable[Size]) -> bool:
        """Whether two shapes hold the same number of elements."""
        m, n = product(a), product(b)
        return m == n or any(
            (times := quotient(m, left)) is not None and product([times, right]) == n
            for left, right in self._volumes
        )

    def resolved(self, size: Size) -> Size:
        """The size with each symbol replaced by the size that it has turned out to equal."""
        while isinstance(size, Monomial) and not self.equated.keys().isdisjoint(size.symbols):
            parts = (self.equated.get(s, Monomial(1, (s,))) for s in size.symbols)
            size = product([size.factor, *parts])
        return size

    def _tie(
        self,
        size: Monomial,
        one_if: Iterable[int] | None = None,
        one_only_if: Iterable[int] = (),
        zero_with: Iterable[int] | None = None,
    ) -> None:
        """Records how a symbol depends on others. None says that it depends on nothing known."""
        own = size.symbols
        ties = _Ties(
            frozenset(own if one_if is None else one_if),
            frozenset((*own, *one_only_if)),
            frozenset(own if zero_with is None else zero_with),
        )
        self._ties.setdefault(own[0], ties)

    def _ties_of(self, size: Size) -> _Ties:
        """The union of the ties of a size's symbols, whatever its factor is."""
        each = [self._ties.get(s) or _Ties(*[frozenset({s})] * 3) for s in _parts(size)[1]]
        if len(each) == 1:
            return each[0]
        return _Ties(*(frozenset().union(*(ties[i] for ties in each)) for i in range(3)))

    def _is_one_with(self, size: Size, ones: frozenset[int]) -> bool:
        return ones.issuperset(_parts(size)[1]) or ones >= self._ties_of(size).one_if


def _is_never_one(size: Size) -> bool:
    return _parts(size)[0] != 1


def _age(size: Size) -> tuple[tuple[int, ...], int]:
    """A sort key by which numbers come first, and a symbol after those that it is made of."""
    factor, symbols = _parts(size)
    return symbols[::-1], factor
