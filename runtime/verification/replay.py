"""One step of a model on fixed inputs, which can be run again with some of its values moved."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import marks, walk
from acdc.ir.errors import RunError
from acdc.runtime.judge.agreement import Verdict
from acdc.runtime.judge.straight_through import QuantizedInterpreter, StaircaseError
from acdc.runtime.verification import finite_differences
from acdc.runtime.verification.finite_differences import Array

Moves = Mapping[str, Callable[[Array], Array]]
"""A function for each of some values of the main graph, which gives its replacement."""


class _Enough(Exception):
    """Ends a run once every target is known."""


class Replay:
    """Records a step. `outputs` has its outputs, and `known` its inputs and `watched` values."""

    def __init__(
        self,
        interpreter: QuantizedInterpreter,
        inputs: Mapping[str, Any],
        watched: Collection[str],
        stops: Collection[str],
    ) -> None:
        self._interpreter, self._inputs = interpreter, inputs
        self._main = interpreter.model.graph
        self._computed = {value.name for node in self._main for value in node.outputs}
        self._frozen: dict[ir.Value, list[Any]] = defaultdict(list)
        interpreter.reset()
        self.known = interpreter.state | dict(inputs)

        def record(value: ir.Value, content: Any) -> Any:
            if value.name in stops or _is_stop_gradient(value.producer()):
                self._frozen[value].append(content)
            if value.name in watched and value.graph is self._main:
                self.known[walk.name(value)] = content
            return content

        self.outputs = interpreter.run(inputs, record)
        self._roundings = interpreter.roundings

    def judge_gradient(self, weights: Mapping[str, Array], source: str, gradient: Array) -> Verdict:
        if source not in self.known:
            return Verdict("not checked", "the original lacks its source")
        return self.judge(weights, lambda at: {source: lambda _: at}, self.known[source], gradient)

    def judge(
        self, weights: Mapping[str, Array], move: Callable[[Array], Moves], at: Array, slope: Array
    ) -> Verdict:
        """Checks that the weighted sum of some values has that slope, as a function of `at`."""
        targets = [self.known[name] for name in weights]
        if not all(isinstance(x, np.ndarray) for x in (at, *targets)):
            return Verdict("not checked", "finite differences need tensors")
        if not all(np.isfinite(y).all() for y in targets):
            return Verdict("not checked", "the target is not finite on these inputs. Try --input")
        pairs = zip(weights.values(), targets, strict=True)
        terms = (w * y.astype(np.float64) * np.finfo(y.dtype).eps for w, y in pairs)
        rounding = 4 * sum(float(np.linalg.norm(term)) for term in terms)
        self._interpreter.held = self._roundings
        try:
            status, detail, _ = finite_differences.judge(
                lambda point: self._weighted_sum(weights, move(point)), at, slope, rounding
            )
        except StaircaseError as error:
            return Verdict("not checked", str(error))
        except RunError as error:
            return Verdict("not checked", f"the original fails beside these inputs: {error}")
        finally:
            self._interpreter.held = {}
        return Verdict(status, detail + ", with rounding errors held fixed" * bool(self._roundings))

    def _weighted_sum(self, weights: Mapping[str, Array], moves: Moves) -> float:
        replay = {value: iter(seen) for value, seen in self._frozen.items()}
        moved = {name: move(self.known[name]) for name, move in moves.items()}
        targets = {name: moved.get(name, self.known[name]) for name in weights}

        awaited = {name for name in weights if name in self._computed}

        def intercept(value: ir.Value, content: Any) -> Any:
            content = next(replay.get(value, iter(())), content)
            if value.graph is self._main:
                if value.name in moves:
                    content = moves[walk.name(value)](content)
                if value.name in targets:
                    targets[walk.name(value)] = content
                    awaited.discard(walk.name(value))
                if not awaited:
                    raise _Enough
            return content

        self._interpreter.reset()
        with suppress(_Enough):
            self._interpreter.run({**self._inputs, **moved}, intercept)
        return sum(float(np.vdot(weights[y], targets[y].astype(np.float64))) for y in weights)


def _is_stop_gradient(node: ir.Node | None) -> bool:
    return node is not None and (
        node.op_type == "StopGradient" or marks.role(node) == marks.Role.STOP_GRADIENT
    )
