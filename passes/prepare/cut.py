"""Keeps a part of a model: `--cut` makes values its inputs, and `--outputs` its outputs."""

import onnx_ir as ir

from acdc.ir import edits, functions, interface, names, walk
from acdc.ir.effects.dead_code import remove_dead_code
from acdc.ir.effects.table import is_random
from acdc.ir.errors import Error
from acdc.ir.shapes import Shapes
from acdc.passes.context import Context
from acdc.passes.gradients.selection import Values
from acdc.passes.prepare.specialize import fix_sizes, is_for_a_cut


def cut(model: ir.Model, context: Context) -> None:
    graph, options = model.graph, context.options
    known = {value.name for value in walk.values(graph)}
    context.wants_loss_alone = (
        options.loss is not None and options.outputs == ("loss",) and "loss" not in known
    )
    if context.wants_loss_alone and not options.cut:
        return

    def chosen(entries: tuple[str, ...], flag: str) -> list[ir.Value]:
        """The values that a flag names. A name may hold a comma itself."""
        listed = (n.strip() for e in entries for n in ([e] if e in known else e.split(",")))
        return list(dict.fromkeys(values.named(name, flag) for name in listed if name))

    wanted = () if context.wants_loss_alone else options.outputs
    shapes, values = Shapes(model), Values(model)
    inputs, outputs = chosen(options.cut, "--cut"), chosen(wanted, "--outputs")
    if model.functions and any(shapes[value].shape is None for value in (*inputs, *outputs)):
        functions.inline(model)  # nothing is proven through a call
        names.settle(model)
        shapes, values = Shapes(model), Values(model)
        inputs, outputs = chosen(options.cut, "--cut"), chosen(wanted, "--outputs")
    for value in (*inputs, *outputs):
        if not value.is_graph_input() and (value in inputs or not value.is_graph_output()):
            _declare(value, shapes)
    used = set(filter(walk.is_used, graph.inputs))
    if outputs:
        graph.outputs[:] = dict.fromkeys([*outputs, *(y for _, y in interface.state_pairs(model))])
    fed = [_make_input(graph, value) for value in inputs]
    _remove_what_is_cut_off(model, context)
    if idle := [value for value in fed if not walk.is_used(value)]:
        raise Error(f"--cut {idle[0].name!r} leads to no output. Leave it out.")
    state = {variable for variable, _ in interface.state_pairs(model)}
    gone = [value for value in graph.inputs if value in used - state and not walk.is_used(value)]
    graph.inputs[:] = [value for value in graph.inputs if value not in gone]
    context.report.unused_inputs = [walk.name(v) for v in gone if not v.is_initializer()]
    context.original_outputs = list(map(walk.name, graph.outputs))
    context.is_edited = context.awaits_optimizer = True
    remove_dead_code(model, context.effects(model))
    if assignments := [one for one in options.shape if is_for_a_cut(one, context)]:
        fix_sizes(model, context, assignments)


def _remove_what_is_cut_off(model: ir.Model, context: Context) -> None:
    """Removes dead code, and the unused random ops too, which otherwise always run."""
    while True:
        remove_dead_code(model, context.effects(model))
        idle = [n for n in model.graph if is_random(n) and not any(map(walk.is_used, n.outputs))]
        if not idle:
            return
        edits.remove(idle)


def _declare(value: ir.Value, shapes: Shapes) -> None:
    """Declares a value's proven type and shape, or the file's own rank where none is proven."""
    fact, declared = shapes[value], value.shape
    if fact.type is None or isinstance(fact.type, ir.OpaqueType):
        raise Error(
            f"the type of {value.name!r} is not known. Declare it, or choose another value."
        )
    value.type, value.shape = fact.type, shapes.declaration(value)
    if value.shape is None and declared is not None:
        value.shape = ir.Shape([None] * len(declared))


def _make_input(graph: ir.Graph, value: ir.Value) -> ir.Value:
    if value.is_graph_input():
        return value
    if value.is_initializer():
        del graph.initializers[walk.name(value)]
        value.const_value = None
        graph.inputs.append(value)
        return value
    fed, name = ir.Value(type=value.type, shape=value.shape), value.name
    value.name = f"{name}/computed"
    names.insist(fed, name)
    graph.inputs.append(fed)
    value.replace_all_uses_with(fed, replace_graph_outputs=True)
    return fed
