"""Cleans up after the passes that add and remove ops. Effects are neither merged nor dropped."""

from collections.abc import Hashable

import onnx_ir as ir

from acdc.ir import edges, edits, interface, marks, ops, walk
from acdc.ir.build.builder import Builder, replacing_many, scope_of
from acdc.ir.constants import CONTENTS_LIMIT
from acdc.ir.effects.dead_code import remove_dead_code
from acdc.ir.effects.table import Effects
from acdc.ir.shapes import Fact, Size
from acdc.ir.variables import is_identity
from acdc.passes.context import Context
from acdc.passes.policy import Policy


def simplify(model: ir.Model, context: Context) -> None:
    """A model that no other pass edited is left as its author wrote it."""
    if not context.is_edited:
        return
    effects = context.effects(model)
    remove_dead_code(model, effects)
    if not Policy.of(context.options).denies(("", "Constant")):
        with replacing_many(op := Builder(model)):
            _fold_shapes(op, effects)
    for graph in walk.graphs(model.graph):
        _merge_twins(graph, effects)
    _skip_final_copies(model)
    remove_dead_code(model, effects)


def _skip_final_copies(model: ir.Model) -> None:
    """onnxruntime keeps an Identity before an output, and copies, if its input has other uses."""
    copies = []
    for _, output in interface.state_pairs(model):
        while (node := output.producer()) and is_identity(node) and not _is_pinned(node):
            (source,) = walk.inputs(node)
            if source.producer() is None or source.is_graph_output():
                break
            edits.succeed(output, source)
            edits.detach(node)
            copies.append(node)
            output = source
    edits.remove(copies)


def _is_pinned(node: ir.Node) -> bool:
    is_marked = node.metadata_props and (edges.has_edges(node) or marks.role(node))
    return bool(is_marked or walk.bodies(node))


def _is_movable(node: ir.Node, effects: Effects) -> bool:
    pinned = effects.of(node) or _is_pinned(node)
    return not pinned and not any(map(ir.Value.is_graph_output, node.outputs))


def _fold_shapes(op: Builder, effects: Effects) -> None:
    """Compute each shape once, from the first value that has it, so that no tensor waits for it."""
    model = op.model
    first_with_shape: dict[tuple[Size, ...], ir.Value] = {}
    first_with_contents: dict[Hashable, ir.Value] = {}
    for value in model.graph.inputs:
        if (shape := op.shapes[value].shape) is not None:
            first_with_shape.setdefault(shape, value)
    for node in list(model.graph):
        if not node.outputs or node.op_type == "Constant":
            continue
        result = node.outputs[0]
        fact = op.shapes[result]
        if fact.shape is not None and fact.static_shape is None:
            first_with_shape.setdefault(fact.shape, result)
        if len(node.outputs) > 1 or fact.dtype != ir.DataType.INT64:
            continue
        if not _is_movable(node, effects):
            continue
        op.scope = scope_of(node)
        key = _contents_key(fact)
        if fact.constant is not None:
            op.replace(node, op(fact.constant))
        elif key is not None and first_with_contents.setdefault(key, result) is not result:
            op.replace(node, op(first_with_contents[key]))
        elif ops.key_of(node) == ("", "Shape"):
            shape = op.shapes[walk.inputs(node)[0]].shape
            if shape in first_with_shape:
                node.replace_input_with(0, first_with_shape[shape])


def _contents_key(fact: Fact) -> Hashable | None:
    if fact.contents is None or any(item is None for item in fact.contents.flat):
        return None
    return fact.shape, *fact.contents.flat


def _merge_twins(graph: ir.Graph, effects: Effects) -> None:
    first: dict[Hashable, ir.Node] = {}
    twins = []
    for node in graph:
        key = _twin_key(node) if _is_movable(node, effects) else None
        if key is not None and (original := first.setdefault(key, node)) is not node:
            for copy, value in zip(node.outputs, original.outputs, strict=True):
                copy.replace_all_uses_with(value)
            twins.append(node)
    edits.remove(twins)


def _twin_key(node: ir.Node) -> Hashable | None:
    settings: list[Hashable] = []
    for name, attribute in sorted(node.attributes.data.items()):
        if attribute.type == ir.AttributeType.TENSOR:
            tensor = attribute.value
            if tensor.size > CONTENTS_LIMIT or tensor.dtype.is_string():
                return None
            settings.append((name, tensor.dtype, tensor.shape.numpy(), tensor.tobytes()))
        elif attribute.type == ir.AttributeType.TENSORS:
            return None
        else:
            settings.append((name, repr(attribute.value)))  # repr tells 0.0 from -0.0
    present = tuple([bool(value.name) for value in node.outputs])
    return node.op_identifier(), tuple(node.inputs), tuple(settings), present
