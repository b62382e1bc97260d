"""Folds into a layer the padding before it, and the scale and the shift after it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.evaluation import Array
from acdc.ir.families import VIEWS
from acdc.passes.decompositions.rules.elements import element_type
from acdc.passes.optimize import constants
from acdc.passes.optimize.peepholes.table import peephole

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_SMALL = 4096
"""Up to this number of elements, a weight that serves several layers is stored once more."""


@peephole(lambda op, x, w, b: x @ w + b, shared=False)
def product_with_bias(op: Builder, x: Expr, w: Expr, b: Expr) -> Expr | None:
    if x.dtype not in _FLOATS or any(len(t.fact.shape or ()) != 2 for t in (x, w)):
        return None
    return op.Gemm(x, w, b) if b.fact.shape in (w.shape[1:], (1, w.shape[1])) else None


@peephole(lambda op, x, w, b, shape: op.Reshape(x @ w + b, shape, ...), shared=False)
def product_between_views(
    op: Builder, x: Expr, w: Expr, b: Expr, shape: Expr, result: Expr
) -> Expr | None:
    """Turns a product between two views into a Gemm, by making them give and take a matrix."""
    maker, sizes, target = x.value.producer(), x.fact.static_shape, result.fact.static_shape
    if maker is None or maker.op_type not in VIEWS or not sizes or not target or 0 in target:
        return None
    product = product_with_bias(op, op.Reshape(x, [math.prod(sizes[:-1]), sizes[-1]]), w, b)
    return None if product is None or 0 in sizes else op.Reshape(product, target)


@peephole(
    lambda op, x, rim, w, fill=None, b=None, **conv: op.Conv(op.Pad(x, rim, fill), w, b, **conv),
    shared=False,
)
def padded_conv(
    op: Builder, x: Expr, rim: Expr, w: Expr, fill: Expr | None, b: Expr | None, **conv: Any
) -> Expr | None:
    amounts = rim.fact.integers
    if not amounts or min(amounts) < 0 or conv.pop("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    before, after = np.reshape(amounts, (2, -1))
    if any([*before[:2], *after[:2]]) or (fill is not None and not np.all(fill.constant == 0)):
        return None
    total = np.concatenate([before[2:], after[2:]]) + conv.pop("pads", 0)
    return op(op.Conv(x, w, b, pads=total, **conv))


def _register(kind: str) -> None:
    def layer(op: Builder, x: Expr, w: Expr, b: Expr | None, settings: dict[str, Any]) -> Expr:
        return op(op[kind](x, w, b, **settings))

    def then(follow: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
        return lambda op, x, w, c, b=None, **settings: follow(layer(op, x, w, b, settings), c)

    @peephole(then(Expr.__mul__), shared=False)
    def scaled(op: Builder, x: Expr, w: Expr, c: Expr, b: Expr | None, **settings: Any) -> Any:
        return _affine(op, kind, x, w, b, settings, _by_channel(c, w), np.zeros(1))

    @peephole(then(Expr.__add__), shared=False)
    def shifted(op: Builder, x: Expr, w: Expr, c: Expr, b: Expr | None, **settings: Any) -> Any:
        return _affine(op, kind, x, w, b, settings, np.ones(1), _by_channel(c, w))

    @peephole(
        lambda op, x, w, scale, bias, mean, variance, b=None, *, epsilon, momentum, **settings: (
            op.BatchNormalization(
                layer(op, x, w, b, settings),
                scale,
                bias,
                mean,
                variance,
                epsilon=epsilon,
                momentum=momentum,
            )
        ),
        shared=False,
    )
    def normalized(
        op: Builder,
        x: Expr,
        w: Expr,
        *others: Any,
        epsilon: float,
        momentum: float,
        **settings: Any,
    ) -> Expr | None:
        *statistics, b = others
        if len(arrays := [a for a in map(_array, statistics) if a is not None]) < len(statistics):
            return None
        scale, bias, mean, variance = arrays
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(variance + epsilon)
            return _affine(op, kind, x, w, b, settings, factor, bias - mean * factor)


for _kind in ("Conv", "ConvTranspose", "Gemm"):
    _register(_kind)


def _array(x: Expr) -> Array | None:
    tensor = constants.readable(x.value)
    return None if tensor is None or x.dtype not in _FLOATS else tensor.numpy().astype(np.float64)


def _is_only_rounded(stored: Array, exact: Array) -> bool:
    """Whether each weight kept its own digits. One that underflows may meet a large input."""
    with np.errstate(all="ignore"):
        return bool(np.all(abs(stored - exact) <= abs(exact) * float(np.finfo(stored.dtype).eps)))


def _by_channel(c: Expr, w: Expr) -> Array | None:
    """A constant as a vector, if it varies along the second axis of the layer's result alone."""
    shape, rank = c.fact.static_shape, len(w.fact.shape or ())
    if shape is None or len(shape) > rank:
        return None
    first, _, *rest = (1,) * (rank - len(shape)) + shape
    array = _array(c) if {first, *rest} == {1} else None
    return None if array is None else array.ravel()


def _affine(
    op: Builder,
    kind: str,
    x: Expr,
    w: Expr,
    b: Expr | None,
    settings: dict[str, Any],
    factor: Array | None,
    shift: Array | None,
) -> Expr | None:
    """The layer that gives `factor * y + shift`, for each channel of this one's result `y`."""
    if factor is None or shift is None or (weights := _array(w)) is None or weights.ndim < 2:
        return None
    bias = np.zeros(1) if b is None else _array(b)
    is_copied = len(w.value.uses()) > 1 and weights.size > _SMALL and (factor != 1).any()
    if bias is None or bias.shape[:-1] not in ((), (1,)) or is_copied:
        return None
    along_rows = kind == "Conv" or settings.get("transB")
    groups = 1 if along_rows else settings.get("group", 1)
    count = len(weights) if along_rows else weights.shape[1] * groups
    if {factor.size, shift.size} - {1, count}:
        return None
    factor = np.broadcast_to(factor, count)
    spread = (
        factor[:, None]
        if along_rows
        else factor.reshape(groups, -1).repeat(len(weights) // groups, 0)
    )
    with np.errstate(all="ignore"):
        dtype = element_type(w).numpy()
        exact = weights * spread.reshape(spread.shape + (1,) * (weights.ndim - 2))
        matrix = exact.astype(dtype)
        vector = (bias.ravel() * settings.pop("beta", 1) * factor + shift).astype(dtype)
    if not _is_only_rounded(matrix, exact) or not np.isfinite(vector).all():
        return None
    name = constants.origin([w.value])
    if (factor != 1).any():
        w = constants.derived(op, matrix, name)
    if b is not None or vector.any():
        own = constants.origin([] if b is None else [b.value])
        b = constants.derived(op, vector, own or (name and f"{name}.bias"))
    return op(op[kind](x, w, b, **settings))
