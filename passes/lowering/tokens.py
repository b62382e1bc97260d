"""How a control edge is expressed in plain ONNX.

A *token* is an empty int64 vector. A *tap* makes one from a node's output, so it exists only after
that node has run. A *gate* is `Unsqueeze(x, token)`: it inserts no axes, so it yields `x` without
a copy, but only once the token exists. This holds because no optimizer knows that an empty tensor
has only one value.
"""

import math
from collections.abc import Iterable, Sequence
from functools import reduce

import onnx_ir as ir

from acdc.ir import edges, edits, marks, names, walk
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import INT64
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error
from acdc.ir.marks import Role
from acdc.ir.ops import describe

OPSET = 13
"""The first opset in which Unsqueeze takes its axes as an input."""

# The types for which onnxruntime has Reshape, Slice, Cast and Unsqueeze.
_TYPES = {
    ir.DataType[name]
    for name in (
        *("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "BOOL", "STRING"),
        *("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
    )
}


def scaffold(nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        if marks.role(node) is None:
            marks.mark(node, Role.SCAFFOLD)


def scope_for(node: ir.Node) -> str:
    """The name prefix for a node's tokens: its whole name, so that lowering again repeats them."""
    return node.name or scope_of(node)


def _made_by(expr: Expr) -> ir.Node:
    node = expr.value.producer()
    assert node is not None
    return node


def handiest(op: Builder, values: Iterable[ir.Value]) -> ir.Value | None:
    """The value to tap or gate: a small one, and no constant, which a gate would hide."""

    def cost(value: ir.Value) -> tuple[bool, bool, float]:
        fact = op.shapes[value]
        size = math.inf if fact.static_shape is None else math.prod(fact.static_shape)
        return fact.type is None, stored_tensor(value) is not None, size

    def is_usable(value: ir.Value) -> bool:
        fact = op.shapes[value]
        return bool(value.name) and (fact.type is None or fact.dtype in _TYPES)

    return min(filter(is_usable, values), key=cost, default=None)


def entry(op: Builder, node: ir.Node) -> ir.Value | None:
    """The input to gate. onnxruntime's inference takes a gated shape for an empty one."""
    others = [value for value in walk.inputs(node) if not _is_shape(op, value)]
    can_wrap = not walk.bodies(node)
    return handiest(op, others if others or can_wrap else walk.inputs(node))


def _is_shape(op: Builder, value: ir.Value) -> bool:
    """Whether a value is a few integers, computed from the sizes of tensors."""
    pending, seen = [value], {value}
    while pending:
        node, fact = pending[-1].producer(), op.shapes[pending.pop()]
        if (
            node is None
            or fact.dtype not in (INT64, ir.DataType.INT32)
            or len(fact.shape or ()) > 1
        ):
            continue
        if node.op_type in ("Shape", "Size"):
            return True
        pending += set(walk.inputs(node)) - seen
        seen.update(pending)
    return False


def tap(op: Builder, value: ir.Value, role: Role = Role.TAP) -> Expr:
    if op.shapes[value].shape:  # slice first: in parallel mode, Reshape copies
        first = op.Slice(value, [0], [0])
        none = op.Reshape(first, [-1])
    else:
        first = op.Reshape(value, [-1])
        none = op.Slice(first, [0], [0])
    marks.mark(_made_by(first), role)
    return op.Cast(none, to=INT64)


def join(tokens: Sequence[Expr]) -> Expr:
    return reduce(Expr.__add__, tokens)  # not Concat, whose empty inputs optimizers drop


def run_time_token(op: Builder) -> Expr:
    """A token that waits for nothing, but that no optimizer can compute before the run."""
    fed = handiest(op, (value for value in op.model.graph.inputs if not value.is_initializer()))
    return tap(op, op.RandomUniform(shape=[1]).value if fed is None else fed, Role.SCAFFOLD)


def gate(op: Builder, node: ir.Node, value: ir.Value, token: Expr) -> None:
    gated = op.Unsqueeze(value, token)
    marks.mark(_made_by(gated), Role.GATE)
    scaffold(op.insert_before(node, gated))
    # The file must not declare this shape: onnxruntime would fuse the gate into a Reshape.
    op.shapes.assume(gated.value, op.shapes[value])
    node.replace_input_with(list(node.inputs).index(value), gated.value)


def wrap(op: Builder, node: ir.Node, token: Expr) -> ir.Node:
    """Put a node inside an If that waits for `token`, and whose last output can be tapped."""
    if walk.bodies(node):
        raise Error(f"{describe(node)} must be ordered, but has no input that can be gated.")
    never = op.Unsqueeze(op(False), token)
    scaffold(op.insert_before(node, never))
    results = [value for value in node.outputs if value.name]
    # Both branches must yield the results, so where there are any, both hold the node.
    branches = {
        "then_branch": _branch(op, node, token, holds_node=bool(results)),
        "else_branch": _branch(op, node, token, holds_node=True),
    }
    wrapper = ir.node("If", [never.value], branches, num_outputs=len(results) + 1)
    marks.mark(wrapper, Role.WRAPPER)
    for item in (wrapper, wrapper.outputs[-1]):
        names.propose(item, f"{scope_for(node)}/If")
    edits.swap(node, wrapper, zip(results, wrapper.outputs, strict=False))
    return wrapper


def _branch(op: Builder, node: ir.Node, token: Expr, holds_node: bool) -> ir.Graph:
    branch = ir.Graph([], [], nodes=[], name="ordered")
    if holds_node:
        copy = edits.copy_node(node, node.inputs, [ir.Value(name="") for _ in node.outputs])
        edges.erase(copy)
        branch.append(copy)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            if old.name:
                names.propose(new, f"{old.name}/inner")
                new.type = old.type
                branch.outputs.append(new)
    passed = op.Identity(token)
    scaffold(op.append(branch, passed))
    passed.value.type, passed.value.shape = ir.TensorType(INT64), ir.Shape([0])
    branch.outputs.append(passed.value)
    return branch
