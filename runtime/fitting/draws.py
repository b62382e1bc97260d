"""Whether a runtime has a random op. Some load one, and give zeros or its input."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import names
from acdc.ir.build.builder import Builder
from acdc.runtime.fitting.blame import Blame
from acdc.runtime.fitting.parts import Part, case_of
from acdc.runtime.fitting.runners import DIFFERS, Fault
from acdc.runtime.fitting.trials import Trials
from acdc.runtime.judge.noise import StoredNoise

_SHAPE = (1, 4, 32, 32)
_SLIP = 320
"""The most ranks by which two sorted samples may part.

Two from one distribution exceed that in under one of 10^10 trials, by Kolmogorov and Smirnov.
"""
_ROUNDING = 0.01


def blame(node: ir.Node, model: ir.Model, trials: Trials) -> Blame | None:
    """Runs the op alone, and compares the distribution of what it draws."""
    alone, inputs = _alone(node, model), {"x": np.full(_SHAPE, 0.3, np.float32)}
    case = case_of(StoredNoise().put_into(alone), inputs)
    part, wanted = Part([node], alone, case), np.sort(case.expected["y"], axis=None)
    try:
        found = np.sort(np.concatenate(trials.outputs(alone, inputs), axis=None))
    except Fault as fault:
        return Blame(fault, part, part)
    slack = _ROUNDING * wanted.std() + 1e-6
    if found.size == wanted.size and all(
        (low[:-_SLIP] <= high[_SLIP:] + slack).all()
        for low, high in ((found, wanted), (wanted, found))
    ):
        return None
    detail = (
        f"what it draws has another distribution. Its 1st, 25th, 50th, 75th and 99th percentiles "
        f"are {_percentiles(found)}, and should be near {_percentiles(wanted)}"
    )
    return Blame(Fault(DIFFERS, detail), part, part)


def _percentiles(sample: NDArray[Any]) -> str:
    found = np.percentile(sample, [1, 25, 50, 75, 99]) if sample.size else ()
    return ", ".join(f"{number:.2g}" for number in found)


def _alone(node: ir.Node, model: ir.Model) -> ir.Model:
    x = ir.val("x", ir.DataType.FLOAT, ir.Shape(_SHAPE))
    graph = ir.Graph([x], [], nodes=[], name="draw", opset_imports={"": model.opset_imports[""]})
    op = Builder(alone := ir.Model(graph, ir_version=model.ir_version))
    settings: dict[str, Any] = {name: one.value for name, one in node.attributes.items()}
    settings |= {"dtype": ir.DataType.FLOAT} if "dtype" in settings else {}
    if not node.inputs:  # a runtime may refuse a model that ignores its input
        settings["shape"] = list(_SHAPE)
        y = op[node.op_type](**settings) + op(x)
    else:
        y = op[node.op_type](x, *[op(0.5), op(True)][: len(node.inputs) - 1], **settings)
    op.append(graph, y)
    names.insist(y.value, "y")
    y.value.type, y.value.shape = x.type, x.shape
    graph.outputs.append(y.value)
    names.settle(alone)
    return alone
