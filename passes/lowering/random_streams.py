"""Keeps unseeded random ops in different subgraphs from drawing the same numbers.

onnxruntime seeds such an op with a global seed plus the node's index within its own graph. A
`seed` attribute would repeat the draws in every process, so the indices are moved apart instead,
with Identity nodes that its optimizer then removes.
"""

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build.builder import Builder
from acdc.ir.effects.table import is_random
from acdc.passes.lowering.tokens import scaffold

_BERNOULLI_NODES = 4  # at most; onnxruntime expands Bernoulli after the graph's last node


def separate_random_streams(op: Builder) -> None:
    taken: set[int] = set()
    for graph in walk.graphs(op.model.graph):
        indices = _seed_indices(graph)
        shift = 0
        while any(index + shift in taken for index in indices):
            shift += 1
        taken.update(index + shift for index in indices)
        if shift:
            op.scope = "acdc/padding"
            padding = [op.Identity(0.0) for _ in range(shift)]
            scaffold(op.prepend(graph, *padding))


def _seed_indices(graph: ir.Graph) -> list[int]:
    counted = [node for node in graph if node.op_type != "Constant"]  # those become initializers
    unseeded = [
        (index, node.op_type)
        for index, node in enumerate(counted)
        if is_random(node) and node.op_type != "Dropout" and "seed" not in node.attributes
    ]
    expanded = _BERNOULLI_NODES * sum(op_type == "Bernoulli" for _, op_type in unseeded)
    return [*(index for index, _ in unseeded), *range(len(counted), len(counted) + expanded)]
