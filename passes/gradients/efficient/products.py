"""Products without the transposed copies of weights, and of their gradients."""

import math
from typing import Any

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.passes.optimize.patterns import Pattern

LARGE = 1 << 14
"""The elements from which a copy costs more than the nodes that avoid it."""


def _flipped(op: Builder, x: Expr) -> Expr:
    return op.Transpose(x, perm=[1, 0])


def _with_flipped_weight(op: Builder, x: Expr, w: Expr) -> Expr | None:
    sizes = w.fact.static_shape
    if not (w.value.is_initializer() and sizes and math.prod(sizes) >= LARGE and x.fact.shape):
        return None
    product = op.Gemm(op.Flatten(x, axis=-1), w, transB=1)
    return idioms.reshape(op, product, [*idioms.extents(op, x)[:-1], sizes[0]])


def _flipped_product(op: Builder, a: Expr, b: Expr, **settings: Any) -> Expr:
    flips = {"transA": not settings.get("transB"), "transB": not settings.get("transA")}
    return op.Gemm(b, a, **settings | flips)


PATTERNS = [
    Pattern(lambda op, x: _flipped(op, _flipped(op, x)), lambda op, x: x, shared=True),
    Pattern(lambda op, x, w: x @ _flipped(op, w), _with_flipped_weight, shared=True),
    Pattern(lambda op, a, b, **gemm: _flipped(op, op.Gemm(a, b, **gemm)), _flipped_product),
]
