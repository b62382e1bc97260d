"""Brings a model to the form that the other passes expect."""

import onnx_ir as ir

from acdc.ir import interface, marks, walk
from acdc.passes.context import Context
from acdc.passes.gradients import remember_custom_gradients, wants_gradients
from acdc.passes.lowering import lift
from acdc.passes.prepare.op_names import check_op_names
from acdc.passes.state.inlining import inline_effects


def normalize(model: ir.Model, context: Context) -> None:
    """Lift what an earlier rewrite lowered, and inline the functions that passes must see into."""
    context.original_nodes = list(walk.nodes(model.graph))
    context.original_outputs = list(map(walk.name, model.graph.outputs))
    context.original_opset = model.opset_imports.get("")
    context.was_lowered = any(map(marks.role, context.original_nodes))
    options = context.options
    context.awaits_optimizer |= options.simplify or options.assume_finite or options.unpack_weights
    check_op_names(model, context)
    interface.check_tables(model)
    if interface.is_stamped(model):
        interface.state_pairs(model)  # refuses pairs that do not exist
        lift(model)
    if wants_gradients(model, context):
        remember_custom_gradients(model)  # while the calls are still there
    inline_effects(model, context)
