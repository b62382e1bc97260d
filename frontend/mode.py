"""Where ops go: to kernels, or into a graph. Each thread has its own mode."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, Protocol


class Tracer(Protocol):
    """What tensors and variables ask of the `Scope` that traces them."""

    def call(self, name: str, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any: ...
    def snapshot(self, x: Any) -> Any: ...
    def write(self, variable: Any, kind: str, operands: Sequence[Any]) -> Any: ...
    def evaluate(self, x: Any) -> Any: ...


class Mode(NamedTuple):
    scope: Tracer | None = None
    """The scope that takes the ops. Without one they run at once."""
    home: Tracer | None = None
    """The scope of the enclosing `Graph`, to which `init_scope` lifts."""
    outermost: Tracer | None = None
    in_function: bool = False


_MODE = ContextVar("mode", default=Mode())  # noqa: B039  (a tuple)
current = _MODE.get


@contextmanager
def entered(mode: Mode) -> Iterator[None]:
    token = _MODE.set(mode)
    try:
        yield
    finally:
        _MODE.reset(token)


@contextmanager
def init_scope() -> Iterator[None]:
    """Lifts out of the function being traced, to the enclosing `Graph` or else to eager mode."""
    mode = current()
    with entered(mode._replace(scope=mode.home, in_function=False)):
        yield


def site() -> str:
    """The user's line of Python that is running."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("acdc.", "contextlib")):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
