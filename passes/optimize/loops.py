"""Hoists the values that a loop carries unchanged, since outside they may be constant."""

from collections.abc import Callable

import onnx_ir as ir

from acdc.ir import control_flow, edits, walk
from acdc.ir.variables import before_identities


def capture_invariants(model: ir.Model, is_pinned: Callable[[ir.Node], bool]) -> bool:
    changed = False
    for node in list(filter(control_flow.is_loop, walk.nodes(model.graph))):
        body, carried = control_flow.ports(node)[:2]
        if is_pinned(node) or len(node.outputs) < len(carried):
            continue
        for index, (initial, entering, leaving) in reversed(list(enumerate(carried))):
            is_passed_on = list(body.outputs).count(entering) > (leaving is entering)
            if (
                before_identities(leaving) is entering
                and len(node.outputs) > 1
                and not is_passed_on
            ):
                edits.redirect(node.outputs[index], initial)
                for user, place in list(entering.uses()):
                    user.replace_input_with(place, initial)
                node, changed = control_flow.drop_carried(node, index), True
    return changed
