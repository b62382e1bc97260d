"""The forms of the nodes that a runtime runs right, but on the CPU and not on its accelerator."""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from acdc.ir import families, ops, walk
from acdc.ir.shapes import Shapes
from acdc.passes.config.forms import OpForm
from acdc.passes.policy.traits import traits
from acdc.runtime.fitting.generalize import Traits, explanations
from acdc.runtime.fitting.runners import Layer


def forms_of(model: ir.Model, layers: Sequence[Layer]) -> set[str]:
    """The forms of the float nodes that the runtime left to the CPU.

    A layer whose name is no node's stands for all nodes of its op.
    """
    nodes, shapes = list(walk.nodes(model.graph)), Shapes(model)
    named = {layer.name for layer in layers} & {node.name for node in nodes if node.name}
    unnamed = {layer.op for layer in layers if layer.name not in named}
    unnamed -= {node.op_type for node in nodes if node.name in named}
    sides: dict[str, dict[bool, set[Traits]]] = defaultdict(lambda: {False: set(), True: set()})
    for node in (node for node in nodes if node.outputs and node.op_type not in families.VIEWS):
        dtype = shapes[node.outputs[0]].dtype
        is_left = node.name in named or node.op_type in unnamed
        is_left &= dtype is not None and dtype.is_floating_point()
        sides[ops.name_of(node)][is_left].add(traits(node, shapes))
    return {
        str(OpForm(op, some))
        for op, own in sides.items()
        if own[True]
        for some in (explanations(own[True], own[False]) if own[False] else [frozenset()])
    }
