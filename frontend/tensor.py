"""Tensors, and the one call through which every op goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from acdc.frontend import mode
from acdc.frontend.indexing import indexed
from acdc.ir import ops as op_names
from acdc.ir.build import signatures
from acdc.ir.errors import Error
from acdc.runtime.kernels import Items, Literal, kernel

Axes = int | Sequence[int] | None

_PYTHON_TYPES = {"f": np.float32, "i": np.int64}


def call(name: str, /, *inputs: Any, **keywords: Any) -> Any:
    """Run an op, or add it to the graph. It takes what the builder's ops take."""
    inputs = tuple(signatures.spread(op_names.parse(name), inputs, _rank))
    if keywords and any(map(_holds_tensors, keywords.values())):
        given = {key: value for key, value in keywords.items() if key != "outputs"}
        inputs, attributes = signatures.bind(op_names.parse(name), inputs, given)  # type: ignore[assignment]
        keywords = attributes | {key: keywords[key] for key in keywords.keys() - given.keys()}
    if (scope := mode.current().scope) is not None:
        return scope.call(name, [_joined(x) for x in inputs], keywords)
    results = kernel(name, **keywords)(
        *[x._value if type(x) is Tensor else _fed(x) for x in inputs]
    )
    return tuple(map(Tensor, results)) if "outputs" in keywords else Tensor(results[0])


def _holds_tensors(x: Any) -> bool:
    return isinstance(x, Tensor) or (isinstance(x, list | tuple) and any(map(_holds_tensors, x)))


def _rank(x: Any) -> int | None:
    try:
        return x.ndim if isinstance(x, Tensor | np.ndarray) else None
    except Error:  # a traced tensor of unknown rank
        return 1


def _joined(x: Any) -> Any:
    """A list of sizes of which some are tensors, as one vector."""
    if isinstance(x, Tensor) or not _holds_tensors(x):
        return x
    if (rank := max(_rank(item) or 0 for item in x)) > 1:
        raise Error(
            f"{mode.site()}: a list in place of an input is one vector, and cannot hold a tensor "
            f"of rank {rank}. Join the tensors with ops.Concat."
        )
    return ops.Concat(*(ops.Reshape(n, [-1]) if isinstance(n, Tensor) else [n] for n in x), axis=0)


