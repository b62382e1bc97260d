"""One run on a GPU beside the CPU, before anything rests on that GPU's numbers."""

import time
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import interface, origins, walk
from acdc.ir.errors import Check, DeviceError, RunError
from acdc.ir.shapes import Shapes
from acdc.runtime import providers
from acdc.runtime.engine import Engine, failures
from acdc.runtime.judge import precision
from acdc.runtime.judge.agreement import FAILED, PASSED, error_in_norm
from acdc.runtime.judge.candidate import taken_by
from acdc.runtime.judge.noise import StoredNoise
from acdc.runtime.judge.precision import FAST_FLOAT32, FLOAT16, Precision
from acdc.runtime.judge.reference import Arrays, Case, Reference

_TRUST = "--trust-provider skips this check."
_ONLY_FUSED = "They agree where each value is an output, so onnxruntime's fusions are at fault."


def check(model: ir.Model, inputs: Arrays, engine: Engine, gradients: Collection[str] = ()) -> str:
    """Runs on the GPU and the CPU, and raises if an output differs. Returns a summary."""
    start, name = time.monotonic(), engine.provider
    if engine.custom_ops and interface.DONE in map(walk.name, model.graph.outputs):
        return f"{name} was not compared with the CPU, since that would repeat the model's effects."
    model = StoredNoise().put_into(model.clone())
    on_cpu, inputs = replace(engine, provider="cpu"), taken_by(model, inputs)
    found = _run(model, inputs, engine)
    try:
        expected = _run(model, inputs, on_cpu)
    except RunError as error:
        raise RunError(f"{name} cannot be compared with the CPU: {error} {_TRUST}") from error
    is_rounded = name == "cuda" and providers.wants_tf32(model)
    allowed = max(FLOAT16 if is_rounded else FAST_FLOAT32, precision.of_models([model]))
    case = Case(Reference(model, on_cpu), inputs, expected)
    idle = _negligible(gradients, expected, found, allowed) | {interface.DONE}
    checks = []
    for output in (output for output in expected if output not in idle):
        verdict = case.judge(output, found[output], allowed)
        checks.append(Check(output, verdict.status, verdict.detail))
        if verdict.status == FAILED:
            culprit = _culprit(model, output, inputs, engine, allowed)
            where = f"They part at {origins.blame(culprit)}." if culprit else _ONLY_FUSED
            raise DeviceError(
                f"{name} gives another {output!r} than the CPU: {verdict.detail}. {where} "
                f"`acdc rewrite --on {name}` looks for a repair. {_TRUST}",
                checks,
            )
    if not (passed := sum(one.status == PASSED for one in checks)):
        why = "".join(f": {one.output!r}: {one.detail}" for one in checks[:1])
        raise DeviceError(f"no output shows that {name} is right{why}. {_TRUST}", checks)
    share = "all" if passed == len(checks) else f"{passed} of"
    took = time.monotonic() - start
    return f"{name} agrees with the CPU on {share} {len(checks)} outputs ({took:.1f} s)."


def _run(model: ir.Model, inputs: Arrays, engine: Engine) -> dict[str, Any]:
    session = engine.open(model)
    with failures(f"the run on {engine.provider} failed"):
        results = session.run(None, dict(inputs))
    return dict(zip(map(walk.name, model.graph.outputs), results, strict=True))


def _negligible(
    gradients: Iterable[str], expected: Arrays, found: Arrays, allowed: Precision
) -> set[str]:
    """The gradients that are zero but for rounding, such as that of the keys' bias."""
    peaks = {n: [np.abs(side[n]).max(initial=0) for side in (expected, found)] for n in gradients}
    largest = max((right for right, _ in peaks.values()), default=0)
    return {name for name, both in peaks.items() if np.max(both) < allowed.roundoff * largest}


def _culprit(
    model: ir.Model, output: str, inputs: Arrays, engine: Engine, allowed: Precision
) -> ir.Node | None:
    """The node at which the error leaps, found by following the worst operands from the output."""
    graph, shapes = (exposed := model.clone()).graph, Shapes(exposed)
    for value in (value for node in graph for value in node.outputs if value.name):
        dtype = shapes[value].dtype if isinstance(shapes[value].type, ir.TensorType) else None
        if dtype and dtype.numpy().kind in "biuf" and not value.is_graph_output():
            value.type = ir.TensorType(dtype)
            graph.outputs.append(value)
    right, found = (_run(exposed, inputs, x) for x in (replace(engine, provider="cpu"), engine))

    def error(value: ir.Value) -> float:
        x, y = right.get(walk.name(value)), found.get(walk.name(value))
        if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray)):
            return 0
        return float(np.nan_to_num(error_in_norm(x, y), nan=np.inf)) if x.shape == y.shape else 1

    value = next(value for value in graph.outputs if value.name == output)
    if (least := min(error(value) / 10, allowed.tolerance)) <= allowed.roundoff / 10:
        return None
    while (node := value.producer()) is not None:
        earlier = max(walk.operands(node), key=error, default=None)
        if earlier is None or error(earlier) < least:
            break
        value = earlier
    return node
