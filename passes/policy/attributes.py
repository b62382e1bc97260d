"""Checks a node's attributes, given or implied, against their limits."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from acdc.ir import ops, schemas, walk
from acdc.ir.build import signatures
from acdc.ir.shapes import Shapes
from acdc.passes.config.attribute_limits import AttributeLimit

# What the standard says in prose alone: the value on each axis, and how many each axis has.
_PER_AXIS = {"strides": (1, 1), "dilations": (1, 1), "output_padding": (0, 1), "pads": (0, 2)}
_FILTER_INPUT = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "DeformConv": 1, "QLinearConv": 3}


def breaches(limits: Iterable[AttributeLimit], node: ir.Node, shapes: Shapes) -> Iterator[str]:
    for limit in limits:
        name = limit.attribute
        if not ops.matches(limit.op, ops.key_of(node)) or not _has(node, name, shapes):
            continue
        value = _value(node, name, shapes)
        if value is None:
            yield f"{name} of {ops.name_of(node)} is not proven to be within its limit"
        elif wanted := limit.breach(value):
            shown = list(value) if isinstance(value, tuple) else value
            text = f"{shown:.7g}" if isinstance(shown, float) else repr(shown)
            yield f"{name} of {ops.name_of(node)} is {text}, and must be {wanted}"


def _has(node: ir.Node, name: str, shapes: Shapes) -> bool:
    """Whether a node's op has an attribute in this opset, or the input that it became."""
    schema = schemas.of(node, shapes.model.opset_imports)
    if name in node.attributes or schema is None:
        return name in node.attributes
    having = [one for one in schemas.history(ops.key_of(node)) if name in one.attributes]
    is_input = name in map(signatures.former_attribute, schema.inputs)
    return bool(having) and (is_input or having[-1].since >= schema.since)


def _value(node: ir.Node, name: str, shapes: Shapes) -> object:
    if name in node.attributes:
        return node.attributes[name].value
    schema = schemas.of(node, shapes.model.opset_imports)
    if schema is None:
        return None
    for index, parameter in enumerate(schema.inputs):  # a later opset may have made it an input
        given = walk.input_at(node, index)
        if given is not None and signatures.former_attribute(parameter) == name:
            constant = shapes[given].constant
            return None if constant is None else constant.tolist()
    # An attribute of another opset has the default that keeps this opset's behaviour.
    versions = (schema, *reversed(schemas.history(ops.key_of(node))))
    default = next(v.attributes[name].default for v in versions if name in v.attributes)
    return _implied(node, name, shapes) if default is None else default


def _implied(node: ir.Node, name: str, shapes: Shapes) -> object:
    shape = shapes[walk.inputs(node)[0]].shape if node.inputs else None
    if name == "kernel_shape" and node.op_type in _FILTER_INPUT:
        filters = shapes[walk.inputs(node)[_FILTER_INPUT[node.op_type]]].static_shape
        return filters and filters[2:]
    if name == "perm" and shape is not None:
        return tuple(reversed(range(len(shape))))
    if name == "pads" and walk.attribute(node, "auto_pad", "").startswith("SAME"):
        return None
    if name in _PER_AXIS:
        value, count = _PER_AXIS[name]
        return (value,) * count * (len(shape) - 2 if shape else 1)
    return None
