"""State that ops read and write."""

import threading
from typing import Any, Self, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from acdc.frontend import mode, placement
from acdc.frontend.tensor import Tensor, as_array, ops, tensor
from acdc.ir.errors import Error


class Variable(Tensor):
    """A tensor of fixed type and shape that can be written. An op reads it when it takes it."""

    __slots__ = ("__weakref__", "_lock", "_was_written", "name")
    _group: placement.Group | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "Variable":
        if placement.current().group is None:
            return super().__new__(cls)
        if cls is not Variable:
            raise Error(f"{mode.site()}: replicas cannot distribute a subclass of Variable.")
        return super().__new__(_Distributed)

    def __init__(
        self, initial: Any, dtype: DTypeLike | None = None, name: str = "variable"
    ) -> None:
        now = mode.current()
        if now.in_function:
            raise Error(
                f"{mode.site()}: a traced function would make this variable once, and an eager one "
                "in every call. Make it outside, or under `with acdc.init_scope():`."
            )
        known = initial if now.scope is None else now.scope.evaluate(initial)
        self.name = name
        self._lock = threading.RLock()
        self._start(np.array(as_array(known, dtype)))

    def _start(self, array: NDArray[Any]) -> None:
        self._value, self._was_written = array, False

    def _companion(self, initial: Any, name: str) -> "Variable":
        """A new variable that lives where this one does."""
        with placement.entered(placement.Placement(self._group)):
            return Variable(initial, name=name)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype  # type: ignore[no-any-return]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape  # type: ignore[no-any-return]

    def numpy(self) -> Any:
        if mode.current().scope is not None:
            raise Error(
                f"{mode.site()}: the variable {self.name!r} would be read once, while tracing. "
                "Use it in ops, and acdc.cond in place of `if`."
            )
        return super().numpy()

    def assign(self, value: Any) -> Tensor:
        """Replaces the value. Like every write, it returns the new value."""
        return self._write("Assign", self._operand(value))

    def assign_add(self, value: Any) -> Tensor:
        return self._write("AssignAdd", self._operand(value))

    def assign_sub(self, value: Any) -> Tensor:
        return self._write("AssignSub", self._operand(value))

    def scatter_update(self, indices: Any, rows: Any) -> Tensor:
        return self._write("ScatterUpdate", tensor(indices), self._operand(rows))

    def scatter_add(self, indices: Any, rows: Any) -> Tensor:
        """Adds `rows` at `indices`. Rows with the same index add up."""
        return self._write("ScatterAdd", tensor(indices), self._operand(rows))

    def __iadd__(self, value: Any) -> Self:  # type: ignore[misc]
        self.assign_add(value)
        return self

    def __isub__(self, value: Any) -> Self:  # type: ignore[misc]
        self.assign_sub(value)
        return self

    def _operand(self, value: Any) -> Tensor:
        return tensor(value, None if isinstance(value, Tensor) else self.dtype)

    def _write(self, kind: str, *operands: Tensor) -> Tensor:
        if (scope := mode.current().scope) is not None:
            return cast(Tensor, scope.write(self, kind, operands))
        with self._lock:
            self._store(_written(kind, self, *operands).numpy())
            return Tensor(self._value)

    def _store(self, array: NDArray[Any]) -> None:
        if (array.dtype, array.shape) != (self.dtype, self.shape):
            raise Error(
                f"the variable {self.name!r} is {self.dtype}{list(self.shape)}, and cannot become "
                f"{array.dtype}{list(array.shape)}. Cast or reshape the value first."
            )
        self._value, self._was_written = array, True


class _Distributed(Variable):
    """A variable with a component for each replica. A trace holds only a handle to it."""

    def _start(self, array: NDArray[Any]) -> None:
        self._group, _, mirrors = placement.current()
        assert self._group is not None
        if mirrors:
            self._group.world.require_same({"variable": (self.name, array.dtype, array.shape)})
            array = self._group.world.from_first(array)
        # A write replaces a component, so until then they can be one array.
        self._components = dict.fromkeys(self._group.ranks, array)
        self._dtype_and_shape = array.dtype, array.shape
        self._was_written = True  # or a program would take one component for a constant

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype_and_shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._dtype_and_shape[1]

    @property
    def _value(self) -> Any:
        return self._components[self._rank()]

    @_value.setter
    def _value(self, array: Any) -> None:
        self._components[self._rank()] = array

    def _rank(self) -> int:
        group, rank, _ = placement.current()
        if group is not self._group or rank is None:
            raise Error(
                f"{mode.site()}: the variable {self.name!r} has one value for each replica, and "
                "this code runs in none of them. Call it through replicas.run()."
            )
        return rank

    def __repr__(self) -> str:
        return f"Variable({self.name!r}, {self.dtype}{list(self.shape)} in each replica)"


def _written(kind: str, old: Tensor, value: Tensor, rows: Tensor | None = None) -> Any:
    if rows is None:
        return value if kind == "Assign" else old + value if kind == "AssignAdd" else old - value
    places = ops.Unsqueeze(value.astype(np.int64), [-1])
    return ops.ScatterND(old, places, rows, reduction="add" if kind == "ScatterAdd" else "none")
