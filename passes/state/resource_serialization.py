"""Variables become inputs, `.next` outputs and the init model, which any host can carry."""

from itertools import filterfalse

import onnx_ir as ir

from acdc.ir import edits, interface, names, walk
from acdc.ir.build.builder import Builder, replacing_many
from acdc.ir.interface import Interface
from acdc.ir.schemas import ACDC
from acdc.ir.variables import is_state_op, is_write
from acdc.passes.context import Context
from acdc.passes.state.promotion import promote_variables


def resource_serialization(model: ir.Model, context: Context) -> None:
    if ACDC not in model.opset_imports and not interface.state_pairs(model):
        return
    promote_variables(model)
    graph, op = model.graph, Builder(model)
    accesses = [node for node in graph if is_state_op(node)]
    with replacing_many(op):
        for read in filterfalse(is_write, accesses):
            op.replace(read, op(read.inputs[0]))
    writes = [node for node in accesses if is_write(node)]
    carried = dict(interface.state_pairs(model))
    boundary = Interface(model)
    for write in writes:
        variable, final = walk.inputs(write)
        if variable in carried:
            carried[variable] = _rebind(graph, carried[variable], final)
            continue
        if variable.is_initializer():
            boundary.let_callers_feed(variable)
            _record_initial_value(variable, context)
        following = boundary.add_output(
            final, walk.name(variable) + interface.NEXT, variable.type, variable.shape
        )
        carried[variable] = following
    edits.remove(writes)
    if not any(node.domain == ACDC for node in walk.nodes(graph)):
        model.opset_imports.pop(ACDC, None)  # which tells later passes that there is no variable
    pairs = {walk.name(variable): walk.name(following) for variable, following in carried.items()}
    interface.extend_table(model, "state", pairs)
    context.report.state = pairs
    if context.options.embed_state:
        for variable in carried:
            _embed(model.graph, boundary, variable, context)


def _record_initial_value(variable: ir.Value, context: Context) -> None:
    """Make the input a required one: outside Python, hosts mishandle an input with a default."""
    assert variable.graph is not None
    assert variable.const_value is not None
    context.initial_state[walk.name(variable)] = variable.const_value
    del variable.graph.initializers[walk.name(variable)]
    variable.const_value = None


def _embed(graph: ir.Graph, boundary: Interface, variable: ir.Value, context: Context) -> None:
    if (tensor := context.initial_state.pop(walk.name(variable), None)) is not None:
        boundary.let_callers_feed(variable)
        variable.const_value = tensor
        graph.register_initializer(variable)


def _rebind(graph: ir.Graph, following: ir.Value, final: ir.Value) -> ir.Value:
    """Hand a state's output to a later write, if a pass has added one."""
    if final is following:
        return following
    output = edits.as_output(graph, final)
    names.insist(output, following.name)
    output.type, output.shape = following.type, following.shape
    graph.outputs[graph.outputs.index(following)] = output
    names.propose(following, f"{following.name}/earlier")
    return output
