"""Products without the transposed copies of weights, and of their gradients."""

import math
from typing import Any

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.passes.optimize.patterns import Pattern

LARGE = 1 << 14
"""The elements from which a copy costs more than the nodes that avoid it."""


def _of_matrices(op: Builder, x: Expr, w: Expr, *, perm: Any) -> Expr | None:
    is_stored = w.value.producer() is None and _flips(w, perm)
    return op.Gemm(x, w, transB=1) if is_stored and len(x.fact.shape or ()) == 2 else None


def _with_flipped_weight(op: Builder, x: Expr, w: Expr, *, perm: Any) -> Expr | None:
    sizes = w.fact.static_shape if _flips(w, perm) else None
    if not (w.value.producer() is None and sizes and math.prod(sizes) >= LARGE and x.fact.shape):
        return None
    product = op.Gemm(op.Flatten(x, axis=-1), w, transB=1)
    return idioms.reshape(op, product, [*idioms.extents(op, x)[:-1], sizes[0]])


def _rows_of_flipped(op: Builder, w: Expr, at: Expr, *, perm: Any) -> Expr | None:
    """Looks up columns, where an embedding is stored as the output layer's matrix."""
    if not (w.value.producer() is None and _flips(w, perm) and at.fact.shape is not None):
        return None
    return idioms.move_axis(op, op.Gather(w, at, axis=1), 0, -1)


def _flipped_twice(op: Builder, x: Expr, *, p: Any, q: Any) -> Expr | None:
    return x if _flips(x, p) and _flips(x, q) else None


def _flipped_product(op: Builder, a: Expr, b: Expr, *, perm: Any, **gemm: Any) -> Expr | None:
    if not _flips(a, perm):
        return None
    first, second = (int(not gemm.get(flip)) for flip in ("transB", "transA"))
    return op.Gemm(b, a, alpha=gemm.get("alpha"), transA=first, transB=second)


def _flips(x: Expr, perm: Any) -> bool:
    return len(x.fact.shape or ()) == 2 and (perm is None or list(perm) == [1, 0])


def _flipped_operand(op: Builder, x: Expr, w: Expr, *, perm: Any) -> Expr:
    return x @ op.Transpose(w, perm=perm)


OF_MATRICES = Pattern(_flipped_operand, _of_matrices, shared=True)
PATTERNS = [
    OF_MATRICES,
    Pattern(
        lambda op, x, *, p, q: op.Transpose(op.Transpose(x, perm=p), perm=q),
        _flipped_twice,
        shared=True,
    ),
    Pattern(
        lambda op, w, at, *, perm: op.Gather(op.Transpose(w, perm=perm), at),
        _rows_of_flipped,
        shared=True,
    ),
    Pattern(_flipped_operand, _with_flipped_weight, shared=True),
    Pattern(
        lambda op, a, b, *, perm, **gemm: op.Transpose(op.Gemm(a, b, **gemm), perm=perm),
        _flipped_product,
    ),
]
