"""A model's structure as a ModelProto that needs no weights, to see whether a runtime loads it.

It works on protobuf and not on the IR, whose reader mends some faults, such as a name used twice.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count

import onnx

from acdc.ir.schemas import OpKey

_Weight = onnx.TensorProto | onnx.SparseTensorProto


def feed_weights(model: onnx.ModelProto) -> None:
    """Make an input of each initializer and Constant whose contents are elsewhere."""
    main, fresh = model.graph, (f"acdc.weight.{number}" for number in count())
    for graph in list(_graphs(main)):
        fed = {value.name: value for value in graph.input}
        for name, weight in dict(_take_weights(graph)).items():
            type = onnx.helper.make_tensor_type_proto(_contents(weight).data_type, weight.dims)
            if name not in fed:
                if graph is not main:
                    _rename(graph, name, name := next(fresh))
                main.input.add(name=name, type=type)
            elif not fed[name].type.tensor_type.elem_type:
                fed[name].type.CopyFrom(type)
            elif isinstance(weight, onnx.TensorProto) and not _fits(weight, fed[name]):
                graph.initializer.append(weight)  # a runtime objects before it reads the contents


def without_ops(model: onnx.ModelProto, ops: Collection[OpKey], types: Mapping[str, int]) -> None:
    """Remove each node of the main graph that holds such an op, or contents that are elsewhere.

    Its results become inputs, if `types` has their element types. Else their users go too.
    """
    removed = set(ops)

    def must_go(node: onnx.NodeProto) -> bool:
        return any(_key(inner) in removed or _lacks_contents(inner) for inner in _nodes([node]))

    def is_lost(function: onnx.FunctionProto) -> bool:
        return (function.domain, function.name) in removed or any(map(must_go, function.node))

    while going := list(filter(is_lost, model.functions)):
        for function in going:
            removed.add((function.domain, function.name))
            model.functions.remove(function)
    graph, kept, lost = model.graph, [], set[str]()
    for node in graph.node:
        if not must_go(node) and lost.isdisjoint(_used([node])):
            kept.append(node)
            continue
        for name in filter(None, node.output):
            if name in types:
                graph.input.append(onnx.helper.make_tensor_value_info(name, types[name], None))
            else:
                lost.add(name)
    if len(kept) < len(graph.node):
        keep_only(graph, kept)


def keep_only(graph: onnx.GraphProto, kept: Sequence[onnx.NodeProto]) -> None:
    """Keeps only these nodes.

    What the others used of them becomes an output, and so stays alive.
    """
    made = dict.fromkeys(name for node in kept for name in node.output if name)
    needed = set(_used(graph.node)) - set(_used(kept))
    outputs = [value for value in graph.output if value.name in made]
    needed -= {value.name for value in outputs}
    outputs += (onnx.ValueInfoProto(name=name) for name in made if name in needed)
    declared = [value for value in graph.value_info if value.name in made]
    part = onnx.GraphProto(node=kept, output=outputs, value_info=declared)
    for field in ("node", "output", "value_info"):
        graph.ClearField(field)
    graph.MergeFrom(part)
    if not graph.output:  # onnxruntime refuses a graph without any value
        idle = onnx.helper.make_tensor_value_info("acdc.idle", onnx.TensorProto.FLOAT, [])
        graph.input.append(idle)
        graph.output.append(idle)


def _take_weights(graph: onnx.GraphProto) -> Iterator[tuple[str, _Weight]]:
    for stored in (graph.initializer, graph.sparse_initializer):
        for index in reversed(range(len(stored))):
            if _is_elsewhere(stored[index]):
                yield _contents(weight := stored.pop(index)).name, weight
    for index in reversed(range(len(graph.node))):
        if _key(node := graph.node[index]) == ("", "Constant") and node.output:
            for weight in filter(_is_elsewhere, _held(node)):
                yield graph.node.pop(index).output[0], weight
                break


def _fits(default: onnx.TensorProto, input: onnx.ValueInfoProto) -> bool:
    declared = input.type.tensor_type
    sizes = [d.dim_value if d.HasField("dim_value") else -1 for d in declared.shape.dim]
    has_sizes = len(sizes) == len(default.dims) and all(
        size < 0 or size == stored for size, stored in zip(sizes, default.dims, strict=True)
    )
    return declared.elem_type == default.data_type and (has_sizes or not declared.HasField("shape"))


def _contents(weight: _Weight) -> onnx.TensorProto:
    return weight if isinstance(weight, onnx.TensorProto) else weight.values


def _is_elsewhere(weight: _Weight) -> bool:
    parts = [weight] if isinstance(weight, onnx.TensorProto) else [weight.values, weight.indices]
    if not math.prod(weight.dims):  # an empty one may stand for an input that is left out
        for part in parts:
            part.ClearField("external_data")
            part.ClearField("data_location")
    return any(part.data_location == onnx.TensorProto.EXTERNAL for part in parts)


def _held(node: onnx.NodeProto) -> Iterator[_Weight]:
    for attribute in node.attribute:
        yield from [attribute.t] * attribute.HasField("t")
        yield from [attribute.sparse_tensor] * attribute.HasField("sparse_tensor")
        yield from attribute.tensors


def _lacks_contents(node: onnx.NodeProto) -> bool:
    stored = (weight for body in _bodies(node) for weight in body.initializer)
    return any(map(_is_elsewhere, (*_held(node), *stored)))


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    """Renames the uses of a value, except in bodies that define that name themselves."""
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for body in _bodies(node):
            if old not in [v.name for v in body.input] + [t.name for t in body.initializer]:
                _rename(body, old, new)
    if any(value.name == old for value in graph.output):
        graph.node.append(onnx.helper.make_node("Identity", [new], [old]))


def _key(node: onnx.NodeProto) -> OpKey:
    return "" if node.domain == "ai.onnx" else node.domain, node.op_type


def _bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for body in (body for node in graph.node for body in _bodies(node)):
        yield from _graphs(body)


def _nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in _bodies(node):
            yield from _nodes(body.node)


def _used(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    for node in _nodes(nodes):
        yield from node.input
        yield from (value.name for body in _bodies(node) for value in body.output)
