"""The places where files keep weights: initializers, Constant nodes, and attributes."""

from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import edits, exporters, interface, names, opsets, walk
from acdc.ir.build.builder import Builder
from acdc.ir.constants import stored_tensor
from acdc.ir.files import data_files
from acdc.ir.ops import key_of
from acdc.passes.weights import roles
from acdc.passes.weights.linear_models import linear_model

_OPSET = 13


class Store(NamedTuple):
    name: str
    tensor: ir.TensorProtocol
    write: Callable[[NDArray[Any]], None]


def stores(model: ir.Model) -> Iterator[Store]:
    for graph in walk.graphs(model.graph):
        for name, value in graph.initializers.items():
            if value.const_value is not None:
                yield Store(name, value.const_value, partial(_write, value, name))
    for value, tensor in constants(model).items():
        yield Store(walk.name(value), tensor, partial(_write, value, tensor.name))
    for linear in filter(None, map(linear_model, walk.nodes(model.graph))):
        for part, array in linear.weights().items():
            yield Store(linear.name(part), ir.Tensor(array), partial(linear.write, part))


def constants(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    """The results of the Constant nodes that hold a float tensor."""
    return {
        node.outputs[0]: tensor
        for node in walk.nodes(model.graph)
        if key_of(node) == ("", "Constant") and "value" in node.attributes.data
        if (tensor := stored_tensor(node.outputs[0])) and tensor.dtype.is_floating_point()
    }


def name_apart(model: ir.Model, reserved: Iterable[str] = ()) -> None:
    """Give each store a name that it keeps in a step. Two branches may use one name."""
    graphs, outer = walk.graphs(model.graph), {*model.graph.inputs, *model.graph.outputs}
    taken = set(reserved)
    namer = names.Namer([*taken, *(value.name for g in graphs for value in walk.values(g))])
    for value in [*(v for graph in graphs for v in graph.initializers.values()), *constants(model)]:
        if value.name in taken and value not in outer:
            value.name = namer.fresh(walk.name(value))
        taken.add(walk.name(value))


def gather(model: ir.Model, named: Container[str] = (), linear_models: bool = True) -> None:
    """Make every weight an initializer of the main graph, and the `named` constants too."""
    edits.hoist_all(model.graph)
    held = constants(model)
    chosen = weights_in_constants(model) | {value for value in held if value.name in named}
    lifted = [value for value in held if value in chosen and not value.is_graph_output()]
    namer = names.Namer(model.graph.initializers)
    for value in lifted:
        stored = _store(model, namer.fresh(walk.name(value)), held[value])
        value.replace_all_uses_with(stored)
    edits.remove(filter(None, map(ir.Value.producer, lifted)))
    for linear in [*filter(None, map(linear_model, walk.nodes(model.graph)))] * linear_models:
        opsets.require(model, _OPSET)
        arrays = linear.weights().items()
        weights = [_store(model, namer.fresh(linear.name(n)), ir.Tensor(x)) for n, x in arrays]
        linear.decompose(Builder(model), *weights)


def weights_in_constants(model: ir.Model) -> set[ir.Value]:
    """The constants that are named like a parameter, or are a layer's weight or bias."""
    uses = {
        value: list(roles.final_uses(value, through={"Transpose"}))
        for value, tensor in constants(model).items()
        if len(tensor.shape) and not exporters.is_literal(model, walk.name(value))
    }
    layers = {n for found in uses.values() for n, index in found if roles.layer_part(n, index)}

    def is_parameter(node: ir.Node, index: int) -> bool:
        is_bias = node.op_type == "Add" and not layers.isdisjoint(node.predecessors())
        return is_bias or bool(roles.layer_part(node, index))

    return {
        value
        for value, found in uses.items()
        if exporters.names_parameter(walk.name(value)) or any(is_parameter(*use) for use in found)
    }


def _store(model: ir.Model, name: str, tensor: ir.TensorProtocol) -> ir.Value:
    interface.require_ir_version(model, 4)  # before that, each initializer is an input
    value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
    model.graph.register_initializer(value)
    return value


def _write(value: ir.Value, name: str | None, array: NDArray[Any]) -> None:
    data_files.hold(value.producer() or value, ir.tensor(array, name=name))
