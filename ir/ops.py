"""How users name ops: `Type` or `domain::Type`, with globs."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache

import onnx_ir as ir

from acdc.ir.schemas import OpKey

_STANDARD_DOMAIN = "ai.onnx"


def key_of(node: ir.Node) -> OpKey:
    return node.domain, node.op_type


@cache
def parse(name: str) -> OpKey:
    """The one op that `name` stands for. Without a domain it is a standard op."""
    domain, _, op_type = name.rpartition("::")
    return "" if domain == _STANDARD_DOMAIN else domain, op_type


def display_name(key: OpKey) -> str:
    domain, op_type = key
    return f"{domain}::{op_type}" if domain else op_type


def qualified_name(key: OpKey) -> str:
    """A pattern that matches this op and no other."""
    domain, op_type = key
    return f"{domain or _STANDARD_DOMAIN}::{op_type}"


def name_of(node: ir.Node) -> str:
    return display_name(key_of(node))


def matches(pattern: str, key: OpKey) -> bool:
    """A pattern without a domain matches the type in every domain."""
    domain, separator, op_type = pattern.rpartition("::")
    in_domain = not separator or fnmatchcase(key[0] or _STANDARD_DOMAIN, domain or _STANDARD_DOMAIN)
    return in_domain and fnmatchcase(key[1], op_type)


def matches_any(patterns: Iterable[str], key: OpKey) -> bool:
    return any(matches(pattern, key) for pattern in patterns)


def describe(node: ir.Node) -> str:
    """Names a node for a message, by its output or input if it has no name."""
    if node.name:
        return f"{name_of(node)} node {node.name!r}"
    if made := next((value.name for value in node.outputs if value.name), None):
        return f"{name_of(node)} node that makes {made!r}"
    if taken := next((value.name for value in node.inputs if value is not None), None):
        return f"{name_of(node)} node on {taken!r}"
    return f"unnamed {name_of(node)} node"
