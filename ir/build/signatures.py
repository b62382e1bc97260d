"""Calls are written in an op's newest form, and fitted here to the oldest opset that has them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import ops, schemas
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error, did_you_mean
from acdc.ir.schemas import OpKey, Schema
from acdc.ir.shapes import Fact

_FLOORED_MOD_OF_FLOATS = 28
_FORMER_ATTRIBUTE = {"K": "k", "constant_value": "value"}


def former_attribute(parameter: schemas.Parameter) -> str:
    """The name that an input had while it was still an attribute."""
    return _FORMER_ATTRIBUTE.get(parameter.name, parameter.name)


class Call(NamedTuple):
    schema: Schema
    inputs: list[Any]
    attributes: list[ir.Attr]


_PLAIN = {int, bool, str, ir.DataType}
_FITTED: dict[Hashable, Call] = {}
"""Caches fitted calls, without their inputs, by op, opset, attributes and input types."""


def fit(key: OpKey, opset: int, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Call:
    """Fits a call to the first version of the op, from `opset` on, that can express it."""
    kinds = [_kind(x) for x in inputs]
    is_plain = all([type(x) in _PLAIN for x in attributes.values()])  # noqa: C419
    question = (key, opset, *kinds, *attributes.items()) if is_plain else None
    if known := _FITTED.get(question):
        return Call(known.schema, list(inputs[: len(known.inputs)]), known.attributes)
    call = _fit(key, opset, inputs, attributes)
    # An input that became an attribute, or came as a keyword, would be missing from the question.
    names_inputs = not attributes.keys() <= call.schema.attributes.keys()
    keeps_inputs = all(x is None for x in inputs[len(call.inputs) :]) and not names_inputs
    if question and keeps_inputs and all(type(kind) is not Fact for kind in kinds):
        _FITTED[question] = Call(call.schema, [None] * len(call.inputs), call.attributes)
    return call


def _fit(key: OpKey, opset: int, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Call:
    history = schemas.history(key)
    newest = history[-1]
    inputs, attributes = _bind(key, newest, inputs, attributes)
    floor = max(opset, 0 if key[0] else schemas.MEANING_CHANGED.get(key[1], 0))
    if key == ("", "Mod") and not attributes.get("fmod") and any(map(_is_float, inputs)):
        floor = max(floor, _FLOORED_MOD_OF_FLOATS)
    current = schemas.find(key, floor)
    for schema in history[0 if current is None else history.index(current) :]:
        if call := _express(schema, newest, inputs, attributes):
            return call
    given = ", ".join(x.dtype.name for x in inputs if isinstance(x, Expr) and x.dtype is not None)
    raise Error(f"{ops.display_name(key)} does not take inputs of the types {given}.")


def _kind(argument: Any) -> object:
    if isinstance(argument, Expr):
        return (fact := argument.fact).dtype or fact
    return None if argument is None else type(argument)


def bind(
    key: OpKey, inputs: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Splits a call's arguments into its inputs, in order, and its attributes."""
    history = schemas.history(key)
    return _bind(key, history[-1], inputs, keywords) if history else (list(inputs), dict(keywords))


def spread(key: OpKey, inputs: Sequence[Any], rank: Callable[[Any], int | None]) -> Sequence[Any]:
    """Turns `Max([a, b])` into `Max(a, b)`. For an op of fixed inputs, the list is one vector.

    `rank` gives None for what is no tensor. Scalars cannot be concatenated, so they make a vector.
    """
    if len(inputs) != 1 or not isinstance(items := inputs[0], list | tuple) or not items:
        return inputs
    if not any(p.variadic for schema in schemas.history(key)[-1:] for p in schema.inputs[:1]):
        return inputs
    ranks = list(map(rank, items))
    is_spread = all(ranks) if key == ("", "Concat") else any(n is not None for n in ranks)
    return items if is_spread else inputs


def check_names(key: OpKey, keywords: Iterable[str]) -> None:
    """Refuses an op that the standard lacks, and a keyword that its schema lacks."""
    if history := schemas.history(key):
        known = [*history[-1].attributes, *(parameter.name for parameter in history[-1].inputs)]
        for name in keywords:
            if name not in known:
                hint = did_you_mean(name, known)
                raise Error(f"{ops.display_name(key)} has no attribute or input {name!r}.{hint}")
    elif not key[0]:
        standard = (op_type for domain, op_type in schemas.known_ops() if not domain)
        raise Error(f"ONNX has no op {key[1]!r}.{did_you_mean(key[1], standard)}")


def _bind(
    key: OpKey, schema: Schema, inputs: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Sort keywords into inputs and attributes, and refuse a call that no version accepts."""
    positions = {parameter.name: index for index, parameter in enumerate(schema.inputs)}
    bound = [*inputs, *[None] * (len(schema.inputs) - len(inputs))]
    attributes = {}
    for name, value in keywords.items():
        if name in schema.attributes:
            attributes[name] = value
        elif name in positions:
            bound[positions[name]] = value
        else:
            check_names(key, [name])
    if bound and schema.input(len(bound) - 1) is None:
        raise Error(f"{ops.display_name(key)} takes {len(schema.inputs)} inputs, not {len(bound)}.")
    missing = [
        *(p.name for p, x in zip(schema.inputs, bound, strict=False) if x is None and _needed(p)),
        *(n for n, a in schema.attributes.items() if a.required and attributes.get(n) is None),
    ]
    if missing:
        raise Error(f"{ops.display_name(key)} needs {' and '.join(map(repr, missing))}.")
    return bound, {name: value for name, value in attributes.items() if value is not None}


def _is_float(x: Any) -> bool:
    return isinstance(x, Expr) and x.dtype is not None and x.dtype.is_floating_point()


def _needed(parameter: schemas.Parameter) -> bool:
    return not parameter.optional and not parameter.variadic


def _express(
    schema: Schema, newest: Schema, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> Call | None:
    kept: list[Any] = []
    values = {
        name: value
        for name, value in attributes.items()
        if name in schema.attributes or value != newest.attributes[name].default
    }
    for index, argument in enumerate(inputs):
        parameter = schema.input(index)
        if parameter is not None:
            type = argument.fact.type if isinstance(argument, Expr) else None
            if type is not None and type.dtype is not None and not parameter.allows(type):
                return None
            if argument is None and _needed(parameter):
                return None
            kept.append(argument)
        elif argument is not None:
            values[former_attribute(newest.inputs[index])] = literal = _literal(argument)
            if literal is None:
                return None
    if not values.keys() <= schema.attributes.keys():
        return None
    while kept and kept[-1] is None:
        kept.pop()
    typed = [coerce(name, schema.attributes[name].type, v) for name, v in values.items()]
    return Call(schema, kept, typed)


def _literal(argument: Any) -> Any:
    """An input's value as an attribute could hold it, or None."""
    if isinstance(argument, Expr):
        return argument.constant
    is_mixed = isinstance(argument, list | tuple) and any(isinstance(x, Expr) for x in argument)
    return None if is_mixed else argument


def coerce(name: str, type: ir.AttributeType, value: Any) -> ir.Attr:
    match type:
        case ir.AttributeType.INT:
            value = int(np.asarray(value).item())
        case ir.AttributeType.FLOAT:
            value = float(np.asarray(value).item())
        case ir.AttributeType.INTS:
            value = [int(item) for item in np.ravel(value)]
        case ir.AttributeType.FLOATS:
            value = [float(item) for item in np.ravel(value)]
        case ir.AttributeType.TENSOR:
            value = ir.tensor(value)
    return ir.Attr(name, type, value)
