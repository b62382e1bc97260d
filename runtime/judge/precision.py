"""How closely two computations of one function can be expected to agree."""

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import families, walk
from acdc.ir.shapes import Shapes
from acdc.passes.report import Report


class Precision(NamedTuple):
    """A level of precision. Of two, the greater is the coarser."""

    tolerance: float
    """The relative error that any element may have."""
    roundoff: float
    """The relative error of one op. What the model makes of such errors is allowed as well."""


FLOAT32 = Precision(1e-4, 1e-6)
"""Allows for the last eight bits, since kernels sum in different orders."""
FAST_FLOAT32 = Precision(1e-3, 1e-5)
"""For other runtimes and close approximations, which give up more bits for speed."""
FLOAT16 = Precision(1e-2, 2.0**-11)
"""Also for TensorFloat-32, which has the same digits, and for rough approximations."""
BFLOAT16 = Precision(5e-2, 2.0**-8)

_OF_TYPES = {ir.DataType.FLOAT16: FLOAT16, ir.DataType.BFLOAT16: BFLOAT16}


def of_models(models: Iterable[ir.Model]) -> Precision:
    """The precision of the narrowest float in which the models compute. Storage does not count."""
    found = {FLOAT32}
    for model in models:
        shapes, varying = Shapes(model), dependent_on_inputs(model.graph)
        found |= {_OF_TYPES[dtype] for v in varying if (dtype := shapes[v].dtype) in _OF_TYPES}
    return max(found)


def of_approximations(report: Report) -> Precision:
    bounds = report.approximated.values()
    if any(bound is None or bound > FAST_FLOAT32.roundoff for bound in bounds):
        return FLOAT16
    return FAST_FLOAT32 if bounds else FLOAT32


def dependent_on_inputs(graph: ir.Graph) -> set[ir.Value]:
    """The values that change with what is fed, and not just with its shape."""
    found = {value for inner in walk.graphs(graph) for value in inner.inputs}
    for node in walk.nodes(graph):
        if node.op_type not in families.MEASURING and not found.isdisjoint(walk.operands(node)):
            found.update(node.outputs)
    return found
