"""The table of decompositions."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple, TypeVar

from acdc.ir import ops
from acdc.ir.errors import Error
from acdc.ir.schemas import OpKey

Function = TypeVar("Function", bound=Callable[..., Any])


class Decomposition(NamedTuple):
    function: Callable[..., Any]
    approximate: bool = False
    max_error: float | None = None


DECOMPOSITIONS: dict[OpKey, list[Decomposition]] = {}
"""The decompositions of each op, in the order in which they are tried."""


def register_decomposition(
    *op_names: str, approximate: bool = False, max_error: float | None = None
) -> Callable[[Function], Function]:
    """Decorates `rule(op, *inputs, **attributes)`, which returns the outputs in simpler ops.

    An op may have several. The latest is tried first, and one that raises `acdc.Error` is skipped.
    One that is `approximate` is used only with `--approximate`, and where no exact one will do.
    The summary quotes its `max_error`, a bound on the absolute error of the op's result.
    """
    if max_error is not None and not approximate:
        raise Error("max_error describes an approximation. Pass approximate=True with it.")

    def register(rule: Function) -> Function:
        for name in op_names:
            entry = Decomposition(rule, approximate, max_error)
            DECOMPOSITIONS.setdefault(ops.parse(name), []).insert(0, entry)
        return rule

    return register


def fallback(*op_names: str) -> Callable[[Function], Function]:
    """Registers an exact decomposition that is tried after those that the op has so far."""

    def register(rule: Function) -> Function:
        for name in op_names:
            DECOMPOSITIONS.setdefault(ops.parse(name), []).append(Decomposition(rule))
        return rule

    return register


FOR_TRAITS: dict[tuple[OpKey, str], list[Decomposition]] = {}
"""By op and trait, the decompositions that avoid the trait, and mostly keep the op."""


def without(op_names: str, *traits: str) -> Callable[[Function], Function]:
    """Registers a decomposition to try first on a node that is unwanted for one of these."""

    def register(rule: Function) -> Function:
        for key in product(map(ops.parse, op_names.split()), traits):
            FOR_TRAITS.setdefault(key, []).append(Decomposition(rule))
        return rule

    return register
