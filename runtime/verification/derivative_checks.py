"""Each kind of derivative, as a claim about a slope that finite differences can judge."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from acdc.passes.config.options import Options
from acdc.passes.report import Report
from acdc.runtime.judge.agreement import Verdict
from acdc.runtime.verification.finite_differences import Array, typical_size
from acdc.runtime.verification.replay import Moves, Replay


class DerivativeChecks:
    """Checks all derivatives of a model. `feeds` has a value for each seed and tangent."""

    def __init__(
        self, options: Options, report: Report, known: Mapping[str, Any], given: Mapping[str, Any]
    ) -> None:
        self._kind, self._report = options.gradient.derivative, report
        self._random = np.random.default_rng(0)
        self.feeds = {name: self._like(known[y], 1) for y, name in report.seeds.items()}
        for x, name in report.tangents.items():
            self.feeds[name] = self._like(known[x], typical_size(known[x]))
        self.feeds |= {name: given[name] for name in self.feeds if name in given}
        self._seeds = {
            y: self.feeds[report.seeds[y]] if y in report.seeds else _fixed_seed(options, known[y])
            for y in options.gradient.grad
        }

    def run(
        self,
        actual: Mapping[str, Any],
        original: Replay,
        rewritten: Callable[[], Replay],
        count: int | None,
    ) -> Iterator[tuple[str, Verdict]]:
        """Yields a verdict on each gradient and derivative, or on `count` of each kind.

        A second derivative is judged by the rewritten model's first, which is checked too.
        """
        for source, output in _spread(self._report.gradients, count):
            yield output, original.judge_gradient(self._seeds, source, actual[output])
        if self._report.derivatives:
            replay = rewritten() if self._report.gradients else original
            judge = {"jvp": self._jvp, "hvp": self._hvp}.get(self._kind, self._matrix)
            for name, output in _spread(self._report.derivatives, count):
                yield output, judge(replay, name, actual[output])

    def _jvp(self, replay: Replay, target: str, product: Array) -> Verdict:
        def shifted(tangent: Array, step: Array, x: Array) -> Array:
            return np.asarray(x + step * tangent, x.dtype)

        def move(step: Array) -> Moves:
            tangents = self._report.tangents.items()
            return {x: partial(shifted, self.feeds[name], step) for x, name in tangents}

        weights = self._like(product, 1)
        return replay.judge(
            {target: weights}, move, np.zeros(()), np.array(np.vdot(weights, product))
        )

    def _hvp(self, replay: Replay, source: str, product: Array) -> Verdict:
        gradients, tangents = self._report.gradients, self._report.tangents
        weights = {gradients[x]: self.feeds[name] for x, name in tangents.items()}
        return replay.judge_gradient(weights, source, product)

    def _matrix(self, replay: Replay, source: str, matrix: Array) -> Verdict:
        target = self._report.gradients.get(source) or next(iter(self._seeds))
        weights = self._like(replay.known[target], 1)
        row = np.tensordot(weights, matrix, weights.ndim)
        return replay.judge_gradient({target: weights}, source, row)

    def _like(self, x: Any, size: float) -> Any:
        if not isinstance(x, np.ndarray):
            return x and [self._like(item, size) for item in x]
        return np.asarray(size * self._random.standard_normal(x.shape), x.dtype)


def _spread(outputs: Mapping[str, str], count: int | None) -> list[tuple[str, str]]:
    return list(outputs.items())[:: -(-len(outputs) // count) if count and outputs else 1]


def _fixed_seed(options: Options, y: Any) -> Any:
    if not isinstance(y, np.ndarray):
        return y
    if options.gradient.seed == "argmax" and y.ndim:
        return np.arange(y.shape[-1]) == y.argmax(-1)[..., None]
    return np.ones_like(y)
