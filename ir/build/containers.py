"""Idioms for sequences and optionals."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.regions import branch, repeat
from acdc.ir.errors import Error
from acdc.ir.shapes import Fact


def empty(op: Builder, like: Fact) -> Expr:
    """The smallest value of the type and rank of `like`, as a placeholder."""
    if isinstance(like.type, ir.SequenceType):
        return op.SequenceEmpty(dtype=like.type.dtype)
    if isinstance(like.type, ir.OptionalType):
        return op.Optional(type=ir.TypeAndShape(like.type.elem_type, None))
    if like.dtype is None:
        raise Error("the type of a value in its body is not known. Declare it in the model.")
    return op(np.zeros([0] * (1 if like.shape is None else len(like.shape))), like.dtype)


def optional(op: Builder, is_present: Expr, element: Expr, type: ir.TypeProtocol) -> Expr:
    absent = Fact(ir.OptionalType(type))
    return branch(op, is_present, lambda: [op.Optional(element)], lambda: [empty(op, absent)])[0]


def mapped(op: Builder, function: Callable[..., Expr], first: Expr, *others: Expr) -> Expr:
    """Maps `function` over the items of sequences. The result has the first one's type."""

    def step(index: Expr, done: Expr) -> list[Expr]:
        items = (op.SequenceAt(sequence, index) for sequence in (first, *others))
        return [op.SequenceInsert(done, function(*items))]

    like = [Fact(first.fact.type)]
    return repeat(op, op.SequenceLength(first), step, [empty(op, first.fact)], like)[0]


def pack(op: Builder, x: Expr) -> list[Expr]:
    """Encodes a value as plain tensors, since no sequence can hold a sequence or an optional."""
    if isinstance(held := x.fact.type, ir.OptionalType):
        is_present = op.OptionalHasElement(x)
        nothing = Fact(held.elem_type)
        (element,) = branch(
            op, is_present, lambda: [op.OptionalGetElement(x)], lambda: [empty(op, nothing)]
        )
        return [is_present, *pack(op, element)]
    if not isinstance(held, ir.SequenceType):
        return [x]

    def joined(vector: Callable[[Expr], Expr], dtype: ir.DataType | None) -> Expr:
        def step(index: Expr, done: Expr) -> list[Expr]:
            return [op.SequenceInsert(done, vector(op.SequenceAt(x, index)))]

        start = op.SequenceConstruct(op([], dtype))
        (pieces,) = repeat(op, op.SequenceLength(x), step, [start], [Fact(start.fact.type)])
        return op.ConcatFromSequence(pieces, axis=0)

    return [
        joined(lambda item: op.Reshape(item, [-1]), held.dtype),
        joined(op.Shape, ir.DataType.INT64),
        joined(lambda item: op.Shape(op.Shape(item)), ir.DataType.INT64),
    ]


def unpack(op: Builder, parts: Sequence[Expr], type: ir.TypeProtocol | None) -> Expr:
    if isinstance(type, ir.OptionalType):
        return optional(op, parts[0], unpack(op, parts[1:], type.elem_type), type.elem_type)
    if not isinstance(type, ir.SequenceType):
        return parts[0]
    elements, sizes, ranks = parts

    def step(index: Expr, done: Expr, start: Expr, first_size: Expr) -> list[Expr]:
        next_size = first_size + op.Gather(ranks, index)
        shape = op.Slice(sizes, first_size, next_size)
        end = start + op.ReduceProd(op.Concat([1], shape, axis=0))
        item = op.Reshape(op.Slice(elements, start, end), shape, allowzero=1)
        return [op.SequenceInsert(done, item), end, next_size]

    zero = op([0])
    initial, like = [empty(op, Fact(type)), zero, zero], [Fact(type), zero.fact, zero.fact]
    return repeat(op, op.Size(ranks), step, initial, like)[0]
