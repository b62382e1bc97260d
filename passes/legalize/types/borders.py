"""The casts between converted values and the others, and those at the ends of each graph."""

from collections.abc import Iterator

import onnx_ir as ir

from acdc.ir import control_flow, names, walk
from acdc.ir.constants import recast
from acdc.ir.element_types import narrowed
from acdc.ir.shapes import Shapes
from acdc.passes.context import Context
from acdc.passes.legalize.types.stand_ins import StandIns

_BORDER = "acdc.border"


def mark(cast: ir.Value) -> None:
    """Note that a Cast changes no value: its input stands for its result."""
    node = cast.producer()
    assert node is not None
    node.meta[_BORDER] = True


def is_border(node: ir.Node | None) -> bool:
    return node is not None and _BORDER in node.meta


def in_type(
    tensor: ir.TensorProtocol, dtype: ir.DataType, idle: tuple[int, ...] = ()
) -> ir.TensorProtocol:
    return recast(tensor, dtype, tensor.shape.numpy(), lambda x: narrowed(x, dtype, idle))


def retype_boundaries(model: ir.Model, context: Context, stand_ins: StandIns) -> None:
    """Retypes what enters or leaves each graph, with a cast on the side of the old nodes."""
    shapes, main = Shapes(model), model.graph
    made, taken = list(_made(model)), list(_taken(model))
    old = {
        value: shapes[value].dtype for value in (*made, *(_at(*place) for place in taken)) if value
    }
    for value in (*main.inputs, *main.outputs):
        if (before := old.get(value)) and (after := stand_ins.get(before)):
            context.note_retyped(walk.name(value), before, after)
    for holder, index in taken:
        if (given := _at(holder, index)) and (after := stand_ins.get(old[given])):
            _cast_for(holder, index, after)
    for value in made:
        if (before := old[value]) and (after := stand_ins.get(before)):
            _cast_back(value, before, after)
            if value.graph is main and value.name in context.initial_state:
                state = context.initial_state
                state[walk.name(value)] = in_type(state[walk.name(value)], after)


def _made(model: ir.Model) -> Iterator[ir.Value]:
    """Yields the inputs of graphs, but a Loop's first two, and the results of their holders."""
    yield from (v for v in model.graph.inputs if model.ir_version > 3 or not v.is_initializer())
    for node in _holders(model):
        yield from node.outputs
        for body in walk.bodies(node):
            yield from body.inputs[2 * (node.op_type == "Loop") :]


def _taken(model: ir.Model) -> Iterator[tuple[ir.Node | ir.Graph, int]]:
    yield from ((model.graph, index) for index in range(len(model.graph.outputs)))
    for node in _holders(model):
        own = {"If": 1, "Loop": 2}.get(node.op_type, 0)
        yield from ((node, index) for index in range(own, len(node.inputs)))
        for body in walk.bodies(node):
            yield from ((body, index) for index in range(own // 2, len(body.outputs)))


def _holders(model: ir.Model) -> list[ir.Node]:
    return [n for n in walk.nodes(model.graph) if control_flow.is_if(n) or control_flow.is_loop(n)]


def _at(holder: ir.Node | ir.Graph, index: int) -> ir.Value | None:
    return holder.inputs[index] if isinstance(holder, ir.Node) else holder.outputs[index]


def _cast(x: ir.Value, to: ir.DataType) -> ir.Node:
    node = ir.node("Cast", [x], {"to": int(to)}, name="")
    names.propose(node.outputs[0], f"{x.name}/Cast")
    return node


def _cast_for(holder: ir.Node | ir.Graph, index: int, dtype: ir.DataType) -> None:
    value = _at(holder, index)
    assert value is not None
    if isinstance(holder, ir.Graph) and value.is_graph_input() and value.graph is holder:
        return  # it passes straight through, and gets its type as an input
    (new,) = (node := _cast(value, dtype)).outputs
    if isinstance(holder, ir.Node):
        walk.graph_of(holder).insert_before(holder, node)
        holder.replace_input_with(index, new)
        return
    holder.append(node)
    new.type, new.shape, new.doc_string = ir.TensorType(dtype), value.shape, value.doc_string
    new.metadata_props.update(value.metadata_props)
    holder.outputs[index], name = new, value.name
    value.name = f"{name}/before"
    names.insist(new, name)


def _cast_back(value: ir.Value, old: ir.DataType, new: ir.DataType) -> None:
    uses, node, graph = list(value.uses()), _cast(value, old), value.graph
    assert graph is not None
    mark(node.outputs[0])
    if (before := value.producer()) is not None:
        graph.insert_after(before, node)
    elif len(graph):
        graph.insert_before(graph[0], node)
    else:
        graph.append(node)
    for user, index in uses:
        user.replace_input_with(index, node.outputs[0])
    value.type = ir.TensorType(new)
    if value.const_value is not None:
        value.const_value = in_type(value.const_value, new)
