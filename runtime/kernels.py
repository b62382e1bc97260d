"""Single ops as cached onnxruntime sessions: the builder's back end for running at once."""

import logging
import re
import threading
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from acdc.ir import names, ops, opsets, schemas, verifier, walk
from acdc.ir.build import signatures
from acdc.ir.build.builder import Builder
from acdc.ir.effects.table import is_training_batch_norm
from acdc.ir.errors import Error
from acdc.ir.runtime_facts import RUNTIME_ERRORS, runtime_kernels
from acdc.passes.config.layers import with_policy
from acdc.passes.config.options import Options
from acdc.passes.context import Context
from acdc.passes.policy import findings
from acdc.runtime.engine import Engine, failures
from acdc.runtime.seeds import seed_afresh

OPSET = 21
"""Late enough that settings are inputs, and early enough that onnxruntime has every kernel."""

_KEPT = 4096  # kernels; each takes about 35 KB for each set of input types
_LOG = logging.getLogger("acdc")
_POOL = ThreadPoolExecutor(thread_name_prefix="acdc")  # it starts no thread until it is used


class Items(list[NDArray[Any]]):
    """The value of a sequence, which has a type even when it is empty."""

    def __init__(self, arrays: Sequence[NDArray[Any]], dtype: np.dtype[Any]) -> None:
        super().__init__(arrays)
        self.dtype = dtype


class Literal(NamedTuple):
    """An array that takes the type which the op needs, as Python's numbers and lists do."""

    array: Any


def type_of(value: NDArray[Any] | Items) -> ir.TypeProtocol:
    element = ir.TensorType(ir.DataType.from_numpy(value.dtype))
    return ir.SequenceType(element) if isinstance(value, Items) else element


def empty_model() -> ir.Model:
    graph = ir.Graph([], [], nodes=[], name="main", opset_imports={"": OPSET})
    return ir.Model(graph, ir_version=10, producer_name="acdc")


class _Plan(NamedTuple):
    session: ort.InferenceSession
    inputs: list[tuple[int, str, np.dtype[Any] | None]]
    """For each argument that is given: its place, its name, and a literal's type."""
    outputs: list[str]
    sequences: dict[int, np.dtype[Any]]


class Kernel:
    """One op with fixed attributes. It takes arrays, and returns a list of them."""

    def __init__(
        self, name: str, provider: str, outputs: int, attributes: Mapping[str, Any]
    ) -> None:
        if ops.parse(name)[0] == schemas.ACDC:
            raise Error(f"{name} has no kernel: a kernel takes values, and never a variable.")
        signatures.check_names(ops.parse(name), attributes)
        self._name, self._outputs, self._attributes = name, outputs, attributes
        self._engine = Engine(provider, threads=1, optimize=False)
        self._plans: dict[Hashable, _Plan] = {}
        self._lock = threading.Lock()
        self._needs_shapes = _is_expanded(ops.parse(name))
        self._may_run_elsewhere = provider != "cpu"

    def __call__(self, *arguments: Any) -> list[Any]:
        kinds = tuple([x.dtype if type(x) is np.ndarray else _kind(x) for x in arguments])
        if self._needs_shapes:
            kinds += tuple(map(_shape, arguments))
        session, inputs, outputs, sequences = self._plans.get(kinds) or self._plan(kinds, arguments)
        feeds = {
            name: arguments[place] if dtype is None else _converted(arguments[place], dtype)
            for place, name, dtype in inputs
        }
        try:
            results: list[Any] = session.run(outputs, feeds)
        except RUNTIME_ERRORS:
            with failures(f"{self._name} failed"):
                raise
        for index, dtype in sequences.items():
            results[index] = (
                results[index] if results[index] is None else Items(results[index], dtype)
            )
        return results

    def submit(self, *arguments: Any) -> Future[list[Any]]:
        """Runs the kernel on another thread, and returns a future."""
        return _POOL.submit(self, *arguments)

    def _plan(self, kinds: Hashable, arguments: Sequence[Any]) -> _Plan:
        with self._lock:
            if kinds not in self._plans:
                self._plans[kinds] = self._build(arguments)
            return self._plans[kinds]

    def _build(self, arguments: Sequence[Any]) -> _Plan:
        model = empty_model()
        op, graph = Builder(model), model.graph
        op.scope = "eager"
        is_typed = [isinstance(x, np.ndarray | Items) for x in arguments]
        given = [
            op(ir.Value(type=type_of(x))) if typed else x.array if isinstance(x, Literal) else x
            for x, typed in zip(arguments, is_typed, strict=True)
        ]
        fed = [
            None if x is None else ir.Value(name=f"input {place}", type=x.fact.type)
            for place, x in enumerate(op.lift(self._name, given))
        ]
        for value, x in zip(fed, arguments, strict=True):
            if value is not None and self._needs_shapes and _shape(x) is not None:
                value.shape = ir.Shape(_shape(x) or ())
        graph.inputs.extend(filter(None, fed))
        results = op[self._name](*fed, outputs=self._outputs, **self._attributes)
        *_, node = op.append(graph, *results)
        verifier.verify_node_types(node, op.shapes)
        _refuse_overwriting(node)
        seed_afresh(graph)
        graph.outputs.extend(result.value for result in results)
        opsets.harmonize(model)
        names.settle(model)
        self._note_fallback(model)
        session, outputs = self._engine.open(model), list(map(walk.name, graph.outputs))
        return _Plan(
            session,
            [
                (place, walk.name(value), None if is_typed[place] else value.dtype.numpy())
                for place, value in enumerate(fed)
                if value is not None and value.dtype is not None
            ],
            outputs,
            {outputs.index(name): dtype for name, dtype in sequence_types(session).items()},
        )

    def _note_fallback(self, model: ir.Model) -> None:
        """Logs a warning if the op falls back to the CPU, which onnxruntime does silently."""
        if not self._may_run_elsewhere:
            return
        provider = self._engine.provider
        context = Context(with_policy(Options(), {"target": provider}))
        if any(findings(model, context, ["no-kernel"])):
            self._may_run_elsewhere = False
            _LOG.warning("%s has no kernel for %s, so it runs on the CPU.", provider, self._name)


