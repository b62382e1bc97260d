"""Why a value's rank is not proven, and what its author can do about that."""

import onnx_ir as ir

from acdc.ir import ops, schemas, walk
from acdc.ir.control_flow import is_if
from acdc.ir.shapes.inference import Shapes

_FIX_SIZES = "fix the inputs' sizes with --shape"


def why_no_rank(shapes: Shapes, value: ir.Value) -> str:
    """Says why a value's rank is not proven, and how to mend that, as the end of a sentence."""
    while (node := value.producer()) is not None:
        ends = [b.outputs[value.index() or 0] for b in walk.bodies(node)] if is_if(node) else []
        causes = (v for v in ends or walk.inputs(node) if _lacks_rank(shapes, v))
        if not schemas.history(ops.key_of(node)) or (cause := next(causes, None)) is None:
            return f", since {_blame(node)}."
        value = cause
    if value.graph is shapes.model.graph:
        return f". Declare the shape of the input {value.name!r}, or give it with --shape."
    return f", since {value.name!r} may change its rank in a loop. Keep that the same."


def _lacks_rank(shapes: Shapes, value: ir.Value) -> bool:
    return shapes[value].shape is None and shapes[value].element_rank is None


def _blame(node: ir.Node) -> str:
    maker = ops.describe(node)
    if not schemas.history(ops.key_of(node)):
        return f"nothing describes {maker}. Declare the shapes of its outputs"
    if ops.key_of(node) == ("", "Squeeze") and walk.input_at(node, 1) is None:
        return (
            f"{maker} has no axes, and so also drops an open size that is 1. Export it with its "
            f"axes, as in squeeze(-1), or {_FIX_SIZES}"
        )
    if is_if(node):
        return (
            f"the branches of {maker} differ in rank. PyTorch writes that for squeeze(dim) of an "
            f"open size. Export x[..., 0] or a reshape in its place, or {_FIX_SIZES}"
        )
    return f"that of {maker} may depend on its inputs' values. Try to {_FIX_SIZES}"
