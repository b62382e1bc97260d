"""A finished trace: rewritten, and run on onnxruntime against the variables that it uses."""

import os
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import onnxruntime as ort

from acdc.frontend.variable import Variable
from acdc.ir import names, opsets, walk
from acdc.ir.errors import Error, some
from acdc.ir.variables import Variables, is_write
from acdc.passes.config.options import Options
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.result import Result, compile_loaded
from acdc.runtime.engine import Engine, failures
from acdc.runtime.kernels import Items, sequence_types
from acdc.runtime.seeds import seed_afresh


class _Runnable(NamedTuple):
    session: ort.InferenceSession | None
    constant: list[Variable]
    fed: dict[str, Variable]
    updates: dict[str, Variable]
    sequences: dict[str, Any]


class Program:
    """A traced model, which takes each variable as an input, and those variables."""

    def __init__(self, model: ir.Model, variables: Mapping[str, Variable]) -> None:
        model.graph.inputs[:] = [
            v for v in model.graph.inputs if v.uses() or v.name not in variables
        ]
        opsets.harmonize(model)
        names.settle(model)
        inputs, handles = {walk.name(v): v for v in model.graph.inputs}, Variables(model)
        writes = filter(is_write, walk.nodes(model.graph))
        written = {handles.of(node.inputs[0]) for node in writes}
        self._model = model
        self._variables = {name: variables[name] for name in inputs if name in variables}
        self._needed = [name for name, v in inputs.items() if name not in variables and v.uses()]
        # In one order for all programs, so that no two wait for each other's locks.
        self._written = sorted(
            (v for n, v in self._variables.items() if inputs[n] in written), key=id
        )
        self._outputs = list(map(walk.name, model.graph.outputs))
        self._runnable: _Runnable | None = None

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        return self._rewritten(self._variables.values(), prune=False).save(path)

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        if missing := [name for name in self._needed if name not in feeds]:
            raise Error(f"no value was given for {some(missing)}.")
        with ExitStack() as locks:
            for variable in self._written:
                locks.enter_context(variable._lock)
            runnable = self._runnable
            if runnable is None or any(variable._was_written for variable in runnable.constant):
                runnable = self._runnable = self._open()
            if runnable.session is None:
                return []
            given = {name: feeds[name] for name in self._needed}
            given |= {name: variable._content() for name, variable in runnable.fed.items()}
            with failures("the traced program failed"):
                results = runnable.session.run([*self._outputs, *runnable.updates] or None, given)
            count = len(self._outputs)
            for variable, array in zip(runnable.updates.values(), results[count:], strict=False):
                variable._store(array)
        return [
            Items(x, runnable.sequences[name]) if isinstance(x, list) else x
            for name, x in zip(self._outputs, results, strict=False)
        ]

    def _open(self) -> _Runnable:
        """Compiles the model, with each variable that was never written as a constant."""
        written = set(self._written)
        constant = {v for v in self._variables.values() if v not in written and not v._was_written}
        result = self._rewritten(constant, prune=True)
        graph = result.model.graph
        fed = {
            walk.name(v): self._variables[v.name] for v in graph.inputs if v.name in self._variables
        }
        updates = {following: fed[name] for name, following in result.report.state.items()}
        seed_afresh(graph)
        session = Engine().open(result.model) if graph.outputs else None
        return _Runnable(
            session, list(constant), fed, updates, sequence_types(session) if session else {}
        )

    def _rewritten(self, stored: Collection[Variable], prune: bool) -> Result:
        model, chosen = self._model.clone(), set(stored)
        inputs = list(model.graph.inputs)
        model.graph.inputs.clear()
        for value in inputs:
            variable = self._variables.get(walk.name(value))
            if variable is not None and variable in chosen:
                value.const_value = ir.tensor(variable._content())
                model.graph.register_initializer(value)
            elif value.uses() or not prune:
                model.graph.inputs.append(value)
        return compile_loaded(model, None, Options(), default_pipeline())
