"""State ops, and the variables that they name."""

from typing import NoReturn

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.errors import Error
from acdc.ir.ops import describe, key_of
from acdc.ir.schemas import ACDC

WRITES = frozenset({"Assign", "AssignAdd", "AssignSub", "ScatterUpdate", "ScatterAdd"})


def is_write(node: ir.Node) -> bool:
    return node.domain == ACDC and node.op_type in WRITES


def is_state_op(node: ir.Node) -> bool:
    return is_write(node) or key_of(node) == (ACDC, "Read")


def is_identity(node: ir.Node) -> bool:
    return key_of(node) == ("", "Identity")


class Variables:
    """The variables of a model whose functions are inlined, and every handle to them."""

    def __init__(self, model: ir.Model) -> None:
        self._variable: dict[ir.Value, ir.Value] = {}
        self.all: list[ir.Value] = []
        if ACDC not in model.opset_imports:
            return
        for node in [n for n in walk.nodes(model.graph) if n.domain == ACDC and is_state_op(n)]:
            handle = node.inputs[0]
            assert handle is not None
            if handle not in self._variable:
                self._add(origin(handle, model.graph) or _unresolved(handle, node))

    def of(self, handle: ir.Value | None) -> ir.Value | None:
        """The variable that a value is a handle to, if any."""
        return None if handle is None else self._variable.get(handle)

    def _add(self, variable: ir.Value) -> None:
        self.all.append(variable)
        handles = [variable]
        for handle in handles:
            self._variable[handle] = variable
            handles.extend(user.outputs[0] for user in handle.consumers() if is_identity(user))


def before_identities(handle: ir.Value) -> ir.Value:
    while (node := handle.producer()) is not None and is_identity(node):
        handle = walk.inputs(node)[0]
    return handle


def origin(handle: ir.Value, main: ir.Graph) -> ir.Value | None:
    """The initializer or input that a value passes on, and that so can be a variable."""
    value = before_identities(handle)
    is_input = value.is_graph_input() and value.graph is main
    return value if is_input or value.is_initializer() else None


def _unresolved(handle: ir.Value, user: ir.Node) -> NoReturn:
    node = before_identities(handle).producer()
    source = f"comes from {describe(node)}" if node else "is an input of a subgraph"
    raise Error(
        f"{describe(user)} needs a variable, but {handle.name!r} {source}. A variable is an "
        "initializer or an input of the model, passed on by Identity or as a function argument "
        "only. A branch or a loop body uses it by its name."
    )
