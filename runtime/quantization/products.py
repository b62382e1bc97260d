"""Chooses the products that `--precision int8` narrows, by what that does to a real gradient."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import names, opsets, walk
from acdc.ir.errors import Error
from acdc.passes.config.options import Options
from acdc.passes.report import Narrowing
from acdc.passes.result import Result, initial_state
from acdc.passes.training import eight_bits
from acdc.passes.training.eight_bits import Use
from acdc.runtime import feeds
from acdc.runtime.engine import Engine
from acdc.runtime.quantization.measurement import observe

LEAST_COSINE = 0.98
_LARGEST_ERROR = 0.08
_ROWS = 64  # of each operand, by which a product is judged
_SHRINKING = 0.75


class _Product:
    """Observes what 8 bits would do to one product, for the rows that it really gets."""

    def __init__(self, model: ir.Model, use: Use, operand: str, trained: Sequence[str]) -> None:
        self._model, self._use, self.reads, self.slopes = model, use, (operand,), trained

    def add(self, values: Mapping[str, Any], gradients: Mapping[str, Any]) -> None:
        rows = _some_rows(values[self.reads[0]])
        self.codes, self.error = eight_bits.coded(self._model, self._use, rows)


class _Gradient:
    """Observes the gradients of all trained weights, as one vector."""

    reads = ()

    def __init__(self, trained: Sequence[str]) -> None:
        self.slopes = trained

    def add(self, values: Mapping[str, Any], gradients: Mapping[str, Any]) -> None:
        self.vector = np.concatenate([gradients[n].ravel() for n in self.slopes], dtype=np.float64)

    def cosine(self, other: "_Gradient") -> float:
        a, b = self.vector, other.vector
        return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-300))


def chosen_products(
    compile: Callable[[Options], Result],
    options: Options,
    inputs: Mapping[str, Any],
    engine: Engine,
) -> tuple[Options, Narrowing]:
    """Narrows the most exact products, as many as a run shows to keep the gradient's direction."""
    exact = compile(options.without_update().with_flags(recompute=False, loss_alone=True))
    model, gradients, batch = exact.model, exact.report.gradients, _batch(exact, inputs)
    candidates = list(eight_bits.products(model))
    if not candidates:
        raise Error(
            "--precision int8 is for frozen float matrices, and there are none. Try --lora."
        )
    # An error in the forward pass moves the point where the gradient is taken, and does more harm.
    outputs, trained = list(model.graph.outputs), list(gradients)
    losses = [value for value in outputs if value.name not in gradients.values()]
    ahead = set(walk.needed_for(model.graph, losses))
    forward = {use for node, use in candidates if node in ahead}
    operands = {use: walk.inputs(node)[0] for node, use in candidates}
    products = {use: _Product(model, use, walk.name(x), trained) for use, x in operands.items()}
    model.graph.outputs.extend(x for x in dict.fromkeys(operands.values()) if x not in outputs)
    observe(model, gradients, [batch], [wanted := _Gradient(trained), *products.values()], engine)
    model.graph.outputs[:] = outputs
    usable = [use for use in products if products[use].error < _LARGEST_ERROR]
    usable.sort(key=lambda use: products[use].error)
    for uses in _ever_fewer(*([u for u in usable if (u in forward) == kind] for kind in (0, 1))):
        chosen = {use: products[use].codes for use in uses}
        eight_bits.narrow(variant := model.clone(), chosen)
        variant.meta.update(model.meta)  # so that it is opened as the step will be
        opsets.harmonize(variant)
        names.settle(variant)
        observe(variant, gradients, [batch], [found := _Gradient(trained)], engine)
        if (cosine := found.cosine(wanted)) >= LEAST_COSINE:
            narrowing = Narrowing(len(chosen), len(products), cosine)
            return options.with_flags(narrow_products=chosen), narrowing
    raise Error("in 8 bits, no layer of this model keeps its gradient. Leave --precision out.")


def _batch(step: Result, inputs: Mapping[str, Any]) -> dict[str, Any]:
    declared = {walk.name(value): value for value in step.model.graph.inputs}
    given = {name: feeds.to_array(tensor) for name, tensor in initial_state(step).items()}
    given |= feeds.checked({name: x for name, x in inputs.items() if name in declared}, declared)
    for name in (
        n for n, value in declared.items() if n not in given and not value.is_initializer()
    ):
        raise Error(f"--precision int8 measures on real data. Give --input for {name!r} too.")
    return given


def _ever_fewer(backward: list[Use], forward: list[Use]) -> Iterator[list[Use]]:
    for count in dict.fromkeys([len(forward), len(forward) // 2, len(forward) // 8]):
        if count:
            yield backward + forward[:count]
    while backward:
        yield backward
        backward = backward[: int(len(backward) * _SHRINKING)]


def _some_rows(x: NDArray[Any]) -> NDArray[Any]:
    rows = x.reshape(-1, x.shape[-1])
    rows = rows[rows.any(1)]  # a position without a label may have no gradient
    return rows[:: max(len(rows) // _ROWS, 1)] if len(rows) else np.ones((1, x.shape[-1]), x.dtype)
