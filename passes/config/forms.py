"""A form is an op with some traits, such as `Equal:bool` or `Conv:dilations:rank=5`."""

import re
from functools import cache
from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import ops, schemas
from acdc.ir.errors import Error, did_you_mean
from acdc.passes.config.values import TYPES

WORDS = (
    *("asymmetric", "backwards", "broadcast", "centered", "channels-in-threes", "dynamic", "empty"),
    *("index-list", "inferred-size", "leading-ones", "mixed-ranks", "negative-axis", "one-element"),
    *("per-channel", "several-axes", "small-table", "strided", "uneven-pads", "ungrouped"),
)
AFTER = "after"
"""The trait that takes the name of an op."""
COUNTED = ("opset", "outputs", "rank")
"""The traits that take a number."""
OF_INPUTS = ("computed", "constant", "scalar", "with", "without")
"""The traits that take the name of an input."""


class OpForm(NamedTuple):
    op: str
    """The op's name, which may be a glob."""
    traits: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return ":".join([self.op, *sorted(self.traits)])

    @property
    def dtype(self) -> ir.DataType | None:
        return next((TYPES[trait] for trait in sorted(self.traits) if trait in TYPES), None)


@cache
def parse(entry: str) -> OpForm:
    op, *traits = (part.strip() for part in re.split("(?<!:):(?!:)", entry))
    if any(trait[:1].isupper() and not _is_attribute(op, trait) for trait in traits):
        return OpForm(entry)  # a domain with one colon, which the check of op names explains
    return OpForm(op, frozenset(_checked(op, trait, entry) for trait in traits))


def _schemas(op: str) -> list[schemas.Schema]:
    keys = (key for key in schemas.known_ops() if ops.matches(op, key))
    return [schema for key in keys for schema in schemas.history(key)]


def _is_attribute(op: str, trait: str) -> bool:
    return any(trait.partition("=")[0] in schema.attributes for schema in _schemas(op))


def _checked(op: str, trait: str, entry: str) -> str:
    name, _, value = (part.strip() for part in trait.partition("="))
    if trait in TYPES:
        return TYPES[trait].name.lower()
    if trait in WORDS or (name in COUNTED and value.isdigit()):
        return f"{name}={value}".rstrip("=")
    if name == AFTER and not _schemas(value):
        raise Error(f"{value!r} in {entry!r} is no known op.")
    known = _schemas(op)
    inputs = {parameter.name for schema in known for parameter in schema.inputs}
    attributes = {attribute for schema in known for attribute in schema.attributes}
    if not known or name in (AFTER, *attributes) or (name in OF_INPUTS and value in inputs):
        return f"{name}={value}".rstrip("=")
    if name in OF_INPUTS:
        raise Error(f"{op} has no input {value!r}, in {entry!r}. It has {sorted(inputs)}.")
    hint = did_you_mean(name, [*TYPES, *WORDS, *COUNTED, *OF_INPUTS, AFTER, *attributes])
    raise Error(f"{trait!r} in {entry!r} is no element type, attribute or other trait.{hint}")
