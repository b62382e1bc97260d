"""Gradients of layer normalization. Other norms get theirs from a decomposition."""

from collections.abc import Sequence

import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.passes.decompositions.rules.normalization import moments
from acdc.passes.gradients.registry import Gradients, Outputs
from acdc.passes.gradients.registry import register_gradient as vjp


@vjp("LayerNormalization")
def layer_norm(
    op: Builder,
    g: Sequence[Expr | None],
    y: Outputs,
    x: Expr,
    scale: Expr,
    bias: Expr | None = None,
    *,
    axis: int,
    epsilon: float,
) -> Gradients:
    axes, wide = idioms.trailing_axes(x, axis), idioms.widened(op, x)
    if x.dtype == ir.DataType.DOUBLE:  # the op keeps its statistics in float32
        _, centered, variance = moments(op, x, axes)
        inverse = 1.0 / op.Sqrt(variance + epsilon)
    else:
        centered, inverse = wide - idioms.cast(op, y[1], wide), idioms.cast(op, y[2], wide)
    unit = centered * inverse
    to_y, to_mean, to_inverse = (*g, None, None)[:3]
    to_y = idioms.widened(op, idioms.zeros_like(op, x) if to_y is None else to_y)
    to_unit = to_y * idioms.widened(op, scale)
    along = op.ReduceMean(to_unit * unit, axes)
    to_x = (to_unit - op.ReduceMean(to_unit, axes) - unit * along) * inverse
    count = idioms.cast(op, op(idioms.volume(idioms.extent(op, x, a) for a in axes)), wide)
    if to_mean is not None:
        to_x += idioms.cast(op, to_mean, wide) / count
    if to_inverse is not None:
        to_x -= unit * (idioms.cast(op, to_inverse, wide) * inverse * inverse / count)
    return (
        idioms.cast(op, to_x, x),
        idioms.cast(op, idioms.sum_to(op, to_y * unit, scale), scale),
        None if bias is None else idioms.cast(op, idioms.sum_to(op, to_y, bias), bias),
    )
