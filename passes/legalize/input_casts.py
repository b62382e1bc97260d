"""Where a Cast is denied, an input of integers that is only ever cast is fed in its new type."""

import onnx_ir as ir

from acdc.ir import families, interface, walk
from acdc.ir.shapes import Shapes
from acdc.passes.context import Context
from acdc.passes.policy import Unwanted

_PASS_ON = families.MOVING - {"Concat", "Pad"}
"""The ops whose results hold elements of their first input alone."""


def leave_casts_to_the_caller(model: ir.Model, context: Context) -> bool:
    """Retypes the inputs whose casts are denied. It is a last resort, as the interface changes."""
    if not context.obstacles.get("denied-op"):
        return False
    is_unwanted, has_helped = Unwanted(context.options, Shapes(model)), False
    state = {value for value, _ in interface.state_pairs(model)}
    for x in model.graph.inputs:
        old = x.dtype if isinstance(x.type, ir.TensorType) else None
        if old is None or x.is_initializer() or x in state:
            continue
        copies, casts = _reach(x)
        types = {ir.DataType(walk.attribute(cast, "to")) for cast in casts}
        is_whole = old.is_integer() or old == ir.DataType.BOOL
        if is_whole and len(types) == 1 and any(map(is_unwanted, casts)):
            (new,) = types
            if new.is_floating_point() or new in (ir.DataType.INT32, ir.DataType.INT64):
                for value in copies:
                    value.type = ir.TensorType(new)
                context.note_retyped(walk.name(x), old, new)
                has_helped = True
    return has_helped


def _reach(x: ir.Value) -> tuple[list[ir.Value], list[ir.Node]]:
    """The values that hold `x`'s elements, and their casts. Empty if anything else reads them."""
    copies, casts = [x], []
    for value in copies:
        if value.is_graph_output():
            return [], []
        for user, index in value.uses():
            if user.domain or index or user.op_type not in (*_PASS_ON, "Cast", "Shape", "Size"):
                return [], []
            if user.op_type == "Cast":
                casts.append(user)
            elif user.op_type in _PASS_ON:
                copies += user.outputs
    return copies, casts
