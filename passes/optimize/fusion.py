"""Finds normalizations and GELU as exporters decompose them, and makes each one op.

Its gradient then takes fewer passes over the tensor, and keeps one value in place of four.
"""

import math
from collections.abc import Callable, Container, Iterable

import onnx_ir as ir

from acdc.ir import edges, ops
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.schemas import OpKey
from acdc.passes.decompositions.rules.elementwise import GELU_TANH_CUBIC, GELU_TANH_SCALE
from acdc.passes.optimize.patterns import Pattern, Rewriter

_FLOAT = ir.DataType.FLOAT  # the type in which LayerNormalization keeps its statistics


def fuse(
    op: Builder,
    path: Iterable[ir.Node],
    pinned: Container[ir.Value],
    is_denied: Callable[[OpKey], bool],
) -> bool:
    """Fuses the patterns on `path` that hold no `pinned` value. Returns whether any matched."""
    rewriter = Rewriter(
        op,
        lambda node: node.outputs[0] in pinned or edges.has_edges(node),
        lambda node: node.op_type != "Constant" and is_denied(ops.key_of(node)),
    )
    return rewriter.apply(_FUSIONS, path) > 0


def _decomposed_layer_norm(op: Builder, x: Expr, epsilon: Expr, scale: Expr, bias: Expr) -> Expr:
    centered = x - op.ReduceMean(x, [-1])
    return centered / op.Sqrt(op.ReduceMean(op.Pow(centered, 2), [-1]) + epsilon) * scale + bias


def _fits(x: Expr, epsilon: Expr, *parameters: Expr) -> bool:
    if x.dtype != _FLOAT or not x.fact.shape or epsilon.fact.shape not in ((), (1,)):
        return False
    return all(parameter.fact.shape == x.fact.shape[-1:] for parameter in parameters)


def _layer_norm(op: Builder, x: Expr, epsilon: Expr, scale: Expr, bias: Expr) -> Expr | None:
    if not _fits(x, epsilon, scale, bias) or epsilon.constant is None:
        return None
    return op.LayerNormalization(x, scale, bias, epsilon=epsilon.constant.item())


def _gelu(form: str, bend: Callable[[Builder, Expr], Expr]) -> Pattern:
    return Pattern(
        lambda op, x: 0.5 * x * (1 + bend(op, x)),
        lambda op, x: op.Gelu(x, approximate=form) if x.dtype == _FLOAT else None,
        tolerance=1e-6,
        shared=True,
    )


def _rms_norm(divide: Callable[[Builder, Expr, Expr], Expr]) -> Pattern:
    def find(op: Builder, x: Expr, epsilon: Expr, scale: Expr) -> Expr:
        return divide(op, x, op.Sqrt(op.ReduceMean(op.Pow(x, 2), [-1]) + epsilon)) * scale

    def replace(op: Builder, x: Expr, epsilon: Expr, scale: Expr) -> Expr | None:
        if not _fits(x, epsilon, scale) or epsilon.constant is None:
            return None
        return op.RMSNormalization(x, scale, epsilon=epsilon.constant.item())

    return Pattern(find, replace, tolerance=0, shared=True)


DIVISIONS: tuple[Callable[[Builder, Expr, Expr], Expr], ...] = (
    lambda op, x, root: x / root,
    lambda op, x, root: x * (1 / root),
    lambda op, x, root: x * op.Reciprocal(root),
)
RMS_NORMS = tuple(map(_rms_norm, DIVISIONS))
LAYER_NORM = Pattern(_decomposed_layer_norm, _layer_norm, tolerance=0, shared=True)
EXACT_GELU = _gelu("none", lambda op, x: op.Erf(x / math.sqrt(2)))
_FUSIONS = (
    LAYER_NORM,
    EXACT_GELU,
    _gelu("tanh", lambda op, x: op.Tanh(GELU_TANH_SCALE * (x + GELU_TANH_CUBIC * op.Pow(x, 3)))),
)
