"""A tensor of too many axes, as its elements in a tensor of few, and its sizes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import Extent
from acdc.ir.errors import Error
from acdc.ir.shapes import Size


class Flat(NamedTuple):
    data: Expr
    """The elements in their order, in whatever shape."""
    sizes: Sequence[Extent]
    proven: Sequence[Size] = ()
    """What is proven about the sizes. A rule gets that, and need not return it."""

    @classmethod
    def of(cls, op: Builder, x: Expr) -> Self:
        return cls(x, idioms.extents(op, x), x.shape)

    @property
    def rank(self) -> int:
        return len(self.sizes)


_Rule = TypeVar("_Rule", bound=Callable[..., Flat | list[Flat]])
RULES: dict[str, Callable[..., Any]] = {}
"""Each op's `rule(merger, node, *inputs, **attributes)`, which takes and gives Flats."""


def rule(*op_types: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


@dataclass(frozen=True)
class Merger:
    op: Builder
    limit: int

    def shaped(self, data: Expr, sizes: Sequence[Extent]) -> Expr:
        if len(sizes) > self.limit:
            raise Error(f"it needs {len(sizes)} axes at least")
        is_static = all(isinstance(size, int) for size in sizes)
        if is_static and data.fact.static_shape == tuple(sizes):
            return data
        return idioms.reshape(self.op, data, sizes if sizes else self.op([], idioms.INT64))

    def merged(self, x: Flat, groups: Iterable[Iterable[int]]) -> Expr:
        """Reshapes `x` to one axis for each group of neighbouring axes."""
        return self.shaped(x.data, [idioms.volume(x.sizes[a] for a in group) for group in groups])

    def around(self, x: Flat, start: int, stop: int | None = None) -> tuple[Expr, int]:
        """Merges these axes, those before and those after into one each. Returns the axis too."""
        stop = start + 1 if stop is None else stop
        groups = range(start), range(start, stop), range(stop, x.rank)
        return self.merged(x, filter(None, groups)), int(start > 0)

    def along(self, x: Flat, axis: int, apply: Callable[[Expr, int], Expr]) -> Flat:
        """Applies what works along one axis, and may change its size."""
        data, inner = self.around(x, axis % x.rank)
        return self.resized(x, axis, apply(data, inner))

    def resized(self, x: Flat, axis: int, data: Expr) -> Flat:
        """Wraps the result of an op on `around(x, axis)`, which may have resized that axis."""
        sizes = list(x.sizes)
        sizes[axis] = idioms.extent(self.op, data, int(axis % x.rank > 0))
        return Flat(data, sizes)
