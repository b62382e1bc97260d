"""Which nodes can compute on narrow values, and which of their operands then are narrow."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import families, schemas, walk
from acdc.ir.shapes import Shapes
from acdc.passes.quantize.layers import Kind, Layer, Weight, floats
from acdc.passes.quantize.schemes import Kernels

SAME_CODES = {*families.VIEWS, "MaxPool", "Resize", "Slice", "Split", "Transpose"}
"""The ops that move or pick codes, so that their results keep the range of their input."""
CLAMPS = {"Clip", "Relu"}
"""The ops that become the range of the op before them."""
_ON_CODES = {"Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid"}
_ON_AN_ACCELERATOR = {"HardSigmoid", "HardSwish", "MatMul", "Sub", "Tanh"}
_GROWING = ("CumSum", "Exp", "Pow", "ReduceL", "ReduceProd", "ReduceSum", "Range")
"""The ops whose results or sums would overflow float16 on longer inputs than the examples."""
_FLOAT = ir.TensorType(ir.DataType.FLOAT)
_HALF = np.finfo(np.float16)


class Operands(NamedTuple):
    """The places at which a node takes and gives narrow values, apart from its weight."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def eligible(
    model: ir.Model, weights: Sequence[Weight], judged: Collection[str], kernels: Kernels
) -> dict[ir.Node, Operands]:
    """The nodes that may be narrow: those after a layer, and before the `judged` values."""
    shapes, nodes = Shapes(model), list(walk.nodes(model.graph))
    layers = {layer.node: layer for weight in weights for layer in weight.layers}
    ends = [value for node in nodes for value in node.outputs if value.name in judged]
    before, after = _upstream(ends), _downstream(nodes, layers)
    if kernels.type == "float16":
        found = {node: _in_float16(node, shapes) for node in nodes}
    elif kernels.is_static:
        kinds = {Kind.CONVOLUTION} if kernels.is_dynamic else {Kind.CONVOLUTION, Kind.PRODUCT}
        layers = {node: layer for node, layer in layers.items() if layer.kind in kinds}
        clamps = (user for node in layers for user in node.outputs[0].consumers())
        last = [*layers, *(node for node in clamps if node.op_type in CLAMPS)]
        before &= _upstream(node.outputs[0] for node in last)
        after = _downstream(nodes, layers)
        found = {node: _on_codes(node, layers.get(node), shapes, kernels) for node in nodes}
    else:
        return {}
    return {node: x for node, x in found.items() if x and node in before and node in after}


def _in_float16(node: ir.Node, shapes: Shapes) -> Operands | None:
    schema = schemas.of(node, shapes.model.opset_imports)
    result = schema and node.outputs and schema.output(0)
    if not schema or not result or walk.bodies(node) or node.op_type.startswith(_GROWING):
        return None
    if not result.type_variable or not result.allows(ir.DataType.FLOAT16) or "Cast" in node.op_type:
        return None

    def alike(values: Sequence[ir.Value | None], side: str) -> tuple[int, ...]:
        formal = ((n, getattr(schema, side)(n)) for n, x in enumerate(values) if x and x.name)
        return tuple(n for n, one in formal if one and one.type_variable == result.type_variable)

    found = Operands(alike(node.inputs, "input"), alike(node.outputs, "output"))
    values = [*(node.inputs[n] for n in found.inputs), *(node.outputs[n] for n in found.outputs)]
    are_floats = all(x is not None and shapes[x].type == _FLOAT for x in values)
    return found if found.inputs and are_floats and all(map(_fits_float16, values)) else None


def _fits_float16(value: ir.Value | None) -> bool:
    """Whether a value is computed, or a constant whose largest element is a normal float16."""
    if (array := floats(value)) is None:
        return True
    peak = abs(array[np.isfinite(array)]).max(initial=0)
    return bool(peak == 0 or _HALF.smallest_normal <= peak <= _HALF.max)


def _on_codes(
    node: ir.Node, layer: Layer | None, shapes: Shapes, kernels: Kernels
) -> Operands | None:
    if node.domain or not node.inputs or shapes[node.outputs[0]].type != _FLOAT:
        return None
    inputs, kind = walk.inputs(node), node.op_type
    stored = [array for array in map(floats, inputs) if array is not None]
    if kind in _ON_CODES or (kind in _ON_AN_ACCELERATOR and not kernels.is_cpu and not layer):
        is_exact = kind == "Add" or all(array.size == 1 for array in stored)
        is_fit = (
            is_exact and len(stored) < len(inputs) and all(np.isfinite(x).all() for x in stored)
        )
        return Operands(tuple(range(len(inputs))), (0,)) if is_fit else None
    if floats(inputs[0]) is not None or (layer and len(stored) < len(inputs) - 1):
        return None
    if kind == "Resize" and walk.attribute(node, "mode", "nearest") != "nearest":
        return None
    if kind == "MaxPool" and len(node.outputs) > 1:
        return None
    if kind in CLAMPS:
        maker = inputs[0].producer()
        is_alone = len(inputs[0].uses()) == 1 and not inputs[0].is_graph_output()
        is_fixed = len(stored) == len(inputs) - 1
        is_joined = maker and maker.op_type not in {*SAME_CODES, *CLAMPS, "Concat"}
        return Operands((), (0,)) if is_alone and is_fixed and is_joined else None
    if layer or kind in SAME_CODES:
        return Operands((0,), tuple(range(len(node.outputs))))
    return None


def _upstream(values: Iterable[ir.Value]) -> set[ir.Node]:
    found, pending = set(), list(values)
    while pending:
        if (node := pending.pop().producer()) is not None and node not in found:
            found.add(node)
            pending += [*walk.inputs(node), *(y for b in walk.bodies(node) for y in b.outputs)]
    return found


def _downstream(nodes: Sequence[ir.Node], sources: Iterable[ir.Node]) -> set[ir.Node]:
    found = set(sources)
    for node in nodes:
        is_reached = not found.isdisjoint([*node.predecessors(), *walk.nodes([node])])
        if is_reached and node.op_type not in families.MEASURING:
            found.add(node)
    return found
