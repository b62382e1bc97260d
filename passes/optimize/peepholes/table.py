"""The table of peepholes, in the order in which they are tried."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from acdc.ir.build.expr import Expr
from acdc.passes.optimize.patterns import Pattern

_Replace = TypeVar("_Replace", bound=Callable[..., Expr | None])
Find = Callable[..., Any]

PEEPHOLES: list[Pattern] = []
FOR_FINITE_VALUES: list[Pattern] = []


def peephole(
    *finds: Find, shared: bool = True, table: list[Pattern] = PEEPHOLES
) -> Callable[[_Replace], _Replace]:
    """Decorates the replacement of these patterns."""

    def register(replace: _Replace) -> _Replace:
        table.extend(Pattern(find, replace, tolerance=0, shared=shared) for find in finds)
        return replace

    return register


def on_x(op_types: Iterable[str], after: Sequence[str] = ("",)) -> list[Find]:
    """Patterns for each of these ops on `x`, or on what each of the ops `after` makes of `x`."""

    def find(outer: str, inner: str) -> Find:
        return lambda op, x: op[outer](op[inner](x, ...) if inner else x, ...)

    return [find(outer, inner) for outer in op_types for inner in after]
