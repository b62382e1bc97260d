"""`Graph`: the same code, building a model that is run later."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from acdc.frontend import mode, nests
from acdc.frontend.program import Program
from acdc.frontend.scope import Scope, Symbolic, current_scope
from acdc.frontend.tensor import Tensor, as_array
from acdc.frontend.trace import Trace
from acdc.ir import walk
from acdc.ir.errors import Error
from acdc.runtime.feeds import fitted


@dataclass(frozen=True)
class Spec:
    """The shape and type of an input. A size may be None, or a name that stands for one size."""

    shape: Sequence[int | str | None] | None
    dtype: DTypeLike = np.float32

    def declare(self, trace: Trace, name: str) -> ir.Value:
        type = ir.TensorType(ir.DataType.from_numpy(np.dtype(self.dtype)))
        return trace.add_input(name, type, None if self.shape is None else ir.Shape(self.shape))


def finish(scope: Scope, results: Any) -> Program:
    """Ends a trace with `results` as its outputs, named after their keys or else `output`."""
    named = nests.named_leaves(results, "" if isinstance(results, dict) else "output")
    present = {name: x for name, x in named if x is not None}
    given = [x if isinstance(x, Tensor) else as_array(x) for x in present.values()]
    return scope.trace.program(list(zip(present, scope.outputs(given), strict=True)))


class Graph:
    """Inside `with Graph() as graph:`, ops build a model."""

    def __init__(self) -> None:
        self._scope = Scope(Trace())
        self._blocks: list[AbstractContextManager[None]] = []
        self._programs: dict[object, tuple[list[Any], Program]] = {}
        self._size = 0

    def __enter__(self) -> Self:
        scope = self._scope
        self._blocks.append(
            mode.entered(mode.Mode(scope, scope, mode.current().outermost or scope))
        )
        self._blocks[-1].__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._blocks.pop().__exit__(None, None, None)

    def input(
        self, name: str, shape: Sequence[int | str | None], dtype: DTypeLike = np.float32
    ) -> Tensor:
        return Symbolic(self._scope, Spec(shape, dtype).declare(self._scope.trace, name))

    def run(self, outputs: Any = None, feeds: Mapping[Tensor, Any] | None = None) -> Any:
        """Runs the graph, with every effect in order. Returns arrays, nested as `outputs` is."""
        given = {}
        for x, content in (feeds or {}).items():
            if not isinstance(x, Symbolic) or x.scope is not self._scope or x.node is not None:
                raise Error(f"only what this Graph's input() returned can be fed, not {x!r}.")
            given[walk.name(x.value)] = fitted(content, x.value)
        return nests.refilled(outputs, self._program(outputs).run(given))

    def save(self, path: str | os.PathLike[str], outputs: Any) -> list[Path]:
        return self._program(outputs).save(path)

    def _program(self, outputs: Any) -> Program:
        graph, key = self._scope.graph, nests.structure(outputs, id)
        if len(graph) != self._size:
            self._programs.clear()
        if key not in self._programs:
            with self:
                program = finish(self._scope, outputs)
            self._programs[key] = nests.leaves(outputs), program  # their ids must stay theirs
            self._size = len(graph)
        return self._programs[key][1]


@contextmanager
def control_dependencies(tensors: Iterable[Tensor]) -> Iterator[None]:
    """The ops inside run after those that made these tensors. Eager ops do so anyway."""
    if (scope := current_scope()) is None:
        yield
        return
    with scope.awaiting([x for x in tensors if isinstance(x, Symbolic)]):
        yield
