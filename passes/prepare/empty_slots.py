"""Hides the empty slots of a fixed cache from a decoder that takes no mask."""

from collections.abc import Collection

import onnx_ir as ir

from acdc.ir import families, origins, walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error

_PRODUCTS = ("MatMul", "FusedMatMul", "Einsum")
_REMEDY = "Export the decoder without fused attention, or with its attention mask as an input."


def along_slots(graph: ir.Graph, pasts: Collection[ir.Value]) -> set[ir.Value]:
    """The values that have an entry for each slot of the cache.

    A product of two, such as of the attention's weights and the cached values, sums the slots away.
    """
    found = set(pasts)
    for node in graph:
        count = sum(value in found for value in walk.operands(node))
        is_summed = node.op_type in _PRODUCTS and count > 1
        if not count or is_summed or node.op_type in families.MEASURING:
            continue
        if walk.bodies(node) or "Attention" in node.op_type:
            raise Error(
                f"--cache-length cannot hide the empty slots in {origins.blame(node)}. {_REMEDY}"
            )
        found.update(node.outputs)
    return found


def hide(op: Builder, slotted: Collection[ir.Value], is_filled: Expr) -> None:
    """Masks the empty slots in each Softmax over the slots."""
    graph = op.model.graph
    readers = [node for node in graph if any(value in slotted for value in node.inputs)]
    if not (softmaxes := [node for node in readers if node.op_type == "Softmax"]):
        raise Error(
            f"--cache-length finds no Softmax over the cache after {origins.blame(readers[-1])}, "
            f"in which to hide the empty slots. {_REMEDY}"
        )
    for node in softmaxes:
        scores, axis = op(node.inputs[0]), walk.attribute(node, "axis", -1)
        if scores.dtype is None or (scores.fact.shape and axis not in (-1, scores.rank - 1)):
            raise Error(
                f"--cache-length needs {origins.blame(node)} to have a known type, and the slots "
                f"on its last axis. {_REMEDY}"
            )
        lowest = op(float(scores.dtype.min), scores)
        op.insert_before(node, masked := scores + op.Where(is_filled, op(0, scores), lowest))
        node.replace_input_with(0, masked.value)
