"""Scan as a Loop, a Loop of known length unrolled, and an If as one branch or both."""

from collections.abc import Sequence

import onnx_ir as ir

from acdc.ir import marks, ops, schemas, switches, walk
from acdc.ir.build import idioms, regions
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.cloning import Substitution
from acdc.ir.constants import stored_tensor
from acdc.ir.effects.table import is_random, is_training_batch_norm
from acdc.ir.errors import Error
from acdc.ir.extraction import is_constant
from acdc.passes.decompositions.registry import fallback
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.elements import select

_MOST_UNROLLED = 512


def _inlined(
    op: Builder, body: ir.Graph, arguments: Sequence[Expr], shared: Substitution | None = None
) -> list[Expr]:
    """Copies a body onto `arguments`, except for the nodes whose results are `shared`."""
    values = {v: x.value for v, x in zip(body.inputs, arguments, strict=True)} | (shared or {})
    op.replay([node for node in body if values.keys().isdisjoint(node.outputs)], values)
    return [op(values.get(value, value)) for value in body.outputs]


def trip_count(op: Builder, x: Expr, axis: int) -> int | Expr:
    size = idioms.extent(op, x, axis)
    return size if isinstance(size, int) else op.Gather(op.Shape(x), axis)


@decomposition("If")
def taken_branch(
    op: Builder, condition: Expr, *, then_branch: ir.Graph, else_branch: ir.Graph
) -> Results:
    if condition.constant is None:
        raise Error(f"its condition is known only at run time{switches.advice(condition.value)}")
    return tuple(_inlined(op, then_branch if condition.constant.all() else else_branch, []))


@fallback("If")
def both_branches(
    op: Builder, condition: Expr, *, then_branch: ir.Graph, else_branch: ir.Graph
) -> Results:
    """Runs both branches and selects the results. Neither may have an effect, or fail."""
    for node in (node for branch in (then_branch, else_branch) for node in walk.nodes(branch)):
        is_known = schemas.history(ops.key_of(node)) and node.domain != schemas.ACDC
        if not is_known or is_random(node) or is_training_batch_norm(node) or marks.role(node):
            raise Error(f"{ops.describe(node)} may have an effect")
        if _may_fail(op, node):
            raise Error(f"its condition may be what keeps {ops.describe(node)} from failing")
    chosen = op.Reshape(condition, op([], idioms.INT64))
    pairs = zip(_inlined(op, then_branch, []), _inlined(op, else_branch, []), strict=True)
    return tuple(_either(op, chosen, a, b) for a, b in pairs)


def _may_fail(op: Builder, node: ir.Node) -> bool:
    """Whether a bad index, an integer division by zero or an endless loop may fail a node."""
    schema = schemas.of(node, op.model.opset_imports)
    for index, value in enumerate(node.inputs):
        if value is None or stored_tensor(value) is not None:
            continue
        fact, parameter = op.shapes[value], schema and schema.input(index)
        if parameter and parameter.is_index and fact.contents is None:
            return True
        is_integer = fact.dtype is not None and fact.dtype.is_integer()
        if node.op_type in ("Div", "Mod") and index and is_integer and fact.constant is None:
            return True
    return node.op_type == "Loop"


def _either(op: Builder, condition: Expr, a: Expr, b: Expr) -> Expr:
    if a.dtype is None:
        raise Error("its branches give something other than tensors")
    if not idioms.same_shape(a, b):
        raise Error("its branches are not proven to give equal shapes. Try --shape")
    return select(op, condition, a, b)


@decomposition("Scan")
def scan(
    op: Builder,
    *inputs: Expr,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None,
    scan_input_directions: Sequence[int] | None,
    scan_output_axes: Sequence[int] | None,
    scan_output_directions: Sequence[int] | None,
) -> Results:
    if None in inputs:
        raise Error("it has the batched form of opset 8")
    states, zeros = inputs[:-num_scan_inputs], [0] * (len(inputs) + len(body.outputs))
    axes = scan_input_axes or zeros
    tables = [
        idioms.flip(op, x, axis) if backwards else x
        for x, axis, backwards in zip(
            inputs[len(states) :], axes, scan_input_directions or zeros, strict=False
        )
    ]

    def step(index: Expr, *carried: Expr) -> list[Expr]:
        items = [op.Gather(x, index, axis=axis) for x, axis in zip(tables, axes, strict=False)]
        return _inlined(op, body, [*carried, *items])

    results = regions.repeat(op, trip_count(op, tables[0], axes[0]), step, states)
    layouts = scan_output_axes or zeros, scan_output_directions or zeros
    stacks = [
        idioms.move_axis(op, idioms.flip(op, x, 0) if backwards else x, 0, axis)
        for x, axis, backwards in zip(results[len(states) :], *layouts, strict=False)
    ]
    return *results[: len(states)], *stacks


@decomposition("Loop")
def unrolled(
    op: Builder, count: Expr | None, go_on: Expr | None = None, *carried: Expr, body: ir.Graph
) -> Results:
    def require_true(condition: Expr) -> None:
        if condition.constant is None or not condition.constant.all():
            raise Error("its condition may end it early")

    if count is None:
        raise Error("it has no trip count")
    (trips,) = idioms.integers(count, "trip count")
    if not 0 < trips <= _MOST_UNROLLED:
        raise Error(f"it runs {trips} times, and only 1 to {_MOST_UNROLLED} are unrolled")
    if any(map(is_random, walk.nodes(body))):
        raise Error("copies of a random op could draw the same numbers")
    go_on = op(True) if go_on is None else go_on
    constants: Substitution = {}
    op.replay(filter(is_constant, body), constants)  # once, since they may be weights
    rows = []
    for index in range(trips):
        require_true(go_on)
        go_on, *results = _inlined(op, body, [op(index), go_on, *carried], constants)
        carried = tuple(results[: len(carried)])
        rows.append([op.Unsqueeze(x, [0]) for x in results[len(carried) :]])
    return *carried, *(op.Concat(*column, axis=0) for column in zip(*rows, strict=True))
