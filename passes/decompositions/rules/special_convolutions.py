"""Convolutions that are deformed, or carry a state."""

from typing import Any

from acdc.ir import schemas
from acdc.ir.build import idioms, sampling
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import register_decomposition as decomposition

_CONTRIB_CAUSAL_CONV = ("com.microsoft", "CausalConvWithState")
_FEW_TAPS = 16
"""Up to this width, a causal filter is unrolled tap by tap."""


@decomposition("DeformConv")
def deform_conv(
    op: Builder,
    x: Expr,
    w: Expr,
    offset: Expr,
    bias: Expr | None = None,
    mask: Expr | None = None,
    *,
    group: int,
    offset_group: int,
    **settings: Any,
) -> Results:
    """Sample the input under each tap of each window, and multiply by the filters."""
    batch, channels, *sizes = idioms.extents(op, x)
    outputs, inputs, *kernel = idioms.extents(op, w)
    places, rank = idioms.extents(op, offset)[2:], len(sizes)
    count, area, planes = idioms.volume(kernel), idioms.volume(places), batch * offset_group
    shifts = idioms.reshape(op, idioms.widened(op, offset), [planes, *kernel, rank, *places])
    axes = []
    for axis in range(rank):
        stride, gap = ((settings[name] or [1] * rank)[axis] for name in ("strides", "dilations"))
        pad = settings["pads"][axis] if settings["pads"] else 0
        taps = _along(op, idioms.positions(op, kernel[axis]) * gap, axis, 2 * rank)
        starts = _along(
            op, idioms.positions(op, places[axis]) * stride - pad, rank + axis, 2 * rank
        )
        at = op.Gather(shifts, axis, axis=1 + rank) + idioms.cast(op, taps + starts, shifts)
        axes.append(sampling.taps(op, idioms.reshape(op, at, [planes, 1, count * area]), "linear"))
    images = idioms.reshape(op, x, [planes, idioms.divided(channels, offset_group), *sizes])
    columns = idioms.cast(op, sampling.sample(op, idioms.widened(op, images), axes, True), x)
    if mask is not None:
        columns = columns * idioms.reshape(op, mask, [planes, 1, count * area])
    filters = idioms.reshape(op, w, [group, idioms.divided(outputs, group), inputs * count])
    product = filters @ idioms.reshape(op, columns, [batch, group, inputs * count, area])
    y = idioms.reshape(op, product, [batch, outputs, *places])
    return y if bias is None else y + idioms.per_channel(op, bias, y)


def _along(op: Builder, vector: Expr, axis: int, rank: int) -> Expr:
    return op.Unsqueeze(vector, [other for other in range(rank) if other != axis])


@decomposition("CausalConvWithState", "com.microsoft::CausalConvWithState")
def causal_conv(
    op: Builder,
    x: Expr,
    w: Expr,
    bias: Expr | None = None,
    past: Expr | None = None,
    *,
    activation: str,
    dilation: int = 1,
    **layout: Any,
) -> Results:
    channels_last = layout.pop("channels_last", 0)
    for name, value in layout.items():
        if value != schemas.history(_CONTRIB_CAUSAL_CONV)[-1].attributes[name].default:
            raise Error(f"it sets {name}={value}")
    if not channels_last:
        return _causal_conv(op, x, w, bias, past, activation, dilation)
    batch, _, *channels = idioms.extents(op, x)

    def channels_first(t: Expr) -> Expr:
        flat = idioms.reshape(op, t, [batch, idioms.extent(op, t, 1), idioms.volume(channels)])
        return idioms.swap_axes(op, flat, 1, 2)

    past = None if past is None else channels_first(past)
    return tuple(
        idioms.reshape(
            op, idioms.swap_axes(op, t, 1, 2), [batch, idioms.extent(op, t, 2), *channels]
        )
        for t in _causal_conv(op, channels_first(x), w, bias, past, activation, dilation)
    )


def _causal_conv(
    op: Builder, x: Expr, w: Expr, bias: Expr | None, past: Expr | None, activation: str, gap: int
) -> tuple[Expr, Expr]:
    """Convolves without Conv, which needs a known number of channels and a nonempty signal."""
    (batch, channels, length), width = idioms.extents(op, x), idioms.extent(op, w, 2)
    if past is None:
        past = idioms.filled(op, [batch, channels, (width - 1) * gap], 0, x)
    history = op.Concat(past, x, axis=2)
    signal, filters = idioms.widened(op, history), idioms.widened(op, w)
    if isinstance(width, int) and width <= _FEW_TAPS:
        shifted = [op.Slice(signal, [j * gap], [length + j * gap], [2]) for j in range(width)]
        y = op.Sum(*(part * op.Gather(filters, j, axis=2) for j, part in enumerate(shifted)))
    else:
        places = op.Unsqueeze(idioms.positions(op, width) * gap, [1]) + idioms.positions(op, length)
        y = op.Squeeze(filters @ op.Gather(signal, places, axis=2), [2])
    if bias is not None:
        y = y + idioms.per_channel(op, bias, y)
    if activation in ("silu", "swish"):
        y = y * op.Sigmoid(y)
    elif activation != "none":
        raise Error(f"its activation {activation!r} is not known")
    y = idioms.reshape_like(op, idioms.cast(op, y, x), x)
    return y, op.Slice(history, [length], [idioms.END], [2])
