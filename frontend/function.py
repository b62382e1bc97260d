"""`function`: a Python function, traced once for each signature and run as one model."""

import functools
import inspect
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.frontend import mode, nests
from acdc.frontend.graph import Spec, finish
from acdc.frontend.program import Program
from acdc.frontend.scope import Scope, Symbolic, current_scope
from acdc.frontend.tensor import Tensor, tensor
from acdc.frontend.trace import Trace
from acdc.frontend.variable import Variable
from acdc.ir import walk
from acdc.ir.errors import Error
from acdc.runtime.feeds import fitted
from acdc.runtime.kernels import Items, type_of


class _Traced(NamedTuple):
    program: Program
    inputs: list[ir.Value]
    results: Any
    """The nesting of the results. Its leaves mean nothing."""
    arguments: Any
    """The variables whose ids are in the trace's key, which this keeps alive."""


def _is_data(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic | Tensor) and not isinstance(x, Variable)


def _content(x: Any) -> Any:
    return x._content() if isinstance(x, Tensor) else np.asarray(x)


def _signature_of(x: Any) -> Hashable:
    if _is_data(x):
        return _content(x).dtype, getattr(_content(x), "shape", None)
    if isinstance(x, Variable):
        return id(x)
    if not isinstance(x, Hashable):
        raise Error(f"an argument is a tensor, or else a constant that can be hashed, not {x!r}.")
    return type(x), x


class Function:
    def __init__(self, python: Callable[..., Any], signature: Sequence[Any] | None) -> None:
        functools.update_wrapper(self, python, updated=())
        self._python, self._specs = python, signature
        self._parameters = inspect.signature(python)
        self._traces: dict[Hashable, _Traced] = {}
        self._lock = threading.RLock()

    def __get__(self, instance: Any, owner: type) -> "Function":
        """Binds it as a method, which has traces of its own for each object."""
        if instance is None:
            return self
        bound = Function(self._python.__get__(instance, owner), self._specs)
        return vars(instance).setdefault(self._python.__name__, bound)  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = self._parameters.bind(*args, **kwargs)
        if current_scope() is not None:
            return self._inline(bound)
        traced, given = self._traced(bound)
        pairs = zip(traced.inputs, given, strict=True)
        feeds = {walk.name(value): fitted(_content(x), value) for value, x in pairs}
        return nests.refilled(traced.results, map(Tensor, traced.program.run(feeds)))

    def save(self, path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> list[Path]:
        """Write plain ONNX, for the signature, these arguments, or else the only call so far."""
        if args or kwargs or not self._parameters.parameters:
            return self._traced(self._parameters.bind(*args, **kwargs))[0].program.save(path)
        if self._specs is not None:
            return self._traced(self._parameters.bind(*self._specs))[0].program.save(path)
        if len(self._traces) != 1:
            raise Error(
                f"the function has {len(self._traces)} traces. Give save() example arguments, or "
                "give the function a signature."
            )
        return next(iter(self._traces.values())).program.save(path)

    def _inline(self, bound: inspect.BoundArguments) -> Any:
        with mode.entered(mode.current()._replace(in_function=True)):
            if self._specs is None:
                data = nests.mapped(lambda x: tensor(x) if _is_data(x) else x, bound.arguments)
            else:
                specs, given = self._matched(bound)
                typed = (
                    tensor(x, None if isinstance(x, Tensor) else spec.dtype)
                    for spec, x in zip(nests.leaves(specs), given, strict=True)
                )
                data = nests.refilled(specs, typed)
            return nests.mapped(_snapshot, self._run_python(data))

    def _matched(self, bound: inspect.BoundArguments) -> tuple[dict[str, Any], list[Any]]:
        """The signature by parameter, and what is given for each of its specs."""
        specs = dict(self._parameters.bind(*self._specs or ()).arguments)
        bound.apply_defaults()
        return specs, nests.leaves_like(specs, {name: bound.arguments[name] for name in specs})

    def _traced(self, bound: inspect.BoundArguments) -> tuple[_Traced, list[Any]]:
        if self._specs is None:
            arguments, key = bound.arguments, nests.structure(bound.arguments, _signature_of)
            given = list(filter(_is_data, nests.leaves(arguments)))
        else:
            (arguments, given), key = self._matched(bound), None
        if key not in self._traces:
            with self._lock:
                if key not in self._traces:
                    self._traces[key] = self._trace(arguments)
        return self._traces[key], given

    def _trace(self, arguments: dict[str, Any]) -> _Traced:
        scope, inputs, leaves = Scope(Trace()), [], []
        for name, x in nests.named_leaves(arguments):
            if isinstance(x, Spec):
                inputs.append(x.declare(scope.trace, name))
            elif _is_data(x):
                shape = None if isinstance(_content(x), Items) else ir.Shape(_content(x).shape)
                inputs.append(scope.trace.add_input(name, type_of(_content(x)), shape))
            leaves.append(Symbolic(scope, inputs[-1]) if isinstance(x, Spec) or _is_data(x) else x)
        supply = iter(leaves)
        with mode.entered(mode.Mode(scope, in_function=True)):
            results = self._run_python(nests.mapped(lambda _: next(supply), arguments))
            program = finish(scope, results)
        outline = nests.mapped(lambda x: None if x is None else True, results)
        variables = [x for x in leaves if isinstance(x, Variable)]
        return _Traced(program, [_declaration(value) for value in inputs], outline, variables)

    def _run_python(self, arguments: dict[str, Any]) -> Any:
        bound = inspect.BoundArguments(self._parameters, arguments)
        return self._python(*bound.args, **bound.kwargs)


def _snapshot(x: Any) -> Tensor | None:
    return None if x is None else tensor(x)


def _declaration(value: ir.Value) -> ir.Value:
    return ir.Value(name=value.name, type=value.type, shape=value.shape)


def function(
    python: Callable[..., Any] | None = None, *, signature: Sequence[Any] | None = None
) -> Any:
    """Decorates a function of tensors, to be traced. `signature` has `Spec`s for its parameters."""
    if python is None:
        return functools.partial(function, signature=signature)
    return Function(python, signature)
