"""Whether a provider has a kernel for a node, decided as onnxruntime does, from a table."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from acdc.ir import edits, ops, schemas, walk
from acdc.ir.build.builder import Builder
from acdc.ir.errors import Error
from acdc.ir.shapes import Shapes
from acdc.passes import targets
from acdc.passes.decompositions.schema_bodies import schema_body
from acdc.passes.targets import Kernel, KernelTable

Binding = dict[str, str]
"""A node's proven types, under the names by which kernels constrain them."""


def missing_kernel(table: KernelTable, node: ir.Node, shapes: Shapes) -> str | None:
    """Why the provider cannot run the node, or None."""
    lack = _lack(table, node, shapes)
    if lack is None:
        return None
    if table is targets.stock():
        return f"{table} has no kernel for {lack}"
    if _lack(targets.stock(), node, shapes) is not None:
        return f"{table} has no kernel for {lack}, and cpu has none either"
    if node.outputs and all(shapes[value].constant is not None for value in node.outputs):
        return None  # it is folded when the model is loaded
    return f"{table} has no kernel for {lack}, so it falls back to the CPU"


def _lack(table: KernelTable, node: ir.Node, shapes: Shapes) -> str | None:
    key = ops.key_of(node)
    if key == ("", "Constant"):  # it becomes an initializer
        return None
    opset = max(node.version or 0, shapes.model.opset_imports.get(node.domain, 1))
    schema = schemas.find(key, opset) or schemas.of(node, shapes.model.opset_imports)
    types = {} if schema is None else dict(_types(node, schema, shapes))
    # The schemas of a provider's own ops may be missing from this build of onnxruntime.
    since = opset if schema is None else schema.since

    def serves(table: KernelTable, types: Binding) -> bool:
        return any(k.serves(since) and not _refused(k, types) for k in table.kernels.get(key, ()))

    if serves(table, types):
        return None
    # A body is expanded only when no provider takes the node, and the CPU's is always there.
    if not serves(targets.stock(), types) and _has_body(key, opset):
        return _lack_in_body(table, node, Builder(shapes.model, shapes))
    if table is targets.stock() and _casts_to_float(node, shapes):
        widened = {name: "float" if type == "float16" else type for name, type in types.items()}
        if serves(table, widened):
            return None
    return ops.name_of(node) + _difference(table.kernels.get(key, []), opset, since, types)


def _casts_to_float(node: ir.Node, shapes: Shapes) -> bool:
    """Whether a node takes float16, which onnxruntime casts where the CPU has no kernel for it."""
    return any(shapes[value].dtype == ir.DataType.FLOAT16 for value in walk.inputs(node))


@cache
def _has_body(key: schemas.OpKey, opset: int) -> bool:
    """Whether an op has a function body in this opset, or an earlier one of unchanged ops."""
    schema = schemas.find(key, opset)
    standard: Any = None if schema is None else schema.standard
    if standard is None or standard.has_context_dependent_function:
        return standard is not None
    version = max((v for v in standard.function_opset_versions if v <= opset), default=None)
    if version is None:
        return False
    body = onnx.FunctionProto.FromString(standard.get_function_with_opset_version(version))
    used = {(inner.domain, inner.op_type) for inner in body.node}
    return all(schemas.find(op, version) is schemas.find(op, opset) for op in used)


def _lack_in_body(table: KernelTable, node: ir.Node, op: Builder) -> str | None:
    made: list[ir.Node] = []
    try:
        made = op.take(result for result in schema_body(op, node) if result is not None)
        lack = next(filter(None, (_lack(table, n, op.shapes) for n in walk.nodes(made))), None)
    except Error:
        if any(op.shapes[value].type is None for value in walk.inputs(node)):
            return None  # the value whose type is not proven gets the finding
        return f"{ops.name_of(node)} with these types and attributes"
    finally:
        for trial in (*made, *op.take(())):
            edits.detach(trial)
    return lack and f"{ops.name_of(node)}, whose function body needs {lack}"


def _types(node: ir.Node, schema: schemas.Schema, shapes: Shapes) -> Iterator[tuple[str, str]]:
    """Yields a node's types by input name and type variable, last to first, so the first wins."""
    pairs = [
        *((schema.input(index), value) for index, value in enumerate(node.inputs)),
        *((schema.output(index), value) for index, value in enumerate(node.outputs)),
    ]
    typed = [(p, _type_string(shapes[v].type)) for p, v in reversed(pairs) if p and v is not None]
    yield from ((parameter.name, type) for parameter, type in typed if type)
    yield from ((parameter.type_variable, type) for parameter, type in typed if type)


def _type_string(type: ir.TypeProtocol | None) -> str | None:
    if isinstance(type, ir.SequenceType | ir.OptionalType):
        holder, held = "seq" if isinstance(type, ir.SequenceType) else "optional", type.elem_type
        return f"{holder}({inner})" if (inner := _type_string(held)) else None
    return type.dtype.name.lower() if isinstance(type, ir.TensorType) else None


def _refused(kernel: Kernel, types: Binding) -> list[str]:
    return [n for n, allowed in kernel.types.items() if n in types and types[n] not in allowed]


def _difference(kernels: list[Kernel], opset: int, since: int, types: Binding) -> str:
    """How a node differs from the kernels that its op has."""
    current = [kernel for kernel in kernels if kernel.serves(since)]
    if not current:
        return f" in opset {opset}" if kernels else ""
    refused = _refused(min(current, key=lambda kernel: len(_refused(kernel, types))), types)
    return " with " + " and ".join(f"{name} = {types[name]}" for name in refused)
