"""Runs a model step by step, and keeps its state in onnxruntime's memory between steps."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from acdc.ir import interface, walk
from acdc.ir.effects.in_place import WORTH_BYTES, safe_variables
from acdc.ir.errors import Error, RunError, did_you_mean, in_file, some
from acdc.ir.files import checkpoint, init_model, load, paging
from acdc.ir.schemas import ACDC
from acdc.passes.result import Result, initial_state
from acdc.passes.training.optimizers import may_be_absent
from acdc.runtime import feeds
from acdc.runtime.engine import Engine, failures


class Session:
    """`Session(model).run(inputs)` returns the outputs by name, and carries state to the next call.

    `model` is the result of `rewrite`, a ModelProto, or a path, beside which the init model stands.
    """

    def __init__(
        self,
        model: Result | load.Source,
        *,
        provider: str = "cpu",
        threads: int | None = None,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        engine = Engine(provider, threads, custom_ops)
        self._path = None if isinstance(model, Result) else load.path_of(model)
        step = model.model if isinstance(model, Result) else load.load(model)
        with in_file(self._path):
            if any(node.domain == ACDC for node in walk.nodes(step.graph)):
                raise Error("it holds state ops, which are not plain ONNX. Rewrite it first.")
            pairs = interface.state_pairs(step)
            stored = (
                initial_state(model)
                if isinstance(model, Result)
                else init_model.read_beside(step, self._path)
            )
            self._session, safe = self._open(replace(engine, trains=self._trains(step)), step)
        self._device = provider
        self._inputs = {walk.name(v): _declaration(v) for v in step.graph.inputs}
        self._required = [walk.name(v) for v in step.graph.inputs if not v.is_initializer()]
        self._next = {walk.name(variable): walk.name(following) for variable, following in pairs}
        self._initial = {
            walk.name(v): feeds.to_array(tensor)
            for v, _ in pairs
            if (tensor := stored.get(walk.name(v), v.const_value)) is not None
        }
        self._outputs = [walk.name(value) for value in step.graph.outputs]
        added = {out for name, out in self._next.items() if out.startswith(name + interface.NEXT)}
        self._shown = [name for name in self._outputs if name not in (*added, interface.DONE)]
        # IOBinding holds numeric tensors only. Other models keep their state in NumPy arrays.
        self._binds = bool(pairs) and all(
            map(_is_numeric, (*step.graph.inputs, *step.graph.outputs))
        )
        # WebGPU lets no kernel read and write one buffer.
        self._overwritable = safe if self._binds and provider != "webgpu" else set()
        self._lock = threading.RLock()
        self._state: dict[str, Any] = {}
        self._untouched: set[str] = set()
        self._corrupted: set[str] = set()
        self.reset()

    @property
    def variables(self) -> list[str]:
        return list(self._next)

    def run(
        self, inputs: Mapping[str, Any] | None = None, outputs: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """Runs one step. Feeding a variable sets it; `.next` outputs come only on request."""
        with in_file(self._path):
            given = feeds.checked(inputs or {}, self._inputs)
            wanted = self._shown if outputs is None else self._known_outputs(outputs)
            if not self._next:  # nothing is shared, so threads can run at once
                self._require_inputs(given)
                with failures("the run failed"):
                    results = self._session.run(wanted or None, given)
                return dict(zip(wanted, results, strict=False))
            with self._lock:
                return self._step(given, wanted)

    def get_state(self) -> dict[str, Any]:
        """Returns a copy of each variable's present value."""
        with self._lock:
            self._refuse_if_corrupted(self._corrupted)
            return {name: np.array(self._array(value)) for name, value in self._state.items()}

    def set_state(self, values: Mapping[str, Any]) -> None:
        """Sets some of the variables."""
        for name in values:
            if name not in self._next:
                raise Error(f"the model has no variable {name!r}.{did_you_mean(name, self._next)}")
        held = self._held(feeds.checked(values, self._inputs))
        with self._lock:
            self._state.update(held)
            self._untouched -= held.keys()
            self._corrupted -= held.keys()

    def reset(self) -> None:
        """Returns every variable to its initial value."""
        with self._lock:
            self._state, self._corrupted = {}, set()
            self.set_state(self._initial)
            self._untouched = set(self._initial)

    def save_state(self, path: str | os.PathLike[str]) -> None:
        with self._lock:
            checkpoint.write(Path(path), present_state(self))

    def restore_state(self, path: str | os.PathLike[str]) -> None:
        absent = {name: x for name, x in self._initial.items() if may_be_absent(name)}
        saved = absent | checkpoint.read(Path(path))
        with in_file(path):
            if missing := [name for name in self._next if name not in saved]:
                raise Error(f"it holds no value for {some(missing)}. Is it another model's state?")
            self.set_state(saved)

    def _trains(self, step: ir.Model) -> bool:
        state, gradients = (
            interface.read_table(step.metadata_props, t) for t in ("state", "gradients")
        )
        return "step_count" in state or bool(gradients)

    def _open(self, engine: Engine, step: ir.Model) -> tuple[ort.InferenceSession, set[str]]:
        """Returns the step's session, and the variables that it may update in place."""
        return engine.open(step), safe_variables(step)

    def _known_outputs(self, names: Iterable[str]) -> list[str]:
        wanted = [names] if isinstance(names, str) else list(names)
        for name in wanted:
            if name not in self._outputs:
                raise Error(f"the model has no output {name!r}.{did_you_mean(name, self._outputs)}")
        return wanted

    def _require_inputs(self, given: Mapping[str, Any]) -> None:
        if missing := [name for name in self._required if name not in given]:
            variables = any(name in self._next for name in missing)
            hint = " A variable needs a first value, or the init model beside this one."
            raise Error(f"no value was given for {some(missing)}.{hint if variables else ''}")

    def _step(self, given: dict[str, Any], wanted: list[str]) -> dict[str, Any]:
        self._refuse_if_corrupted(self._corrupted - given.keys())
        fed = self._held({name: given.pop(name) for name in self._next if name in given})
        state = self._state | self._batched_zeros(given) | fed
        self._require_inputs(given | state)
        fetched = list(dict.fromkeys([*wanted, *self._next.values()]))
        in_place = {
            name for name in self._overwritable if state[name].tensor_size_in_bytes() >= WORTH_BYTES
        }
        # Set first, so that an interrupt between the run and the bookkeeping is caught too.
        exposed = {name for name in in_place if state[name] is self._state.get(name)}
        self._corrupted |= exposed
        try:
            with failures("the step failed"):
                results = dict(
                    zip(fetched, self._execute(given, state, fetched, in_place), strict=True)
                )
        except RunError as error:
            if exposed:
                raise RunError(f"{error} {_corrupted_message(exposed)}") from error
            raise
        self._state = {name: results[following] for name, following in self._next.items()}
        self._untouched, self._corrupted = set(), set()
        carried = set(self._next.values())
        arrays = {name: self._array(results[name]) for name in wanted}
        return {name: np.array(x) if name in carried else x for name, x in arrays.items()}

    def _execute(
        self, given: dict[str, Any], state: dict[str, Any], fetched: list[str], in_place: set[str]
    ) -> list[Any]:
        return self._run_part(self._session, given, state, fetched, in_place)

    def _run_part(
        self,
        session: ort.InferenceSession,
        given: dict[str, Any],
        state: dict[str, Any],
        fetched: list[str],
        in_place: set[str],
    ) -> list[Any]:
        if not self._binds:
            return list(session.run(fetched, given | state))
        binding = session.io_binding()
        contiguous = {name: np.asarray(array, order="C") for name, array in given.items()}
        for name, array in contiguous.items():
            binding.bind_cpu_input(name, array)
        for name, value in state.items():
            binding.bind_ortvalue_input(name, value)
        variable_of = {following: name for name, following in self._next.items()}
        for name in fetched:
            if variable_of.get(name) in in_place:
                binding.bind_ortvalue_output(name, state[variable_of[name]])
            else:
                binding.bind_output(name, self._device if name in variable_of else "cpu")
        session.run_with_iobinding(binding)
        # A buffer made from an array lives only as long as its first wrapper, so keep that one.
        results = zip(fetched, binding.get_outputs(), strict=True)
        return [state[variable_of[n]] if variable_of.get(n) in in_place else x for n, x in results]

    def _batched_zeros(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the zero states that no step has touched, resized to the inputs' batch."""
        resized = {}
        for name in self._untouched:
            sizes = feeds.named_sizes(given, self._inputs)
            initial, declared = self._initial[name], self._inputs[name].shape or ()
            shape = tuple(
                sizes.get(getattr(size, "value", ""), 1) if length == 1 else length
                for size, length in zip(declared, initial.shape, strict=False)
            )
            if len(shape) == initial.ndim and shape != initial.shape and not initial.any():
                resized[name] = np.zeros(shape, initial.dtype)
        return self._held(resized)

    def _held(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Returns private copies of arrays, in the memory where the state lives."""
        if self._device == "cpu":
            copies: Iterable[Any] = paging.copies(list(map(np.asarray, arrays.values())))
        else:  # one at a time, since each moves on
            copies = (paging.copies([np.asarray(array)])[0] for array in arrays.values())
        return dict(zip(arrays, map(self._bound, copies), strict=True))

    def _bound(self, copy: Any) -> Any:
        if not self._binds:
            return copy
        value = ort.OrtValue.ortvalue_from_numpy(copy, self._device)
        if self._device == "cpu":
            value.array = copy  # what `numpy()` gives would not keep this alive
        return value

    def _array(self, value: Any) -> Any:
        if not self._binds:
            return value
        return value.array if hasattr(value, "array") else value.numpy()

    def _refuse_if_corrupted(self, names: set[str]) -> None:
        if names:
            raise RunError(f"an earlier step failed. {_corrupted_message(names)}")


def present_state(session: Session) -> dict[str, Any]:
    """Returns the variables' values. On the CPU they are views, which the next step may change."""
    session._refuse_if_corrupted(session._corrupted)
    return {name: session._array(value) for name, value in session._state.items()}


def first_state(session: Session) -> Mapping[str, Any]:
    return session._initial


def _corrupted_message(names: set[str]) -> str:
    return (
        f"The step updates {some(sorted(names))} in place, so the state may be half written. "
        "Call set_state, restore_state or reset before going on."
    )


def _is_numeric(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and not value.type.dtype.is_string()


def _declaration(value: ir.Value) -> ir.Value:
    """Copies the type and shape alone, so that the session does not keep the weights alive."""
    return ir.Value(name=value.name, type=value.type, shape=value.shape)