def _fed(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return Literal(x)
    x = x if isinstance(x, float | int) else _joined(x)
    return x._content() if isinstance(x, Tensor) else x


class _Ops:
    """`ops.Relu(x)` is a standard op, and `ops["domain::Type"](x)` any other."""

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return self.__dict__.setdefault(op_type, self[op_type])  # type: ignore[no-any-return]

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return partial(call, name)


ops = _Ops()


def _operators(formula: Callable[[Any, Any], Any]) -> tuple[Callable[..., Tensor], ...]:
    """An operator's method, and its reflection."""

    def apply(*operands: Any) -> Any:
        if any(x is None for x in operands):
            raise Error(f"{mode.site()}: None is no number. For an open size, use ops.Shape(x)[i].")
        if not (numbers := [x for x in operands if isinstance(x, Tensor) and x._is_number]):
            return formula(*operands)
        others = [x for x in operands if isinstance(x, Tensor | np.ndarray)]
        typed = [x for x in others if not getattr(x, "_is_number", False)]
        dtype = typed[0].dtype if typed else np.int64
        if np.dtype(dtype).kind != "f" and any(map(_is_float, operands)):
            dtype = np.float32
        result = formula(*(x.astype(dtype) if isinstance(x, Tensor) else x for x in operands))
        return result if typed else numbers[0]._as_number(result)

    return apply, (lambda x, other: apply(other, x))


def _is_float(x: Any) -> bool:
    return isinstance(x, float) or (isinstance(x, Tensor) and x.dtype.kind == "f")


def _are_integers(*operands: Any) -> bool:
    return all(x.dtype.kind in "iu" for x in operands if isinstance(x, Tensor))


def _divide(a: Any, b: Any) -> Any:
    if _are_integers(a, b):  # Div would truncate
        a, b = (x.astype(np.float32) if isinstance(x, Tensor) else x for x in (a, b))
    return ops.Div(a, b)


def _floor_divide(a: Any, b: Any) -> Any:
    return ops.Div(a - ops.Mod(a, b), b) if _are_integers(a, b) else ops.Floor(ops.Div(a, b))


def _remainder(a: Any, b: Any) -> Any:
    return ops.Mod(a, b) if _are_integers(a, b) else a - _floor_divide(a, b) * b


def _power(base: Any, exponent: Any) -> Any:
    return ops.Pow(base if isinstance(base, Tensor) else ops.CastLike(base, exponent), exponent)


class Tensor:
    """What ops take and return. In eager mode it has a value, and converts to a NumPy array."""

    __slots__ = ("_value",)
    _is_number = False
    __array_priority__ = 100  # so that `array + tensor` comes to __radd__

    def __init__(self, value: Any) -> None:
        self._value = value

    def _content(self) -> Any:
        """An array, or the items of a sequence, or None for an empty optional."""
        return self._value

    def _as_number(self, result: Tensor) -> Tensor:
        return result

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._content().dtype  # type: ignore[no-any-return]

    @property
    def shape(self) -> tuple[int | None, ...]:
        """None stands for a size that is known only at run time. `ops.Shape` gives that."""
        return self._content().shape  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Tensor:
        return ops.Transpose(self)  # type: ignore[no-any-return]

    def numpy(self) -> Any:
        """The value, read-only. That of a sequence is a list."""
        content = self._content()
        if isinstance(content, Items):
            return list(map(_read_only, content))
        return None if content is None else _read_only(content)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return ops.Cast(self, to=ir.DataType.from_numpy(np.dtype(dtype)))  # type: ignore[no-any-return]

    def sum(self, axis: Axes = None, keepdims: bool = False, **numpys: Any) -> Any:
        if numpys:  # `numpy.sum` calls this with its own keywords, and returns an array
            return self.numpy().sum(axis, keepdims=keepdims, **numpys)
        counted = self.astype(np.int64) if self.dtype == np.bool_ else self
        return _reduced(ops.ReduceSum, counted, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False, **numpys: Any) -> Any:
        if numpys:
            return self.numpy().mean(axis, keepdims=keepdims, **numpys)
        real = self.astype(np.float32) if self.dtype.kind in "biu" else self
        return _reduced(ops.ReduceMean, real, axis, keepdims)

    def reshape(self, *shape: Any) -> Tensor:
        """Reshapes as NumPy does. A size may be a tensor."""
        sizes = list(shape[0] if len(shape) == 1 and isinstance(shape[0], list | tuple) else shape)
        has_zero = any(not isinstance(size, Tensor) and size == 0 for size in sizes)
        return ops.Reshape(self, sizes, allowzero=has_zero)  # type: ignore[no-any-return]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy().item())

    def __float__(self) -> float:
        return float(self.numpy().item())

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise TypeError(f"a tensor of shape {self.shape} has no length. Use ops.Shape.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        return indexed(ops, self, key)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._content()!r})"

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec) if spec else str(self)

    __add__, __radd__ = _operators(ops.Add)
    __sub__, __rsub__ = _operators(ops.Sub)
    __mul__, __rmul__ = _operators(ops.Mul)
    __truediv__, __rtruediv__ = _operators(_divide)
    __floordiv__, __rfloordiv__ = _operators(_floor_divide)
    __mod__, __rmod__ = _operators(_remainder)
    __pow__, __rpow__ = _operators(_power)
    __matmul__, __rmatmul__ = _operators(ops.MatMul)
    __and__, __rand__ = _operators(ops.And)
    __or__, __ror__ = _operators(ops.Or)
    __xor__, __rxor__ = _operators(ops.Xor)
    __lt__, __gt__ = _operators(ops.Less)
    __le__, __ge__ = _operators(ops.LessOrEqual)
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None else ops.Equal(self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None else ops.Not(self == other)

    def __neg__(self) -> Any:
        return ops.Neg(self)

    def __abs__(self) -> Any:
        return ops.Abs(self)

    def __invert__(self) -> Any:
        return ops.Not(self)


def _reduced(reduce: Callable[..., Tensor], x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    if axis is None:
        return reduce(x, keepdims=int(keepdims))
    axes = np.ravel(axis).tolist()
    return reduce(x, axes, keepdims=int(keepdims)) if axes else x


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view


def as_array(x: Any, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """Converts to an array. Python's floats become float32, and its integers int64."""
    array = np.asarray(x)
    if array.dtype == object and not all(isinstance(item, str) for item in array.flat):
        raise Error(f"a tensor is made from an array, a number or a list of those, not {x!r}.")
    if dtype is None and not isinstance(x, np.ndarray | np.generic | Tensor):
        dtype = _PYTHON_TYPES.get(array.dtype.kind)
    wanted = object if array.dtype.kind == "U" else dtype or array.dtype
    converted = array.astype(wanted, copy=False)
    if converted.dtype.kind in "iu" and converted is not array and (converted != array).any():
        raise Error(f"{x!r} does not fit the type {converted.dtype}.")
    return converted


def tensor(x: Any, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor with a copy of an array, a number or a list, or with a variable's present value."""
    scope = mode.current().scope
    if not isinstance(x, Tensor):
        copy = np.array(as_array(x, dtype))
        return Tensor(copy) if scope is None else cast(Tensor, scope.snapshot(copy))
    snapshot: Tensor = Tensor(x._content()) if scope is None else scope.snapshot(x)
    return snapshot if dtype is None or snapshot.dtype == dtype else snapshot.astype(dtype)
