"""Sequences whose length is known before the run, as their tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from acdc.ir import walk
from acdc.ir.build import calls, idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.ir.shapes.containers import drops_axis
from acdc.passes.decompositions.registry import register_decomposition as decomposition

_LONGEST = 512


def items(op: Builder, sequence: Expr) -> list[Expr]:
    changes = []
    while (node := sequence.value.producer()) and node.op_type in _CHANGES and not node.domain:
        changes.append(node)
        sequence = op(node.inputs[0])
    found = _first_items(op, sequence)
    for change in reversed(changes):
        found = _CHANGES[change.op_type](found, *map(op, walk.inputs(change)[1:]))
    return found


def _first_items(op: Builder, sequence: Expr) -> list[Expr]:
    node = sequence.value.producer()
    if node is not None and not node.domain:
        if node.op_type in ("SequenceConstruct", "SequenceEmpty"):
            return list(map(op, node.inputs))
        if node.op_type == "SplitToSequence":
            return list(calls.call_rule(_parts, op, node))
    raise Error(f"the length of {sequence.value.name!r} is not known before the run")


def _position(position: Expr, count: int, spare: int = 0) -> int:
    (index,) = idioms.integers(position, "position")
    if not -count <= index < count + spare:
        raise Error(f"its position {index} is outside a sequence of {count}")
    return index + count * (index < 0)


def _inserted(found: list[Expr], item: Expr, position: Expr | None = None) -> list[Expr]:
    index = len(found) if position is None else _position(position, len(found), spare=1)
    return [*found[:index], item, *found[index:]]


def _erased(found: list[Expr], position: Expr | None = None) -> list[Expr]:
    index = len(found) - 1 if position is None else _position(position, len(found))
    return [*found[:index], *found[index + 1 :]]


_CHANGES: dict[str, Callable[..., list[Expr]]] = {
    "Identity": list,
    "SequenceErase": _erased,
    "SequenceInsert": _inserted,
}


def _parts(
    op: Builder, x: Expr, split: Expr | None = None, *, axis: int, keepdims: int
) -> Sequence[Expr]:
    if split is not None and split.rank:
        lengths, count = split, split.shape[0]
    else:
        (step,), size = [1] if split is None else idioms.integers(split, "length"), x.shape[axis]
        if not isinstance(size, int) or step < 1 or size > step * _LONGEST:
            raise Error(f"the number of its parts is not known, or above {_LONGEST}")
        lengths = op(np.diff([*range(0, size, step), size]))
        count = lengths.shape[0]
    if not isinstance(count, int) or not 0 < count <= _LONGEST:
        raise Error(f"the number of its parts is not known, or above {_LONGEST}")
    parts = op.Split(x, lengths, axis=axis, outputs=count)
    is_dropped = drops_axis(keepdims, None if split is None else split.fact)
    return [op.Squeeze(part, [axis]) for part in parts] if is_dropped else parts


@decomposition("SplitToSequence")
def split_to_sequence(op: Builder, x: Expr, split: Expr | None = None, **settings: Any) -> Results:
    return op.SequenceConstruct(*_parts(op, x, split, **settings))


@decomposition("SequenceAt")
def sequence_at(op: Builder, sequence: Expr, position: Expr) -> Expr:
    found = items(op, sequence)
    return found[_position(position, len(found))]


@decomposition("SequenceLength")
def sequence_length(op: Builder, sequence: Expr) -> Expr:
    return op(len(items(op, sequence)))


@decomposition("ConcatFromSequence")
def concat_from_sequence(op: Builder, sequence: Expr, *, axis: int, new_axis: int) -> Expr:
    if not (found := items(op, sequence)):
        raise Error("its sequence is empty")
    return op.Concat(*(op.Unsqueeze(x, [axis]) if new_axis else x for x in found), axis=axis)


@decomposition("SequenceInsert")
def sequence_insert(op: Builder, sequence: Expr, *inputs: Expr) -> Results:
    return op.SequenceConstruct(*_inserted(items(op, sequence), *inputs))


@decomposition("SequenceErase")
def sequence_erase(op: Builder, sequence: Expr, *position: Expr) -> Results:
    if not (left := _erased(items(op, sequence), *position)):
        raise Error("it leaves an empty sequence")
    return op.SequenceConstruct(*left)
