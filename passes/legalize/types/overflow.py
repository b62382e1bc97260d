"""Respells what would overflow in float16 on the way to a result that does not."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from acdc.ir import ops, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import PolicyError
from acdc.passes.optimize.patterns import Pattern

_LEAST_NORMAL = 2.0**-14
_INTEGER_LAYERS = ("ConvInteger", "MatMulInteger", "QGemm", "QLinearConv", "QLinearMatMul")

_Step = Callable[..., Expr]


def _norm(kind: str, square: _Step, floor: _Step | None, power: float, root: _Step) -> Pattern:
    """`root(floor(kind(square(x)), epsilon))`, on an `x` that is scaled to at most 1."""

    def bare(op: Builder, x: Expr, axes: Any = None, *, keepdims: int) -> Expr:
        return root(op, op[kind](square(op, x), axes, keepdims=keepdims))

    def floored(op: Builder, x: Expr, epsilon: Any, axes: Any = None, *, keepdims: int) -> Expr:
        assert floor is not None
        return root(op, floor(op, op[kind](square(op, x), axes, keepdims=keepdims), epsilon))

    def scaled(op: Builder, x: Expr, *others: Any, keepdims: int) -> Expr | None:
        epsilon, axes = others if floor else (op(0.0), *others)
        known = epsilon.constant
        if x.dtype != ir.DataType.FLOAT or known is None or known.size != 1 or known.item() < 0:
            return None
        if known.ndim > len(x.fact.shape or ()) * keepdims:
            return None
        least = math.sqrt(known.item())
        wide = op.Max(op.ReduceMax(op.Abs(x), axes), max(least, _LEAST_NORMAL))
        scale = wide if keepdims else op.ReduceMax(wide, axes, keepdims=0)
        unit, slight = x / wide, least / scale
        total = op[kind](square(op, unit), axes, keepdims=keepdims)
        norm = op.Sqrt(floor(op, total, slight * slight) if floor else total) * scale
        return norm if power > 0 else 1 / norm

    return Pattern(floored if floor else bare, scaled, tolerance=0, shared=True)


def _norms() -> Iterator[Pattern]:
    sums: list[tuple[str, _Step]] = [("ReduceSumSquare", lambda op, x: x)]
    for kind in ("ReduceMean", "ReduceSum"):
        sums += (kind, lambda op, x: x * x), (kind, lambda op, x: op.Pow(x, 2))
    floors: list[_Step | None] = [lambda op, a, b: a + b, lambda op, a, b: op.Max(a, b), None]
    roots: list[tuple[float, _Step]] = [
        (0.5, lambda op, x: op.Sqrt(x)),
        (0.5, lambda op, x: op.Pow(x, 0.5)),
        (-0.5, lambda op, x: op.Pow(x, -0.5)),
    ]
    return (_norm(*total, floor, *root) for total in sums for floor in floors for root in roots)


def _length(op: Builder, x: Expr, axes: Expr | None, *, keepdims: int) -> Expr | None:
    if x.dtype != ir.DataType.FLOAT:
        return None
    wide = op.Max(op.ReduceMax(op.Abs(x), axes), _LEAST_NORMAL)
    scale = wide if keepdims else op.ReduceMax(wide, axes, keepdims=0)
    return op.ReduceL2(x / wide, axes, keepdims=keepdims) * scale


def _average(op: Builder, x: Expr, axes: Expr, count: Expr, *, keepdims: int) -> Expr | None:
    if x.dtype != ir.DataType.FLOAT or not (along := axes.fact.integers):
        return None
    length = idioms.volume(idioms.extent(op, x, axis) for axis in along)
    terms = (
        op(length, x) if isinstance(length, int) else op.Squeeze(idioms.cast(op, length, x), [0])
    )
    return op.ReduceMean(x, axes, keepdims=keepdims) / (count / terms)


def _scaled_first(factor: Callable[[float], float]) -> Callable[..., Expr | None]:
    def replace(op: Builder, a: Expr, b: Expr, c: Expr) -> Expr | None:
        known = c.constant
        if a.dtype != ir.DataType.FLOAT or known is None or known.ndim or not known:
            return None
        return (a * scale) @ b if abs(scale := factor(known.item())) < 1 else None

    return replace


def refuse_integer_sums(model: ir.Model) -> None:
    """A layer on 8-bit codes casts its sums to floats before it scales them."""
    for node in walk.nodes(model.graph):
        if node.op_type.startswith(_INTEGER_LAYERS):
            raise PolicyError(
                f"the sums of {ops.describe(node)} do not fit float16. Allow float, or start from "
                "the model as it was before it was quantized."
            )


GUARDS = (
    *_norms(),
    Pattern(lambda op, x, axes=None, *, keepdims: op.ReduceL2(x, axes, keepdims=keepdims), _length),
    Pattern(
        lambda op, x, axes, n, *, keepdims: op.ReduceSum(x, axes, keepdims=keepdims) / n, _average
    ),
    Pattern(lambda op, a, b, c: (a @ b) * c, _scaled_first(lambda c: c)),
    Pattern(lambda op, a, b, c: (a @ b) / c, _scaled_first(lambda c: 1 / c)),
)
