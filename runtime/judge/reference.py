"""What gives the right outputs, and what it gave for one set of inputs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import functions, names, walk
from acdc.ir.errors import RunError
from acdc.runtime.engine import Engine
from acdc.runtime.judge import agreement
from acdc.runtime.judge.agreement import Verdict
from acdc.runtime.judge.interpreter import Branch, Observer, Perturber
from acdc.runtime.judge.perturbation import Perturbation
from acdc.runtime.judge.precision import Precision, dependent_on_inputs
from acdc.runtime.judge.straight_through import QuantizedInterpreter
from acdc.runtime.seeds import seed_in_order

Arrays = Mapping[str, Any]


def made_repeatable(model: ir.Model) -> ir.Model:
    """Changes a model so that it gives the same when it runs whole as when it runs by nodes."""
    functions.inline(model)
    names.settle(model)
    seed_in_order(model.graph)
    for node in walk.nodes(model.graph):
        if node.op_type == "MatMulNBits":  # it would round its input, unless it runs alone
            node.attributes.pop("accuracy_level", None)
    return model


def sized_like(model: ir.Model, other: ir.Model) -> ir.Model:
    """A copy whose inputs have the sizes that the other model fixes."""
    copy, shapes = model.clone(), {value.name: value.shape for value in other.graph.inputs}
    for value in copy.graph.inputs:
        if (shape := shapes.get(value.name)) is None:
            continue
        own = value.shape if value.shape is not None and len(value.shape) == len(shape) else shape
        pairs = zip(own, shape, strict=True)
        value.shape = ir.Shape([n if isinstance(n, int) and n >= 0 else m for m, n in pairs])
    return copy


class Reference:
    """A model that runs one node at a time, so that no optimizer has a say in what is right."""

    perturbed_runs = 8
    """The most perturbed runs that are made to tell rounding from a fault."""

    def __init__(
        self,
        model: ir.Model,
        engine: Engine,
        watched: Collection[str] = (),
        state: Mapping[str, str] = {},
    ) -> None:
        """Takes the model over. Runs also return `watched` values, and each variable's next."""
        self.model, self.watched, self._state = made_repeatable(model), watched, state
        alone = replace(engine, optimize=False, threads=1, provider="cpu")
        self.interpreter = QuantizedInterpreter(self.model, alone)

    @cached_property
    def varying(self) -> set[ir.Value]:
        return dependent_on_inputs(self.model.graph)

    def run(
        self, inputs: Arrays, observe: Observer | None = None, perturb: Perturber | None = None
    ) -> dict[str, Any]:
        seen = {}

        def watch(value: ir.Value, content: Any) -> Any:
            content = observe(value, content) if observe else content
            if value.name in self.watched and value.graph is self.model.graph:
                seen[walk.name(value)] = content
            return content

        self.interpreter.reset()
        outputs = self.interpreter.run(inputs, watch, perturb)
        held = self.interpreter.state if self._state else {}
        return seen | {out: held[v] for v, out in self._state.items() if v in held} | outputs

    def case(self, inputs: Arrays, label: str = "") -> "Case":
        interpreter = self.interpreter
        expected = self.run(inputs)
        return Case(self, dict(inputs), expected, label, interpreter.work, interpreter.branches)


@dataclass
class Case:
    reference: Reference
    inputs: dict[str, Any]
    expected: dict[str, Any]
    label: str = ""
    """Says what inputs these are."""
    work: int = 0
    branches: set[Branch] = field(default_factory=set)
    is_ordinary: bool = False
    """True for made-up inputs at no extreme, which finite differences can take."""
    is_declared: bool = True
    """False if the inputs contradict the model's declaration, so that a runtime may refuse them."""
    _perturbed: dict[float, list[dict[str, Any]]] = field(
        default_factory=lambda: defaultdict(list), init=False
    )

    def judge(self, name: str, actual: Any, precision: Precision) -> Verdict:
        def perturbed() -> Iterator[Any]:
            return (run[name] for run in self._perturbed_runs(precision.roundoff) if name in run)

        return agreement.judge(self.expected[name], actual, precision, perturbed)

    def _perturbed_runs(self, roundoff: float) -> Iterator[dict[str, Any]]:
        runs, reference = self._perturbed[roundoff], self.reference
        for number in range(reference.perturbed_runs):
            if number == len(runs):
                errors = Perturbation(reference.varying, roundoff, number)
                try:
                    with np.errstate(all="ignore"):
                        runs.append(reference.run(self.inputs, errors.result, errors.operand))
                except RunError:
                    runs.append({})
            yield runs[number]
