"""Runs one replica's training step in stages. MPI carries out the collectives between them."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from acdc.ir import walk
from acdc.ir.errors import Error
from acdc.passes.result import Result, stages_of
from acdc.runtime.engine import Engine
from acdc.runtime.replicas.world import World
from acdc.runtime.session import Session


class _Plan(NamedTuple):
    """The names of a stage's inputs, outputs and sums, without its graph."""

    inputs: list[str]
    outputs: list[str]
    sums: list[tuple[str, str]]


class ReplicaSession(Session):
    """One replica's session, for a `replicated` step. All ranks must run it equally often."""

    is_idle = False
    """Set while this replica's slice is empty. It is then fed any row, and contributes zeros."""

    def __init__(
        self,
        step: Result,
        world: World,
        *,
        provider: str = "cpu",
        threads: int | None = None,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        if not stages_of(step):
            raise Error("this step has no collectives, so its replicas would drift apart.")
        self._world, self._stages = world, stages_of(step)
        self._plans = [
            _Plan(_names(model.graph.inputs), _names(model.graph.outputs), sums)
            for model, sums in stages_of(step)
        ]
        super().__init__(step, provider=provider, threads=threads, custom_ops=custom_ops)

    def _open(self, engine: Engine, step: ir.Model) -> tuple[ort.InferenceSession, set[str]]:
        *earlier, last = (stage.model for stage in self._stages)
        del self._stages  # or the session would keep the graphs' weights alive
        engine = replace(engine, takes_turns=True)
        self._earlier = list(map(engine.open, earlier))
        # Each replica makes the update itself, and none may drift from the others.
        return super()._open(replace(engine, is_repeatable=engine.provider == "cuda"), last)

    def _execute(
        self, given: dict[str, Any], state: dict[str, Any], fetched: list[str], in_place: set[str]
    ) -> list[Any]:
        arrays = dict(given)
        results: dict[str, Any] = {}
        for session, plan in zip((*self._earlier, self._session), self._plans, strict=True):
            arrays |= {n: self._array(results[n]) for n in plan.inputs if n in results}
            fed = {name: arrays[name] for name in plan.inputs if name in arrays}
            held = {name: state[name] for name in plan.inputs if name in state}
            found = self._run_part(session, fed, held, plan.outputs, in_place)
            results.update(zip(plan.outputs, found, strict=True))
            for term, total in plan.sums:
                arrays[total] = self._added_up(self._array(results[term]))
        return [results[name] for name in fetched]

    def _added_up(self, term: Any) -> Any:
        """Sums a tensor over all ranks, in the memory that onnxruntime wrote it to."""
        array = np.require(term, requirements=["C", "W"])
        if self.is_idle:
            array.fill(0)
        self._world.add_up(array)
        return array


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [walk.name(value) for value in values]
