"""Shape rules for convolution, pooling and resampling, where onnxruntime and ONNX may disagree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir.shapes.facts import Fact
from acdc.ir.shapes.rules import RULES, Shape
from acdc.ir.shapes.sizes import Size, Symbols, product
from acdc.ir.walk import attribute


class _Geometry:
    """A node's window. A span is the distance from its first element to its last, if known."""

    def __init__(self, node: ir.Node, filters: Shape) -> None:
        kernel: Sequence[Any] = attribute(node, "kernel_shape") or filters[2:]
        rank = len(kernel)
        self.auto_pad: str = attribute(node, "auto_pad", "NOTSET")
        self.strides: Sequence[int] = attribute(node, "strides") or [1] * rank
        self.dilations: Sequence[int] = attribute(node, "dilations") or [1] * rank
        self.spans: list[int | None] = [
            (k - 1) * d + 1 if isinstance(k, int) else None
            for k, d in zip(kernel, self.dilations, strict=True)
        ]
        pads = (self.auto_pad == "NOTSET" and attribute(node, "pads")) or [0] * 2 * rank
        self.before: Sequence[int] = pads[:rank]
        self.padding: list[int] = [sum(pads[axis::rank]) for axis in range(rank)]


def _windows(symbols: Symbols, node: ir.Node, x: Fact, *others: Fact | None) -> Shape | None:
    filters = others[0].shape if others and others[0] else ()
    if x.shape is None and filters:  # its input has the rank of its filters
        return symbols.fresh(), filters[0], *(symbols.fresh() for _ in filters[2:])
    if x.shape is None or filters is None:
        return None
    window = _Geometry(node, filters)
    is_same = window.auto_pad.startswith("SAME")

    def positions(axis: int, size: Size) -> Size:
        span, stride, dilation = window.spans[axis], window.strides[axis], window.dilations[axis]
        rounds_up = attribute(node, "ceil_mode", 0) and stride > 1
        if span is None or (rounds_up and not isinstance(size, int)):
            return symbols.fresh()
        lost, before = 0 if is_same else span - 1 - window.padding[axis], window.before[axis]
        if is_same and dilation > 1 and not filters:
            if not isinstance(size, int):
                return symbols.fresh()
            # onnxruntime pads a pool as if it had no dilation.
            total = (span - 1) // dilation - (size - 1) % stride
            lost, before = span - 1 - total, (total + (window.auto_pad == "SAME_LOWER")) // 2
        if not isinstance(size, int):
            return size if (lost, stride) == (0, 1) else symbols.of(("windows", size, lost, stride))
        if size <= lost:
            return symbols.fresh()
        count, left_over = divmod(size - lost - 1, stride)
        # Rounding up adds a window only if that starts before the input ends.
        is_added = rounds_up and left_over and (count + 1) * stride < size + before
        return count + 1 + bool(is_added)

    channels = filters[0] if filters else x.shape[1]
    return (x.shape[0], channels, *(positions(axis, n) for axis, n in enumerate(x.shape[2:])))


def _conv_transpose(
    symbols: Symbols, node: ir.Node, x: Fact, w: Fact, bias: Fact | None = None
) -> Shape | None:
    if x.shape is None or w.shape is None:
        return _rank_only(symbols, node, x)
    window = _Geometry(node, w.shape)
    added: Sequence[int] = attribute(node, "output_padding") or [0] * len(window.spans)

    def length(axis: int, size: Size) -> Size:
        span, stride = window.spans[axis], window.strides[axis]
        if wanted := attribute(node, "output_shape"):
            return int(wanted[axis - len(window.spans)])
        if span is None:
            return symbols.fresh()
        extra = span + added[axis] - window.padding[axis] - stride
        if window.auto_pad.startswith("SAME"):
            extra = min(extra, 0)
        if isinstance(size, int):
            return max(size * stride + extra, 0)
        return symbols.of(("spread", size, stride, extra)) if extra else product([size, stride])

    channels = product([w.shape[1], attribute(node, "group", 1)])
    return (x.shape[0], channels, *(length(axis, n) for axis, n in enumerate(x.shape[2:])))


def _resize(symbols: Symbols, node: ir.Node, x: Fact, *others: Fact | None) -> Shape | None:
    _, scales, sizes = [*others, None, None, None][:3]
    if len(others) == 1:  # before opset 11 there is no roi
        scales = others[0]
    elif listed := attribute(node, "scales"):
        scales = Fact(contents=np.array(listed, object))
    by_size = sizes is not None and sizes.shape != (0,)
    given = sizes if by_size else scales
    if x.shape is None or given is None:
        return _rank_only(symbols, node, x)
    axes = attribute(node, "axes") or range(len(x.shape))
    is_literal = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    entries = given.contents if given.contents is not None and is_literal else [None] * len(axes)
    shape = list(x.shape)
    for axis, entry in zip(axes, entries, strict=True):
        size = entry if by_size or entry is None else _scaled(symbols, shape[axis], entry)
        shape[axis] = symbols.fresh() if size is None else size
    return tuple(shape)


def _scaled(symbols: Symbols, size: Size, scale: float) -> Size:
    if scale >= 1 and scale % 1 == 0:
        return product([size, int(scale)])
    if isinstance(size, int):  # in float32, as the kernel does
        return int(np.float32(size) * np.float32(scale))
    return symbols.of(("scaled", size, scale))


def _rank_only(symbols: Symbols, node: ir.Node, x: Fact, *others: Fact | None) -> Shape | None:
    return None if x.shape is None else tuple(symbols.fresh() for _ in x.shape)


RULES.update(
    dict.fromkeys(
        ("AveragePool", "Conv", "ConvInteger", "DeformConv", "LpPool", "MaxPool"), _windows
    ),
    ConvTranspose=_conv_transpose,
    MaxUnpool=_rank_only,
    Resize=_resize,
    Upsample=_resize,
)
