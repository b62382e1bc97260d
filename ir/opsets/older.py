"""Fits a node to an older version of its op: by the listed changes, then by the two schemas."""

import onnx_ir as ir

from acdc.ir import schemas, walk
from acdc.ir.audited import AUDITED
from acdc.ir.build import signatures
from acdc.ir.errors import Error
from acdc.ir.ops import key_of
from acdc.ir.opsets.form import Form
from acdc.ir.opsets.registry import DOWN
from acdc.ir.shapes import Shapes


def older_form(node: ir.Node, shapes: Shapes, opset: int) -> Form | None:
    """None if the node needs no change. An Error says why that opset cannot express it."""
    own = schemas.of(node, shapes.model.opset_imports)
    if node.domain or own is None or own.standard is None or own.since <= opset:
        return None
    older = schemas.find(key_of(node), opset)
    if older is None:
        raise Error(f"the op came with opset {schemas.history(key_of(node))[0].since}")
    if own.since > AUDITED:
        raise Error(f"acdc does not know how the op changed in opset {own.since}")
    form = Form(node, own, shapes)
    for since, undo in sorted(DOWN.get(node.op_type, ()), key=lambda change: -change[0]):
        if opset < since <= own.since:
            undo(form)
    _fit_attributes(form, older)
    _fit_inputs(form, older)
    _check_outputs(form, older)
    _check_types(form, older)
    return form


def _fit_attributes(form: Form, older: schemas.Schema) -> None:
    """An attribute is added with a default that keeps the old meaning, or is a listed change."""
    for name in sorted(form.attributes.keys() - older.attributes.keys()):
        known = form.schema.attributes.get(name)
        if known is None or form.get(name) != known.default:
            raise Error(f"it sets {name}={form.get(name)!r}")
        form.drop(name)


def _fit_inputs(form: Form, older: schemas.Schema) -> None:
    for index in [index for index in form.inputs if older.input(index) is None]:
        parameter = form.schema.inputs[index]
        name = signatures.former_attribute(parameter)
        if name not in older.attributes:
            raise Error(f"it takes the input {parameter.name!r}")
        constant = form.take_constant(index)
        if not constant.size:
            raise Error(f"its input {parameter.name!r} is empty")
        form.attributes[name] = signatures.coerce(name, older.attributes[name].type, constant)
    for index, parameter in enumerate(older.inputs):
        is_given = index in form.inputs or index in form.constants
        if not (is_given or parameter.optional or parameter.variadic):
            raise Error(f"it leaves out the input {parameter.name!r}")


def _check_outputs(form: Form, older: schemas.Schema) -> None:
    if form.node.outputs and older.output(len(form.node.outputs) - 1) is None:
        raise Error(f"it has {len(form.node.outputs)} outputs")


def _check_types(form: Form, older: schemas.Schema) -> None:
    named = [index for index, value in enumerate(form.node.outputs) if walk.name(value)]
    given = [(older.input(index), fact.type) for index, fact in form.inputs.items()]
    given += [(older.output(index), form.output(index).type) for index in named]
    bound: dict[str, ir.DataType] = {}
    for parameter, type in given:
        if parameter is None or type is None or type.dtype is None:
            continue
        if not parameter.allows(type):
            raise Error(f"its {parameter.name!r} is a {schemas.spell_type(type)}")
        first = bound.setdefault(parameter.type_variable, type.dtype)
        if parameter.type_variable and first != type.dtype:
            raise Error(f"it mixes {first.name} and {type.dtype.name}")
