"""Einsum as diagonals, sums, transposes and matrix products."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.shapes import einsum
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.layout import size_is

_OPEN_SIZE = 64
"""The size that is assumed for an open axis, when the order of products is chosen."""


class Term(NamedTuple):
    x: Expr
    letters: str
    """The letter of each axis."""


@decomposition("Einsum")
def einsum_by_matmul(op: Builder, *operands: Expr, equation: str) -> Results:
    expanded, result = einsum.expand_equation(equation, [x.rank for x in operands])
    terms = [
        _diagonals(op, Term(idioms.widened(op, x), letters))
        for x, letters in zip(operands, expanded, strict=True)
    ]
    while len(terms) > 1:
        pair = min(combinations(range(len(terms)), 2), key=lambda p: _cost(terms, p, result))
        a, b = (terms[index] for index in pair)
        terms = [term for index, term in enumerate(terms) if index not in pair]
        terms.append(_product(op, a, b, result + "".join(term.letters for term in terms)))
    return idioms.cast(op, _ordered(op, _summed(op, terms[0], result), result), operands[0])


def _cost(terms: Sequence[Term], pair: tuple[int, int], result: str) -> int:
    """The number of elements in a pair's product, so that small ones come first."""
    kept = result + "".join(t.letters for index, t in enumerate(terms) if index not in pair)
    sizes: dict[str, int] = {}
    for x, letters in (terms[index] for index in pair):
        for letter, size in zip(letters, x.shape, strict=True):
            guess = size if isinstance(size, int) else _OPEN_SIZE
            sizes[letter] = max(sizes.get(letter, 1), guess)
    return math.prod(size for letter, size in sizes.items() if letter in kept)


def _ordered(op: Builder, term: Term, letters: str) -> Expr:
    return idioms.transpose(op, term.x, map(term.letters.index, letters))


def _diagonals(op: Builder, term: Term) -> Term:
    """Takes the diagonal for each repeated letter: every (n + 1)th element of the flat square."""
    x, letters = term
    while twice := next((letter for letter in letters if letters.count(letter) > 1), None):
        pair = [letters.index(twice), letters.rindex(twice)]
        others = [axis for axis in range(len(letters)) if axis not in pair]
        *sizes, n, _ = (idioms.extent(op, x, axis) for axis in others + pair)
        flat = idioms.reshape(op, idioms.transpose(op, x, others + pair), [*sizes, n * n])
        x = op.Gather(flat, idioms.positions(op, n) * (n + 1), axis=len(others))
        letters = "".join(letters[axis] for axis in others) + twice
    return Term(x, letters)


def _summed(op: Builder, term: Term, kept: str) -> Term:
    axes = [axis for axis, letter in enumerate(term.letters) if letter not in kept]
    left = "".join(letter for letter in term.letters if letter in kept)
    return Term(op.ReduceSum(term.x, axes, keepdims=0), left) if axes else term


def _product(op: Builder, a: Term, b: Term, kept: str) -> Term:
    a, b = _summed(op, a, kept + b.letters), _summed(op, b, kept + a.letters)
    batch = "".join(c for c in a.letters if c in b.letters and c in kept)
    inner = "".join(c for c in a.letters if c not in kept)
    rows, columns = ("".join(c for c in t.letters if c not in batch + inner) for t in (a, b))

    def sizes(term: Term, letters: str) -> list[idioms.Extent]:
        return [idioms.extent(op, term.x, term.letters.index(c)) for c in letters]

    if not inner:
        left, right = _ordered(op, a, batch + rows), _ordered(op, b, batch + columns)
        left = _with_ones(op, left, len(batch + rows), len(columns))
        return Term(
            left * _with_ones(op, right, len(batch), len(rows) * bool(batch)),
            batch + rows + columns,
        )
    a, b = _stretched(op, a, b, inner), _stretched(op, b, a, inner)

    def matrices(term: Term, *groups: str) -> Expr:
        x = _ordered(op, term, batch + "".join(groups))
        merged = [idioms.volume(sizes(term, group)) for group in groups]
        is_matrix = all(len(group) == 1 for group in groups)
        return x if is_matrix else idioms.reshape(op, x, [*sizes(term, batch), *merged])

    y = matrices(a, rows, inner) @ matrices(b, inner, columns)
    if not len(rows) == len(columns) == 1:
        shape = [*idioms.extents(op, y)[:-2], *sizes(a, rows), *sizes(b, columns)]
        y = idioms.reshape(op, y, shape)
    return Term(y, batch + rows + columns)


def _with_ones(op: Builder, x: Expr, axis: int, count: int) -> Expr:
    return op.Unsqueeze(x, list(range(axis, axis + count))) if count and x.rank else x


def _stretched(op: Builder, term: Term, other: Term, inner: str) -> Term:
    """Expands a summed axis of size 1, which Einsum broadcasts and MatMul does not."""

    def wanted(axis: int, letter: str) -> idioms.Extent:
        own = term.x.shape[axis]
        if letter not in inner or (isinstance(own, int) and own != 1):
            return 1
        there = other.letters.index(letter)
        return 1 if own == other.x.shape[there] else idioms.extent(op, other.x, there)

    shape = [wanted(axis, letter) for axis, letter in enumerate(term.letters)]
    is_full = all(size_is(size, 1) for size in shape)
    return term if is_full else Term(op.Expand(term.x, shape), term.letters)
