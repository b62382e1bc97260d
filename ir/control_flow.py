"""Passing more values through If, Loop and Scan."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import edits, names, walk
from acdc.ir.errors import Error
from acdc.ir.ops import describe


def is_if(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == ("", "If")


def loop_depth(node: ir.Node) -> int:
    """How many loops nest in a node, itself included."""
    inner = (loop_depth(held) for body in walk.bodies(node) for held in body)
    return is_loop(node) + max(inner, default=0)


def is_loop(node: ir.Node) -> bool:
    """Whether a node is a Loop, or a Scan of the present form, and its body fits it."""
    if node.domain or node.op_type not in ("Loop", "Scan") or "directions" in node.attributes:
        return False
    (body,) = walk.bodies(node)
    fixed = 2 if node.op_type == "Loop" else 0
    return (
        len(body.inputs) == max(len(node.inputs), fixed)
        and len(body.outputs) >= _loop_layout(node)[1] + fixed // 2
        and None not in node.inputs[fixed:]
    )


class Carried(NamedTuple):
    initial: ir.Value
    entering: ir.Value
    leaving: ir.Value


class Ports(NamedTuple):
    """How values pass through a loop. The node's outputs are the carried, then the stacked."""

    body: ir.Graph
    carried: list[Carried]
    scanned: list[tuple[ir.Value, ir.Value]]
    """Each input that a Scan goes through, and the item of it that the body sees."""
    stacked: list[ir.Value]


def ports(node: ir.Node) -> Ports:
    end, count, offset = _loop_layout(node)
    (body,) = walk.bodies(node)
    pairs = [(a, b) for a, b in zip(node.inputs, body.inputs, strict=False) if a is not None]
    pairs = pairs[len(pairs) - count - len(node.inputs[end:]) :]
    leaving = body.outputs[offset:]
    carried = [Carried(*pair, last) for pair, last in zip(pairs[:count], leaving, strict=False)]
    return Ports(body, carried, pairs[count:], list(leaving[count:]))


def carry(
    node: ir.Node,
    initial: Sequence[ir.Value],
    like: Sequence[ir.Value],
    through: Callable[[ir.Graph, Sequence[ir.Value]], Sequence[ir.Value]],
) -> tuple[ir.Node, list[ir.Value]]:
    """Pass values through a node's bodies. Returns the node that replaces it, and the results.

    `through(body, values)` edits a body and returns what the values are at its end. They come
    after the node's other carried values, and have the declared types of `like`.
    """
    if is_if(node):
        for branch in walk.bodies(node):
            _yield_from(branch, len(branch.outputs), through(branch, initial), like)
        return _widen(node, list(node.inputs), len(node.outputs), like)
    first_input, first_output, offset = _loop_layout(node)
    (body,) = walk.bodies(node)
    entering = [_declare(value, ir.Value()) for value in like]
    for index, value in enumerate(entering):
        body.inputs.insert(first_input + index, value)
    _yield_from(body, first_output + offset, through(body, entering), like)
    inputs = [walk.input_at(node, index) for index in range(max(first_input, len(node.inputs)))]
    inputs[first_input:first_input] = initial
    return _widen(node, inputs, first_output, like)


def declare_output(body: ir.Graph, value: ir.Value, type: ir.TypeProtocol | None) -> None:
    """Have a body return one more value, after all others."""
    output = edits.as_output(body, value)
    output.type = type
    body.outputs.append(output)


def last_carried(node: ir.Node) -> int:
    """The index of the output that the latest `carry` added."""
    return (len(node.outputs) if is_if(node) else _loop_layout(node)[1]) - 1


def drop_last_carried(node: ir.Node) -> ir.Node:
    """Undo a `carry` of one value whose result nothing uses."""
    return drop_carried(node, last_carried(node))


def drop_carried(node: ir.Node, index: int) -> ir.Node:
    """Removes an unused carried value from a node and its bodies. Returns the new node."""
    inputs = list(node.inputs)
    if is_if(node):
        for branch in walk.bodies(node):
            branch.outputs.pop(index)
    else:
        end_of_inputs, count, offset = _loop_layout(node)
        (body,) = walk.bodies(node)
        del inputs[place := end_of_inputs - count + index]
        body.outputs.pop(index + offset)
        body.inputs.pop(place)
    kept = [*node.outputs[:index], *node.outputs[index + 1 :]]
    return edits.rebuild(node, inputs, kept)


def _loop_layout(node: ir.Node) -> tuple[int, int, int]:
    """Where the carried inputs and outputs end, and how many body outputs precede them."""
    if (node.domain, node.op_type) == ("", "Loop"):
        carried = max(len(node.inputs) - 2, 0)
        return carried + 2, carried, 1
    if (node.domain, node.op_type) == ("", "Scan"):
        carried = len(node.inputs) - walk.attribute(node, "num_scan_inputs")
        return carried, carried, 0
    raise Error(
        f"{describe(node)} has effects in its body. acdc orders those inside If, Loop and Scan "
        "only: write it as a Loop."
    )


def _declare(model: ir.Value, value: ir.Value) -> ir.Value:
    names.propose(value, f"{model.name}/carried")
    value.type, value.shape = model.type, model.shape
    return value


def _yield_from(
    body: ir.Graph, start: int, values: Sequence[ir.Value], like: Sequence[ir.Value]
) -> None:
    for index, (value, model) in enumerate(zip(values, like, strict=True)):
        body.outputs.insert(start + index, _declare(model, edits.as_output(body, value)))


def _widen(
    node: ir.Node, inputs: list[ir.Value | None], start: int, like: Sequence[ir.Value]
) -> tuple[ir.Node, list[ir.Value]]:
    added = [_declare(value, ir.Value()) for value in like]
    outputs = [*node.outputs, *(ir.Value(name="") for _ in range(len(node.outputs), start))]
    outputs[start:start] = added
    return edits.rebuild(node, inputs, outputs), added
