"""Converts between protobuf and onnx-ir, keeping what onnx-ir alone would drop or refuse."""

from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir

from acdc.ir import limits, names, walk
from acdc.ir.files import raw_text, splice, stored

Scope = onnx.GraphProto | onnx.FunctionProto

_MAP_DOMAIN = "acdc.map"
_TRAINING_INFO, _RAW_TEXT = "acdc.training_info", "acdc.raw_text"
_SUBGRAPHS = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS)


def from_proto(proto: onnx.ModelProto, contents: splice.Contents) -> ir.Model:
    """Converts a ModelProto to the IR. The model takes `proto` over, and shares its weights."""
    scopes = _scopes(proto)
    has_raw_text = raw_text.disguise(proto)
    _densify(scopes, main=proto.graph)
    for scope in scopes:
        _prepare(scope, contents)
    _merge_opsets(proto)
    for function in proto.functions:
        _merge_opsets(function)
    model = ir.serde.deserialize_model(proto)
    model.meta[_TRAINING_INFO], model.meta[_RAW_TEXT] = list(proto.training_info), has_raw_text
    splice.attach(model.graph, contents)
    for tensor in tensors(model):
        if isinstance(tensor, ir.TensorProtoTensor):
            tensor.metadata_props.clear()  # its proto has them, and both would be written
    if model.functions:
        _name_results_of_calls(model)
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    proto.training_info.extend(model.meta.get(_TRAINING_INFO, ()))
    for scope in _scopes(proto):
        for attribute in _attributes(scope):
            _recode(attribute, lambda raw: raw_text.encode(raw.decode(errors="surrogateescape")))
        for type in _element_types(scope):
            if type.opaque_type.domain == _MAP_DOMAIN:
                type.map_type.ParseFromString(bytes.fromhex(type.opaque_type.name))
    stored.make_sparse_again(proto.graph)
    if model.meta.get(_RAW_TEXT):
        raw_text.restore(proto)
    return proto


def tensor_attributes(graph: ir.Graph) -> Iterator[tuple[ir.Node, ir.Attr]]:
    for node in graph:
        for attribute in list(node.attributes.data.values()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                yield node, attribute


def tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in walk.every_graph(model):
        yield from (t for v in graph.initializers.values() if (t := v.const_value) is not None)
        yield from (attribute.value for _, attribute in tensor_attributes(graph))


def _scopes(proto: onnx.ModelProto) -> list[Scope]:
    """Every graph and function. Refuses too many nodes before it walks them."""
    found: list[tuple[Scope, int]] = [(proto.graph, 0), *((f, 0) for f in proto.functions)]
    nodes = 0
    for scope, depth in found:
        limits.check_nodes(nodes := nodes + len(scope.node))
        limits.check_depth(depth)
        for attribute in _attributes(scope):
            if attribute.type in _SUBGRAPHS:
                bodies = attribute.graphs if attribute.graphs else [attribute.g]
                found += ((body, depth + 1) for body in bodies if not attribute.ref_attr_name)
    return [scope for scope, _ in found]


def _attributes(scope: Scope) -> Iterator[onnx.AttributeProto]:
    yield from scope.attribute_proto if isinstance(scope, onnx.FunctionProto) else ()
    for node in scope.node:
        yield from node.attribute


def _element_types(scope: Scope) -> Iterator[onnx.TypeProto]:
    ends = (*scope.input, *scope.output) if isinstance(scope, onnx.GraphProto) else ()
    for info in (*ends, *scope.value_info):
        type = info.type
        while (kind := type.WhichOneof("value")) in ("sequence_type", "optional_type"):
            type = getattr(type, kind).elem_type
        yield type


def _densify(scopes: list[Scope], main: onnx.GraphProto) -> None:
    graphs = [scope for scope in scopes if isinstance(scope, onnx.GraphProto)]
    constants = [
        a
        for s in scopes
        for a in _attributes(s)
        if a.name == "sparse_value" and a.HasField("sparse_tensor")
    ]
    every = [t for g in graphs for t in g.sparse_initializer] + [a.sparse_tensor for a in constants]
    limits.check_made("its sparse tensors, as bytes,", [sum(map(stored.dense_bytes, every))], 1)
    for graph in graphs:
        for sparse in graph.sparse_initializer:
            graph.initializer.append(stored.dense(sparse))
            if graph is main:
                stored.remember_sparse(graph.initializer[-1])
        del graph.sparse_initializer[:]
    for attribute in constants:
        dense = stored.dense(attribute.sparse_tensor)
        attribute.CopyFrom(onnx.helper.make_attribute("value", dense))


def _prepare(scope: Scope, contents: splice.Contents) -> None:
    for tensor in scope.initializer if isinstance(scope, onnx.GraphProto) else ():
        stored.check(tensor, contents)
    for attribute in _attributes(scope):
        if attribute.type == onnx.AttributeProto.TENSOR and not attribute.ref_attr_name:
            stored.check(attribute.t)
        _recode(attribute, lambda raw: raw_text.decode(raw).encode())
    for type in _element_types(scope):
        if type.HasField("map_type"):  # onnx-ir has no map type, but keeps an opaque one
            type_text = type.map_type.SerializeToString().hex()
            type.opaque_type.domain, type.opaque_type.name = _MAP_DOMAIN, type_text


def _recode(attribute: onnx.AttributeProto, change: Callable[[bytes], bytes]) -> None:
    if not attribute.s.isascii():
        attribute.s = change(attribute.s)
    elif not all(map(bytes.isascii, attribute.strings)):
        attribute.strings[:] = list(map(change, attribute.strings))


def _merge_opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> None:
    """Renames imports of `ai.onnx` to "", the standard domain's other name. The later one wins."""
    for opset in owner.opset_import:
        if opset.domain == "ai.onnx":
            opset.domain = ""


def _name_results_of_calls(model: ir.Model) -> None:
    """Names each call's last output, since onnx-ir drops unnamed ones but a call must list all."""
    graphs = walk.every_graph(model)
    namer = names.Namer(value.name for graph in graphs for value in walk.values(graph))
    for node in (node for graph in graphs for node in graph):
        if node.op_identifier() in model.functions and node.outputs and not node.outputs[-1].name:
            node.outputs[-1].name = namer.fresh("unused")
