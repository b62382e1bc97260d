"""Rewrites what would leave float16's range on the way to a result that does not."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import ops, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import PolicyError
from acdc.passes.legalize.types.uses import magnifier
from acdc.passes.optimize.patterns import Pattern

_LEAST, _LEAST_NORMAL, _LARGEST = 2.0**-24, 2.0**-14, 65504
_LONGEST = 10**6
"""The number of terms that is assumed for a sum of open length."""
_INTEGER_LAYERS = ("ConvInteger", "MatMulInteger", "QGemm", "QLinearConv", "QLinearMatMul")

_Step = Callable[..., Expr]


def _terms(x: Expr, axes: Expr | None) -> int | None:
    """How many elements go into each result of a reduction, if that is known."""
    shape, named = x.fact.shape, [] if axes is None else axes.fact.integers
    if shape is None or named is None:
        return None
    sizes = [shape[axis] for axis in named] or shape
    known = [size for size in sizes if isinstance(size, int)]
    return math.prod(known) if len(known) == len(sizes) else None


def _headroom(x: Expr, axes: Expr | None) -> float:
    """The power of two by which numbers up to 1 must shrink, so that their squares' sum fits."""
    terms = _terms(x, axes) or _LONGEST
    return 2.0 ** max(math.ceil(math.log2(terms / _LARGEST) / 2), 0)


def _norm(kind: str, square: _Step, floor: _Step | None, power: float, root: _Step) -> Pattern:
    """A pattern that scales `x` to at most 1 in `root(floor(kind(square(x)), epsilon))`."""

    def bare(op: Builder, x: Expr, axes: Any = None, *, keepdims: int) -> Expr:
        return root(op, op[kind](square(op, x), axes, keepdims=keepdims))

    def floored(op: Builder, x: Expr, epsilon: Any, axes: Any = None, *, keepdims: int) -> Expr:
        assert floor is not None
        return root(op, floor(op, op[kind](square(op, x), axes, keepdims=keepdims), epsilon))

    def scaled(op: Builder, x: Expr, *others: Any, keepdims: int, result: Expr) -> Expr | None:
        epsilon, axes = others if floor else (op(0.0), *others)
        known = epsilon.constant
        if x.dtype != ir.DataType.FLOAT or known is None or known.size != 1:
            return None
        if not 0 <= known.item() <= _LARGEST or known.ndim > len(x.fact.shape or ()) * keepdims:
            return None
        least = math.sqrt(known.item())
        if 0 < least < _LEAST and any(map(magnifier, result.value.uses())):
            return None
        least = least and float(np.float16(max(least, _LEAST)))
        room = 1 if kind == "ReduceMean" else _headroom(x, axes)
        wide = op.Max(op.ReduceMax(op.Abs(x), axes), max(least, _LEAST_NORMAL))
        scale = wide if keepdims else op.ReduceMax(wide, axes, keepdims=0)
        unit, slight = idioms.scaled(x / wide, 1 / room), idioms.scaled(least / scale, 1 / room)
        total = op[kind](square(op, unit), axes, keepdims=keepdims)
        root = op.Sqrt(floor(op, total, slight * slight) if floor else total)
        norm = idioms.scaled(root, room) * scale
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
    room = _headroom(x, axes)
    root = op.ReduceL2(idioms.scaled(x / wide, 1 / room), axes, keepdims=keepdims)
    return idioms.scaled(root, room) * scale


def _average(op: Builder, x: Expr, axes: Expr, count: Expr, *, keepdims: int) -> Expr | None:
    """Rewrites a sum over a count, so that neither the sum nor its number of terms overflows."""
    if x.dtype != ir.DataType.FLOAT or not axes.fact.integers:
        return None
    if (terms := _terms(x, axes)) and (known := count.constant) is not None:
        share = known.astype(np.float64) / terms
        if ((abs(share) >= _LEAST_NORMAL) & (abs(share) <= _LARGEST)).all():
            return op.ReduceMean(x, axes, keepdims=keepdims) / op(share, x)
    wide = op.Max(op.ReduceMax(op.Abs(x), axes), 1)
    scale = wide if keepdims else op.Squeeze(wide, axes)
    return op.ReduceSum(x / wide, axes, keepdims=keepdims) / (count / scale)


def _log_of_floored(op: Builder, x: Expr, floor: Expr, ceiling: Expr | None = None) -> Expr | None:
    """Moves a tiny floor behind the logarithm, where it fits float16."""
    known = floor.constant
    if x.dtype != ir.DataType.FLOAT or known is None or not 0 < known.min(initial=1) < _LEAST:
        return None
    capped = x if ceiling is None else op.Min(x, ceiling)
    return op.Max(op.Log(op.Relu(capped)), op(np.log(known), x))


def _log_of_sum(op: Builder, x: Expr, epsilon: Expr) -> Expr | None:
    """Treats an added epsilon as a floor, since it is too small to change any float16 but zero."""
    known = epsilon.constant
    return _log_of_floored(op, x, epsilon) if known is not None and (known < _LEAST).all() else None


def _scaled_first(factor: Callable[[float], float]) -> Callable[..., Expr | None]:
    def replace(op: Builder, a: Expr, b: Expr, c: Expr) -> Expr | None:
        known = c.constant
        if a.dtype != ir.DataType.FLOAT or known is None or known.ndim or not known:
            return None
        return (a * scale) @ b if abs(scale := factor(known.item())) < 1 else None

    return replace


def refuse_integer_sums(model: ir.Model) -> None:
    """Raises for a layer on 8-bit codes, whose sums overflow float16 before they are scaled."""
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
    Pattern(lambda op, x, floor: op.Log(op.Max(x, floor)), _log_of_floored, shared=True),
    Pattern(
        lambda op, x, floor, ceiling=None: op.Log(op.Clip(x, floor, ceiling)),
        _log_of_floored,
        shared=True,
    ),
    Pattern(lambda op, x, epsilon: op.Log(x + epsilon), _log_of_sum, shared=True),
    Pattern(lambda op, a, b, c: (a @ b) * c, _scaled_first(lambda c: c)),
    Pattern(lambda op, a, b, c: (a @ b) / c, _scaled_first(lambda c: 1 / c)),
)
