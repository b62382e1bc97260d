"""Gives a decoder that counts the slots of its cache the number of tokens in place of that.

With a fixed cache, the count is always full. That is right for what meets the slots: a causal mask
or a relative bias depends only on distances. What meets a token alone, such as a learnt position or
a rotation, is computed anew from the true position. A run must confirm that division.
"""

from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir

from acdc.ir import edits, families, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.cloning import Substitution

SLOT_AXIS = 2
_SHAPE_OPERANDS = {("Reshape", 1), ("Expand", 1), ("Tile", 1), ("ConstantOfShape", 0)}
"""The inputs that describe tensors as they are now, and so keep the count of slots."""


def restore(
    op: Builder,
    caches: Collection[ir.Value],
    slotted: Collection[ir.Value],
    surplus: Expr,
    given: Mapping[ir.Value, Expr],
) -> None:
    """Recomputes from the true position whatever counted the slots and meets a token alone.

    `surplus` is the tokens less the slots. `given` has the true value of an input of positions.
    """
    graph = op.model.graph
    counted, readers = _trace(op, caches, slotted, given)
    read = [node.inputs[index] for node, index in readers]
    true: Substitution = {old: new.value for old, new in given.items()}
    for node in walk.needed_for(graph, filter(None, read)):
        if counted.isdisjoint(node.outputs):
            continue
        if node.op_type == "Shape":
            axes = range(4)[walk.attribute(node, "start") : walk.attribute(node, "end")]
            results = [op(node.outputs[0]) + surplus * [int(axis == SLOT_AXIS) for axis in axes]]
        else:
            results = _again(op, node, {x: true[x] for _, x in _numbers(node) if x in counted})
        op.insert_after(node, *results)
        true |= {old: new.value for old, new in zip(node.outputs, results, strict=True)}
    for (node, index), old in zip(readers, filter(None, read), strict=True):
        node.replace_input_with(index, true[old])
    for old in dict.fromkeys(filter(None, read)):
        edits.remove_unused(old)  # it may look past the end of a table


def _trace(
    op: Builder,
    caches: Collection[ir.Value],
    slotted: Collection[ir.Value],
    positions: Collection[ir.Value],
) -> tuple[set[ir.Value], list[tuple[ir.Node, int]]]:
    """The values that follow from the count and from no data, and where a token meets one."""
    graph, counted, readers = op.model.graph, set(positions), []
    data = {value for value in graph.inputs if not value.is_initializer()} - counted
    for node in graph:
        operands = walk.operands(node)
        places = [index for index, value in _numbers(node) if value in counted]
        if node.op_type in families.MEASURING:
            counted.update(
                node.outputs if node.op_type == "Shape" and operands[0] in caches else ()
            )
        elif not data.isdisjoint(operands):
            data.update(node.outputs)
            if not any(value in slotted for value in operands):
                readers += [(node, index) for index in places]
        elif places and not _picks_other_sizes(op, node):
            counted.update(node.outputs)
    return counted, readers


def _numbers(node: ir.Node) -> Iterator[tuple[int, ir.Value]]:
    """Yields the inputs that a node's elements are computed from."""
    for index, value in enumerate(node.inputs):
        if value is not None and (node.op_type, index) not in _SHAPE_OPERANDS:
            yield index, value


def _picks_other_sizes(op: Builder, node: ir.Node) -> bool:
    maker = walk.inputs(node)[0].producer()
    if node.op_type not in ("Gather", "Slice") or maker is None or maker.op_type != "Shape":
        return False
    sizes, picked = op(maker.inputs[0]).fact.shape or (), op(node.outputs[0]).fact.contents
    if picked is None or len(sizes) <= SLOT_AXIS:
        return False
    return all(size not in (None, sizes[SLOT_AXIS]) for size in picked.flat)


def _again(op: Builder, node: ir.Node, true: Substitution) -> list[Expr]:
    """Rebuilds a node on true positions. A span whose ends both move provably keeps its length."""
    inputs = [op(value) for value in walk.inputs(node)]
    moves = [x.value in true for x in inputs]
    if node.op_type == "Range" and moves == [True, True, False]:
        return [op(node.outputs[0]) + (op(true[inputs[0].value]) - inputs[0])]
    if node.op_type == "Slice" and moves[1:3] == [True, True] and None not in node.inputs:
        table, start, end, *rest = inputs
        axes = rest[0].fact.integers if rest else [0]
        steps = rest[1].fact.integers if rest[1:] else [1]
        if start.fact.static_shape == (1,) and axes and steps == [1]:
            span = idioms.positions(op, idioms.cast(op, end - start, idioms.INT64))
            rows = span + idioms.cast(op, op(true[start.value]), span)
            return [op.Gather(true.get(table.value, table), rows, axis=axes[0])]
    op.replay([node], true)
    return [op(true[value]) for value in node.outputs]
