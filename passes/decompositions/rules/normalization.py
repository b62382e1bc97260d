"""Softmax and the norms."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import register_decomposition as decomposition


@decomposition("Softmax")
def softmax(op: Builder, x: Expr, *, axis: int) -> Results:
    wide = idioms.widened(op, x)
    weights = op.Exp(wide - op.ReduceMax(wide, [axis]))
    return idioms.cast(op, weights / op.ReduceSum(weights, [axis]), x)


@decomposition("LogSoftmax")
def log_softmax(op: Builder, x: Expr, *, axis: int) -> Results:
    wide = idioms.widened(op, x)
    shifted = wide - op.ReduceMax(wide, [axis])
    return idioms.cast(op, shifted - op.Log(op.ReduceSum(op.Exp(shifted), [axis])), x)


def moments(op: Builder, x: Expr, axes: Sequence[int]) -> tuple[Expr, Expr, Expr]:
    """The mean, `x` less its mean, and the variance, in float32 at least."""
    wide = idioms.widened(op, x)
    mean = op.ReduceMean(wide, axes)
    centered = wide - mean
    return mean, centered, op.ReduceMean(centered * centered, axes)


@decomposition("LayerNormalization")
def layer_norm(
    op: Builder, x: Expr, scale: Expr, bias: Expr | None = None, *, axis: int, epsilon: float
) -> Results:
    mean, centered, variance = moments(op, x, idioms.trailing_axes(x, axis))
    deviation = op.Sqrt(variance + epsilon)
    y = idioms.cast(op, centered / deviation, x) * scale
    statistics = (idioms.cast(op, s, ir.DataType.FLOAT) for s in (mean, 1.0 / deviation))
    return y if bias is None else y + bias, *statistics


@decomposition("RMSNormalization")
def rms_norm(op: Builder, x: Expr, scale: Expr, *, axis: int, epsilon: float) -> Results:
    wide = idioms.widened(op, x)
    root = op.Sqrt(op.ReduceMean(wide * wide, idioms.trailing_axes(x, axis)) + epsilon)
    return idioms.cast(op, wide / root, scale) * scale


@decomposition("BatchNormalization")
def batch_norm(
    op: Builder,
    x: Expr,
    scale: Expr,
    bias: Expr,
    mean: Expr,
    variance: Expr,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
    outputs: int,
    spatial: int = 1,
) -> Results:
    if not spatial:
        raise Error("it sets spatial=0")
    rows = _grouped(op, idioms.widened(op, x), [idioms.extent(op, scale, 0)])
    statistics: list[Expr] = []
    if training_mode or outputs > 1:  # before opset 14, only the outputs tell
        batch_mean, centered, spread = moments(op, rows, [0, 2])
        for old, new in ((mean, batch_mean), (variance, spread)):
            latest = idioms.cast(op, op.Squeeze(new, [0, 2]), old)
            statistics.append(old * momentum + latest * (1 - momentum))
        # The old op's last output is named a variance, but onnxruntime gives this.
        for saved in (batch_mean, 1.0 / op.Sqrt(spread + epsilon)):
            statistics.append(idioms.cast(op, op.Squeeze(saved, [0, 2]), mean))
    else:
        centered, spread = rows - _column(op, mean, rows), _column(op, variance, rows)
    gain = _column(op, scale, rows) / op.Sqrt(spread + epsilon)
    return _restored(op, centered * gain + _column(op, bias, rows), x), *statistics[: outputs - 1]


@decomposition("InstanceNormalization")
def instance_norm(op: Builder, x: Expr, scale: Expr, bias: Expr, *, epsilon: float) -> Results:
    _, centered, variance = moments(op, _grouped(op, x, [idioms.extent(op, scale, 0)]), [2])
    gain = _column(op, scale, centered) / op.Sqrt(variance + epsilon)
    return _restored(op, centered * gain + _column(op, bias, centered), x)


@decomposition("GroupNormalization")
def group_norm(
    op: Builder, x: Expr, scale: Expr, bias: Expr, *, epsilon: float, num_groups: int
) -> Results:
    # Before opset 21 the parameters have one entry for each group, and so its channels are one.
    entries = idioms.extent(op, scale, 0)
    groups = [num_groups, idioms.divided(entries, num_groups)]
    _, centered, variance = moments(op, _grouped(op, x, groups), [2, 3])
    weight, shift = (op.Reshape(idioms.cast(op, p, centered), [*groups, 1]) for p in (scale, bias))
    return _restored(op, centered * (weight / op.Sqrt(variance + epsilon)) + shift, x)


def _grouped(op: Builder, x: Expr, channels: Sequence[idioms.Extent]) -> Expr:
    """Reshapes `x` to its batch axis, then axes of these sizes, and all the rest as one."""
    sample = idioms.extent(op, op.Flatten(x, axis=1), 1)
    rest = idioms.divided(sample, idioms.volume(channels))
    return idioms.reshape(op, x, [idioms.extent(op, x, 0), *channels, rest])


def _column(op: Builder, parameter: Expr, like: Expr) -> Expr:
    return op.Unsqueeze(idioms.cast(op, parameter, like), [1])


def _restored(op: Builder, y: Expr, x: Expr) -> Expr:
    return idioms.reshape_like(op, idioms.cast(op, y, x), x)


@decomposition("MeanVarianceNormalization")
def mean_variance_norm(
    op: Builder, x: Expr, *, axes: Sequence[int], epsilon: float = 0.0
) -> Results:
    _, centered, variance = moments(op, x, axes)
    is_flat = op.Equal(variance, 0)  # the root's slope is infinite there
    deviation = op.Where(is_flat, math.inf, op.Sqrt(op.Where(is_flat, 1, variance)))
    # The attribute came with opset 29. Until then, onnxruntime adds nothing.
    return idioms.cast(op, centered / (deviation + epsilon * (op.opset >= 29)), x)


@decomposition("LpNormalization")
def lp_norm(op: Builder, x: Expr, *, axis: int, p: int) -> Results:
    wide = idioms.widened(op, x)
    norm = op.ReduceL1(wide, [axis]) if p == 1 else op.ReduceL2(wide, [axis])
    # The zero vector stays zero, and so does its gradient.
    return idioms.cast(op, wide / op.Where(op.Equal(norm, 0), math.inf, norm), x)
