"""Chooses the products that `--precision int8` narrows, by what that does to a real gradient."""

import gc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import names, opsets, walk
from acdc.ir.errors import Error
from acdc.ir.interface import Interface
from acdc.ir.shapes import Shapes
from acdc.passes.config.options import Options
from acdc.passes.report import Narrowing
from acdc.passes.result import Result, initial_state
from acdc.passes.training import eight_bits
from acdc.passes.training.eight_bits import Use
from acdc.runtime import feeds
from acdc.runtime.engine import Engine, failures

LEAST_COSINE = 0.98
_LARGEST_ERROR = 0.08
_ROWS = 64  # of each operand, by which a product is judged
_SHRINKING = 0.75


def calibrated(
    compile: Callable[[Options], Result],
    options: Options,
    inputs: Mapping[str, Any],
    engine: Engine,
) -> tuple[Options, Narrowing]:
    """The most exact products are narrowed, as many as keep the gradient's direction."""
    exact = compile(options.without_update().with_flags(recompute=False, loss_alone=True))
    model, gradients = exact.model, list(exact.report.gradients.values())
    declared = {walk.name(value): value for value in model.graph.inputs}
    given = {name: feeds.to_array(tensor) for name, tensor in initial_state(exact).items()}
    given |= feeds.checked({name: x for name, x in inputs.items() if name in declared}, declared)
    if missing := [
        n for n, value in declared.items() if n not in given and not value.is_initializer()
    ]:
        raise Error(f"--precision int8 measures on real data. Give --input for {missing[0]!r} too.")
    operands = {use: walk.name(walk.inputs(node)[0]) for node, use in eight_bits.products(model)}
    if not operands:
        raise Error(
            "--precision int8 is for frozen float matrices, and there are none. Try --lora."
        )

    def run(variant: ir.Model, wanted: list[str]) -> dict[str, Any]:
        values, shapes = {v.name: v for v in walk.values(variant.graph)}, Shapes(variant)
        boundary = Interface(variant)
        for name in wanted:
            boundary.expose(values[name], shapes)
        fetched = [name for name in dict.fromkeys(wanted) if name not in given]
        with failures("the gradient could not be measured"):
            found = replace(engine, trains=True).open(variant).run(fetched, given)
        return given | dict(zip(fetched, found, strict=True))

    found = run(model.clone(), [*gradients, *operands.values()])
    wanted = _joined(found, gradients)
    errors = {
        use: eight_bits.error(model, use, _some_rows(found[x])) for use, x in operands.items()
    }
    del found
    # An error in the forward pass moves the point where the gradient is taken, and does more harm.
    losses = [value for value in model.graph.outputs if value.name not in gradients]
    ahead = set(walk.needed_for(model.graph, losses))
    forward = {use for node, use in eight_bits.products(model) if node in ahead}
    usable = sorted((use for use in errors if errors[use] < _LARGEST_ERROR), key=errors.__getitem__)
    for chosen in _ever_fewer(*([u for u in usable if (u in forward) == kind] for kind in (0, 1))):
        gc.collect()  # the last variant's matrices
        eight_bits.narrow(variant := model.clone(), set(chosen))
        opsets.harmonize(variant)
        names.settle(variant)
        if (cosine := _cosine(_joined(run(variant, gradients), gradients), wanted)) >= LEAST_COSINE:
            return options.with_flags(narrow_products=frozenset(chosen)), Narrowing(
                len(chosen), len(errors), cosine
            )
        del variant
    raise Error("in 8 bits, no layer of this model keeps its gradient. Leave --precision out.")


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


def _joined(found: Mapping[str, Any], gradients: list[str]) -> NDArray[Any]:
    return np.concatenate([found[name].ravel() for name in gradients], dtype=np.float64)


def _cosine(a: NDArray[Any], b: NDArray[Any]) -> float:
    return float(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-300))
