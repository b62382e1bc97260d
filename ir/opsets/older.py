"""Fits a node to an older version of its op: by the listed changes, then by the two schemas."""

import onnx_ir as ir

from acdc.ir import schemas, walk
from acdc.ir.audited import AUDITED
from acdc.ir.build import signatures
from acdc.ir.errors import Error
from acdc.ir.ops import key_of
from acdc.ir.opsets.draft import NodeDraft
from acdc.ir.opsets.registry import DOWN
from acdc.ir.shapes import Shapes


def older_draft(node: ir.Node, shapes: Shapes, opset: int) -> NodeDraft | None:
    """Drafts the node for an older opset, or returns None if it fits. Raises if it cannot."""
    own = schemas.of(node, shapes.model.opset_imports)
    if node.domain or own is None or own.standard is None or own.since <= opset:
        return None
    older = schemas.find(key_of(node), opset)
    if older is None:
        raise Error(f"the op came with opset {schemas.history(key_of(node))[0].since}")
    if own.since > AUDITED:
        raise Error(f"acdc does not know how the op changed in opset {own.since}")
    draft = NodeDraft(node, own, shapes)
    for since, undo in sorted(DOWN.get(node.op_type, ()), key=lambda change: -change[0]):
        if opset < since <= own.since:
            undo(draft)
    _fit_attributes(draft, older)
    _fit_inputs(draft, older)
    _check_outputs(draft, older)
    _check_types(draft, older)
    return draft


def _fit_attributes(draft: NodeDraft, older: schemas.Schema) -> None:
    """Drops the attributes that the older op lacks, and raises unless they have their defaults."""
    for name in sorted(draft.attributes.keys() - older.attributes.keys()):
        known = draft.schema.attributes.get(name)
        if known is None or draft.get(name) != known.default:
            raise Error(f"it sets {name}={draft.get(name)!r}")
        draft.drop(name)


def _fit_inputs(draft: NodeDraft, older: schemas.Schema) -> None:
    for index in [index for index in draft.inputs if older.input(index) is None]:
        parameter = draft.schema.inputs[index]
        name = signatures.former_attribute(parameter)
        if name not in older.attributes:
            raise Error(f"it takes the input {parameter.name!r}")
        constant = draft.take_constant(index)
        if not constant.size:
            raise Error(f"its input {parameter.name!r} is empty")
        draft.attributes[name] = signatures.coerce(name, older.attributes[name].type, constant)
    for index, parameter in enumerate(older.inputs):
        is_given = index in draft.inputs or index in draft.constants
        if not (is_given or parameter.optional or parameter.variadic):
            raise Error(f"it leaves out the input {parameter.name!r}")


def _check_outputs(draft: NodeDraft, older: schemas.Schema) -> None:
    if draft.node.outputs and older.output(len(draft.node.outputs) - 1) is None:
        raise Error(f"it has {len(draft.node.outputs)} outputs")


def _check_types(draft: NodeDraft, older: schemas.Schema) -> None:
    named = [index for index, value in enumerate(draft.node.outputs) if walk.name(value)]
    given = [(older.input(index), fact.type) for index, fact in draft.inputs.items()]
    given += [(older.output(index), draft.output(index).type) for index in named]
    bound: dict[str, ir.DataType] = {}
    for parameter, type in given:
        if parameter is None or type is None or type.dtype is None:
            continue
        if not parameter.allows(type):
            raise Error(f"its {parameter.name!r} is a {schemas.type_string(type)}")
        first = bound.setdefault(parameter.type_variable, type.dtype)
        if parameter.type_variable and first != type.dtype:
            raise Error(f"it mixes {first.name} and {type.dtype.name}")
