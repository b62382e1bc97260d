"""The marks by which acdc knows the nodes that lowering made."""

from enum import StrEnum

import onnx_ir as ir

_KEY = "acdc.role"


class Role(StrEnum):
    TAP = "tap"
    """The first node of a token that exists only after its first input was computed."""
    SCAFFOLD = "scaffold"
    """Any other node that computes nothing of the program's own."""
    GATE = "gate"
    """A node that yields its first input, once the token in its second exists."""
    WRAPPER = "wrapper"
    """An If around a node that has no input to gate or no output to tap."""
    CARRIER = "carrier"
    """An If, Loop or Scan that yields its body's token too."""
    ASSERT = "assert"
    STOP_GRADIENT = "stop_gradient"


def role(node: ir.Node | None) -> str | None:
    return None if node is None else node.metadata_props.get(_KEY)


def mark(node: ir.Node, role: Role) -> None:
    node.metadata_props[_KEY] = role.value


def unmark(node: ir.Node) -> None:
    del node.metadata_props[_KEY]


def ungated(value: ir.Value) -> ir.Value:
    """The value that a gate passes on, or `value` itself."""
    node = value.producer()
    if node is not None and role(node) == Role.GATE and node.inputs[0] is not None:
        return node.inputs[0]
    return value
