"""Which replicas get a new variable, and in which of them code runs. Each thread has its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from acdc.runtime.replicas.world import World


@dataclass(frozen=True, eq=False)
class Group:
    world: World
    ranks: range
    """The ranks of the replicas that live in this process."""


class Placement(NamedTuple):
    group: Group | None = None
    rank: int | None = None
    """The rank of the running replica, or None outside any."""
    mirrors: bool = False
    """Whether all processes are here together, so that they can agree on an initial value."""


_PLACEMENT = ContextVar("placement", default=Placement())  # noqa: B039  (a tuple)
current = _PLACEMENT.get


@contextmanager
def entered(placement: Placement) -> Iterator[None]:
    token = _PLACEMENT.set(placement)
    try:
        yield
    finally:
        _PLACEMENT.reset(token)