def _refuse_overwriting(node: ir.Node) -> None:
    if is_training_batch_norm(node) and len(node.outputs) < 3:
        raise Error("BatchNormalization in training mode needs outputs=3, for its new statistics.")


def sequence_types(session: ort.InferenceSession) -> dict[str, np.dtype[Any]]:
    """For each output that is a sequence, the type of its items."""
    found = ((o.name, re.search(r"seq\(tensor\((\w+)", o.type)) for o in session.get_outputs())
    return {name: ir.DataType[match[1].upper()].numpy() for name, match in found if match}


@cache
def _is_expanded(key: schemas.OpKey) -> bool:
    """Whether an op has no kernel, and so runs by a function body that may need every size."""
    return not any((kernel.domain, kernel.op_name) == key for kernel in runtime_kernels())


def _kind(argument: Any) -> object:
    if isinstance(argument, Items | np.ndarray):
        return type(argument), argument.dtype
    if isinstance(argument, Literal):
        return Literal, argument.array.dtype
    if argument is None or isinstance(argument, bool | int | float | np.generic):
        return None, type(argument)
    if not isinstance(argument, list | tuple | str):
        raise Error(f"a kernel takes arrays and numbers, and never a {type(argument).__name__}.")
    return list, np.asarray(argument).dtype.kind


def _shape(argument: Any) -> tuple[int, ...] | None:
    given = argument.array if isinstance(argument, Literal) else argument
    return None if given is None or isinstance(given, Items) else np.shape(given)


def _converted(literal: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    given = literal.array if type(literal) is Literal else literal
    if dtype.kind not in "iu":
        return np.asarray(given, dtype)
    array = np.asarray(given).astype(dtype)
    if not (array == given).all():
        raise Error(f"the constant {given!r} does not fit the type {dtype}.")
    return array


def kernel(name: str, *, provider: str = "cpu", outputs: int = 1, **attributes: Any) -> Kernel:
    """The kernel for an op, named `Type` or `domain::Type`. Equal calls return the same one."""
    settings = tuple([(key, _frozen(value)) for key, value in attributes.items()])
    with _MAKING:
        return _kernel(name, provider, outputs, settings)


_MAKING = threading.Lock()


@lru_cache(_KEPT)
def _kernel(
    name: str, provider: str, outputs: int, settings: tuple[tuple[str, Any], ...]
) -> Kernel:
    return Kernel(name, provider, outputs, {key: _thawed(value) for key, value in settings})


class _Array(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    data: bytes


def _frozen(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return _Array(value.dtype, value.shape, value.tobytes())
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _thawed(value: Any) -> Any:
    is_array = isinstance(value, _Array)
    return np.frombuffer(value.data, value.dtype).reshape(value.shape) if is_array else value
