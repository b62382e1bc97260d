"""Mends Range nodes that run only by luck, before an edit shows onnxruntime more shapes."""

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build.builder import Builder
from acdc.ir.ops import key_of


def make_range_limits_scalars(model: ir.Model) -> None:
    """Reshapes Range's inputs to scalars. onnxruntime refuses a vector once it can infer one."""
    op = Builder(model)
    for node in [node for node in walk.nodes(model.graph) if key_of(node) == ("", "Range")]:
        for index, limit in enumerate(map(op, walk.inputs(node))):
            if limit.fact.shape != ():
                op.insert_before(node, scalar := op.Reshape(limit, []))
                node.replace_input_with(index, scalar.value)
