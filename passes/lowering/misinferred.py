"""Rewrites the nodes to which onnxruntime's shape inference gives other sizes than its kernels.

It believes its inference: it folds a Shape with it, and lays out memory by it. So a model that ran
while its sizes were open goes wrong once they are fixed, or once a gradient measures such a result.
"""

from collections.abc import Callable
from functools import partial
from string import ascii_letters
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import names, ops, opsets, walk
from acdc.ir.build import calls, idioms, resizing
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.effects.dead_code import remove_dead_code
from acdc.ir.errors import Error
from acdc.ir.shapes import Shapes, einsum
from acdc.ir.shapes.rules import OPEN_ENDS
from acdc.passes.context import Context
from acdc.passes.decompositions import decompose
from acdc.passes.optimize.folding import Unpacking, sparing_constants
from acdc.passes.optimize.simplify import optimize
from acdc.passes.policy import Unwanted

_SIZES_SINCE = 11  # the opset from which Resize takes them


def replace_misinferred(model: ir.Model, context: Context) -> None:
    """Rewrites each misinferred node as the same op where that is exact, or else decomposes it."""
    if not (misinferred := _misinferred(Shapes(model))):
        return
    if any(node.op_type in ("Resize", "Upsample") for node in misinferred):
        opsets.require(model, _SIZES_SINCE)
    op = Builder(model)
    is_denied = Unwanted(context.options, op.shapes)

    def is_unwanted(node: ir.Node) -> bool:
        return is_denied(node) or _is_misinferred(op.shapes, node)

    for node in _misinferred(op.shapes):
        op.scope = scope_of(node)
        spared = sparing_constants(op, node, is_unwanted, Unpacking.of(context.options))
        if (new := _rewritten(op, node)) is not None and not any(map(spared, op.needed_for([new]))):
            op.replace(node, new)
            continue
        op.take(())
        try:
            decompose(op, node, spared, break_qdq=True)
        except Error as error:
            raise Error(
                f"onnxruntime would infer a wrong shape for {ops.describe(node)}, and acdc has no "
                f"other way to write it ({error}). Leave its input's sizes open."
            ) from error
        context.note_replaced(ops.name_of(node))
        context.awaits_optimizer = True
    remove_dead_code(model, context.effects(model))
    opsets.harmonize(model)
    names.settle(model)
    if context.awaits_optimizer:
        optimize(model, context)


def _misinferred(shapes: Shapes) -> list[ir.Node]:
    return list(filter(partial(_is_misinferred, shapes), walk.nodes(shapes.model.graph)))


def _is_misinferred(shapes: Shapes, node: ir.Node) -> bool:
    return not node.domain and node.op_type in _SUSPECTS and shapes.is_misinferred(node)


def _rewritten(op: Builder, node: ir.Node) -> Expr | None:
    rule, old = _SUSPECTS[node.op_type], op(node.outputs[0])
    if rule is None or any(map(walk.is_used, node.outputs[1:])):
        return None
    new: Expr | None = calls.call_rule(rule, op, node, old)
    return new if new is not None and new.fact.declared_shape == old.fact.declared_shape else None


def _resize_to_sizes(
    op: Builder,
    y: Expr,
    x: Expr,
    roi: Expr | None = None,
    scales: Expr | None = None,
    sizes: Expr | None = None,
    **settings: Any,
) -> Expr | None:
    """Replaces scales by sizes, since the kernel scales in float32 and the inference in double."""
    if scales is None or scales.constant is None or not scales.constant.size:
        return None
    wanted: list[idioms.Extent] = []
    for axis, scale in zip(resizing.listed_axes(x, settings), scales.constant, strict=True):
        old, new = x.shape[axis], y.shape[axis]
        if scale == 1:
            wanted.append(idioms.extent(op, x, axis))
        elif isinstance(old, int) and isinstance(new, int) and new / np.float32(old) == scale:
            wanted.append(new)
        else:  # it would derive another scale from the sizes, and read other places
            return None
    settings["keep_aspect_ratio_policy"] = "stretch"
    return op(op.Resize(x, roi, None, op(wanted, idioms.INT64), **settings))


def _slice_to_the_start(
    op: Builder, y: Expr, x: Expr, starts: Expr, ends: Expr, *others: Expr | None
) -> Expr | None:
    """Negates the open end of a backward Slice, for which the inference would take nothing."""
    axes, steps = [*others, None, None][:2]
    known, strides = ends.constant, None if steps is None else steps.constant
    if known is None or strides is None:
        return None
    known[np.isin(known, OPEN_ENDS) & (strides < 0)] = -np.iinfo(known.dtype).max
    return op.Slice(x, starts, op(known), axes, steps)


def _rounding_down(op_type: str) -> Callable[..., Expr]:
    """A rule that drops `ceil_mode`, where the inference counts a window that the kernel drops."""
    return lambda op, y, x, **settings: op[op_type](x, **settings | {"ceil_mode": 0})


def _squeeze_all(op: Builder, y: Expr, x: Expr, axes: Expr | None = None) -> Expr:
    """Drops an empty list of axes, which the kernel takes for no list at all."""
    return op.Squeeze(x)


def _einsum_without_stretching(op: Builder, y: Expr, *operands: Expr, equation: str) -> Expr | None:
    """Gives each broadcast axis of size 1 its own letter, lest the inference take that size."""
    if any(x.fact.shape is None for x in operands):
        return None
    terms, result = einsum.expand_equation(equation, [x.rank for x in operands])
    sizes = [dict(zip(term, x.shape, strict=True)) for term, x in zip(terms, operands, strict=True)]
    long = {letter for each in sizes for letter, size in each.items() if size != 1}
    spare = [letter for letter in ascii_letters if letter not in "".join(terms)]
    for index, each in enumerate(sizes):
        for letter in (letter for letter, size in each.items() if size == 1 and letter in long):
            if not spare:
                return None
            terms[index] = terms[index].replace(letter, spare.pop())
    return op.Einsum(*operands, equation=f"{','.join(terms)}->{result}")


_SUSPECTS: dict[str, Callable[..., Expr | None] | None] = {
    "Einsum": _einsum_without_stretching,
    "Resize": _resize_to_sizes,
    "Slice": _slice_to_the_start,
    "Squeeze": _squeeze_all,
    **{name: _rounding_down(name) for name in ("AveragePool", "LpPool", "MaxPool")},
    **dict.fromkeys(("ConvTranspose", "PRelu", "Upsample")),
}
