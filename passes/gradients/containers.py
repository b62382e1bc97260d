"""Gradients of sequences and optionals.

That of a sequence is a sequence of the same shapes. That of an optional is its element's, and is
empty where there is none.
"""

from collections.abc import Callable

import onnx_ir as ir

from acdc.ir.build import containers, idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.regions import branch, repeat
from acdc.ir.errors import Error
from acdc.ir.shapes import Fact
from acdc.ir.shapes.containers import drops_axis
from acdc.passes.gradients import codes
from acdc.passes.gradients.registry import Gradients
from acdc.passes.gradients.registry import register_gradient as vjp


def gradient_fact(fact: Fact) -> Fact:
    """The type and shape of a value's gradient."""
    if fact.dtype is None and isinstance(fact.type, ir.OptionalType):
        return Fact(fact.type.elem_type)
    return codes.gradient_fact(fact)


def tensorwise(op: Builder, function: Callable[..., Expr], x: Expr, *others: Expr) -> Expr:
    """Makes a gradient for `x` from each of its tensors, and from those of others like it."""
    if isinstance(x.fact.type, ir.SequenceType):
        return containers.mapped(op, function, x, *others)
    if isinstance(held := x.fact.type, ir.OptionalType):
        (result,) = branch(
            op,
            op.OptionalHasElement(x),
            lambda: [tensorwise(op, function, *map(op.OptionalGetElement, (x, *others)))],
            lambda: [containers.empty(op, Fact(held.elem_type))],
        )
        return result
    return function(x, *others)


def zeros(op: Builder, x: Expr) -> Expr:
    return tensorwise(op, lambda tensor: idioms.zeros_like(op, tensor), x)


def ones(op: Builder, x: Expr) -> Expr:
    return tensorwise(op, lambda t: idioms.filled(op, idioms.shape_of(op, t), 1, t), x)


def add(op: Builder, a: Expr, b: Expr) -> Expr:
    return tensorwise(op, Expr.__add__, a, b)


def typed_like(op: Builder, g: Expr, x: Expr) -> Expr:
    """Returns a gradient as the model outputs it: that of an optional is an optional."""
    if not isinstance(x.fact.type, ir.OptionalType):
        return g
    return containers.optional(op, op.OptionalHasElement(x), g, x.fact.type.elem_type)


@vjp("Optional", "OptionalGetElement")
def optional(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    return g


@vjp("SequenceConstruct")
def construct(op: Builder, g: Expr, y: Expr, *items: Expr) -> Gradients:
    return tuple(op.SequenceAt(g, index) for index in range(len(items)))


def _from_start(op: Builder, position: Expr, length: Expr) -> Expr:
    index = idioms.cast(op, position, idioms.INT64)
    return op.Where(index < 0, index + length, index)


@vjp("SequenceAt")
def at(op: Builder, g: Expr, y: Expr, sequence: Expr, position: Expr) -> Gradients:
    index = _from_start(op, position, op.SequenceLength(sequence))
    return op.SequenceInsert(op.SequenceErase(zeros(op, sequence), index), g, index)


@vjp("SequenceInsert")
def insert(
    op: Builder, g: Expr, y: Expr, sequence: Expr, item: Expr, position: Expr | None = None
) -> Gradients:
    index = -1 if position is None else _from_start(op, position, op.SequenceLength(g) - 1)
    return op.SequenceErase(g, index), op.SequenceAt(g, index)


@vjp("SequenceErase")
def erase(op: Builder, g: Expr, y: Expr, sequence: Expr, position: Expr | None = None) -> Gradients:
    last = op.SequenceLength(g)
    index = last if position is None else _from_start(op, position, last + 1)
    return op.SequenceInsert(g, idioms.zeros_like(op, op.SequenceAt(sequence, index)), index)


@vjp("SplitToSequence")
def split(
    op: Builder, g: Expr, y: Expr, x: Expr, sizes: Expr | None = None, *, axis: int, keepdims: int
) -> Gradients:
    drops = drops_axis(keepdims, None if sizes is None else sizes.fact)
    if drops is None:
        raise Error("the rank of its sizes is not known. Declare the shapes of the model's inputs.")
    return op.ConcatFromSequence(g, axis=axis, new_axis=drops)


@vjp("ConcatFromSequence")
def concat(op: Builder, g: Expr, y: Expr, sequence: Expr, *, axis: int, new_axis: int) -> Gradients:
    if new_axis:
        return op.SplitToSequence(g, axis=axis, keepdims=0)

    def size(index: Expr) -> list[Expr]:
        return [op.Gather(op.Shape(op.SequenceAt(sequence, index)), axis)]

    return op.SplitToSequence(g, *repeat(op, op.SequenceLength(sequence), size), axis=axis)
