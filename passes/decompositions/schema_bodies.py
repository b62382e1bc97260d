"""The decomposition that the standard itself gives an op, as a function body in its schema."""

import onnx
import onnx_ir as ir

from acdc.ir import schemas, walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.cloning import Substitution
from acdc.ir.errors import Error
from acdc.ir.ops import key_of


def has_body(op: Builder, node: ir.Node) -> bool:
    schema = schemas.of(node, op.model.opset_imports)
    return schema is not None and bool(_versions(schema))


def schema_body(op: Builder, node: ir.Node) -> list[Expr | None]:
    schema = schemas.of(node, op.model.opset_imports)
    assert schema is not None
    proto = _function(op, node, schema)
    # A body lists also the outputs that the node leaves out, and then does not compute them.
    listed, computed = list(proto.output), {name for inner in proto.node for name in inner.output}
    proto.output[:] = [name for name in listed if name and name in computed]
    function = ir.serde.deserialize_function(proto)
    for inner in walk.nodes(function.graph):
        found = schemas.find(key_of(inner), function.opset_imports.get(inner.domain, 1))
        inner.version = (
            found.since if found else None
        )  # the model's opset need be no later than that
    settings = {
        name: ir.Attr(name, attribute.type, attribute.default)
        for name, attribute in schema.attributes.items()
        if attribute.default is not None
    }
    values: Substitution = {v: walk.input_at(node, i) for i, v in enumerate(function.inputs)}
    values |= _captures(node, function)
    op.replay(function, values, settings | dict(node.attributes))
    results = {old.name: values.get(old) for old in function.outputs}
    return [op(new) if (new := results.get(name)) else None for name in listed[: len(node.outputs)]]


def _captures(node: ir.Node, function: ir.Function) -> Substitution:
    """Maps the outer values that the node's subgraph uses, which the function knows by name."""
    inner = [graph for body in walk.bodies(node) for graph in walk.graphs(body)]
    own = {value.name for graph in inner for value in walk.values(graph)}
    used = (value for graph in inner for user in graph for value in walk.inputs(user))
    outer = {value.name: value for value in used if value.graph not in inner}
    taken = {value.name for graph in walk.graphs(function.graph) for value in walk.values(graph)}
    if clashes := sorted(map(str, outer.keys() & taken - own)):
        raise Error(f"the standard's body has its own value {clashes[0]!r}. Rename the model's")
    return {
        value: outer[value.name]
        for user in walk.nodes(function.graph)
        for value in walk.inputs(user)
        if value.graph is None and value.name in outer
    }


def _versions(schema: schemas.Schema) -> list[int]:
    standard = schema.standard
    return [] if standard is None else sorted(standard.all_function_opset_versions)  # type: ignore[attr-defined]


def _function(op: Builder, node: ir.Node, schema: schemas.Schema) -> onnx.FunctionProto:
    standard, versions = schema.standard, _versions(schema)
    assert standard is not None
    version = max((v for v in versions if v <= op.opset), default=versions[0])
    if version in standard.function_opset_versions:  # type: ignore[attr-defined]
        return onnx.FunctionProto.FromString(standard.get_function_with_opset_version(version))  # type: ignore[attr-defined]
    call = ir.serde.serialize_node(node)
    call.input[:] = ["" if value is None else "given" for value in node.inputs]
    types = [_type(op, value).SerializeToString() for value in node.inputs]
    body = standard.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
        version, call.SerializeToString(), types
    )
    if not body:
        raise Error("the standard has no body for these types and attributes")
    return onnx.FunctionProto.FromString(body)


def _type(op: Builder, value: ir.Value | None) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    if value is not None and (type := op.shapes[value].type) is not None:
        ir.serde.serialize_type_into(proto, type)
        if (shape := op.shapes[value].declared_shape) is not None:
            ir.serde.serialize_shape_into(proto, shape)
    return proto
