"""Wraps a graph value for the builder, with operators and what is proven about it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir.errors import Error
from acdc.ir.shapes import Fact, Shapes, Size
from acdc.ir.shapes.causes import why_no_rank


class _Builder(Protocol):
    """What an expression asks of the builder that made it."""

    shapes: Shapes

    def __getattr__(self, op_type: str) -> Callable[..., Any]: ...
    def __getitem__(self, name: str) -> Callable[..., Any]: ...


class Expr:
    """What `op.Foo(...)` takes and returns. `value` is the onnx-ir value."""

    __slots__ = ("_op", "value")
    __array_ufunc__ = None  # so that `numpy_scalar * expr` comes to __rmul__

    def __init__(self, op: _Builder, value: ir.Value) -> None:
        self._op = op
        self.value = value

    @property
    def fact(self) -> Fact:
        return self._op.shapes[self.value]

    @property
    def dtype(self) -> ir.DataType | None:
        return self.fact.dtype

    @property
    def shape(self) -> tuple[Size, ...]:
        """The proven sizes: each an int, or a symbol that equals only what is proven equal."""
        shape = self.fact.shape
        if shape is None:
            why = why_no_rank(self._op.shapes, self.value)
            raise Error(f"the rank of {self.value.name!r} is not known{why}")
        return shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> NDArray[Any] | None:
        """The value, if it is small and known before the run."""
        return self.fact.constant

    def _apply(self, op_type: str, *operands: Any) -> Expr:
        result: Expr = self._op[op_type](*operands)
        return result

    def __add__(self, other: Any) -> Expr:
        return self._apply("Add", self, other)

    def __radd__(self, other: Any) -> Expr:
        return self._apply("Add", other, self)

    def __sub__(self, other: Any) -> Expr:
        return self._apply("Sub", self, other)

    def __rsub__(self, other: Any) -> Expr:
        return self._apply("Sub", other, self)

    def __mul__(self, other: Any) -> Expr:
        return self._apply("Mul", self, other)

    def __rmul__(self, other: Any) -> Expr:
        return self._apply("Mul", other, self)

    def __truediv__(self, other: Any) -> Expr:
        return self._apply("Div", self, other)

    def __rtruediv__(self, other: Any) -> Expr:
        return self._apply("Div", other, self)

    def __matmul__(self, other: Any) -> Expr:
        return self._apply("MatMul", self, other)

    def __neg__(self) -> Expr:
        return self._apply("Neg", self)

    def __lt__(self, other: Any) -> Expr:
        return self._apply("Less", self, other)

    def __gt__(self, other: Any) -> Expr:
        return self._apply("Greater", self, other)

    def __bool__(self) -> bool:
        raise Error(f"{self.value.name!r} has no value while the graph is built. Use op.Where.")

    def __repr__(self) -> str:
        return f"Expr({self.value.name!r})"


Results = Expr | tuple[Expr | None, ...]
"""What a rule returns: a value for each output, or None for one that it cannot compute."""
