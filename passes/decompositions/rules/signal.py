"""Fourier transforms, as products with a table of cosines and sines."""

import math

import numpy as np
import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.build.idioms import Extent
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import fallback
from acdc.passes.decompositions.registry import register_decomposition as decomposition

_LARGEST_TABLE = 2**25
"""The most elements of a table, which grows with the square of the length."""


def _table(op: Builder, rows: Extent, columns: Extent, n: Extent, like: Expr) -> tuple[Expr, Expr]:
    """The cosines and sines of 2 pi row column / n. Whole turns come off first, in integers."""
    if isinstance(rows, int) and isinstance(columns, int) and isinstance(n, int):
        if rows * columns > _LARGEST_TABLE:
            raise Error(f"a table for the length {n} is too large")
        known = (
            np.outer(np.arange(rows), np.arange(columns)) % max(n, 1) * (2 * math.pi / max(n, 1))
        )
        return op(np.cos(known), like), op(np.sin(known), like)
    steps = op.Unsqueeze(idioms.positions(op, rows), [1]) * idioms.positions(op, columns)
    angles = idioms.cast(op, op.Mod(steps, op([n])), like) * (
        2 * math.pi / idioms.cast(op, op([n]), like)
    )
    return op.Cos(angles), op.Sin(angles)


@decomposition("DFT")
def dft(
    op: Builder,
    x: Expr,
    length: Expr | None = None,
    axis: Expr | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Results:
    along = -2 if axis is None else idioms.as_extent(op, axis)
    given, parts, wide = idioms.extent(op, x, along), x.shape[-1], idioms.widened(op, x)
    if parts not in (1, 2):
        raise Error("it is not known whether its input is real or complex")
    is_real = bool(inverse and onesided)
    n = (
        idioms.as_extent(op, length)
        if length is not None
        else (given - 1) * 2
        if is_real
        else given
    )
    half = idioms.divided(n, 2) + 1
    taken, made = (half, n) if is_real else (n, half if onesided else n)
    shape = idioms.shape_of(op, x)
    outer = op.Slice(shape, [0], [along])
    inner = op.Slice(op.Slice(shape, [along], [-1]), [1], [idioms.END])
    stack = idioms.reshape(op, wide, [op.ReduceProd(outer), given, op.ReduceProd(inner), parts])
    rows = idioms.swap_axes(op, idioms.pad_axis(op, stack, 1, 0, taken - given), 1, 2)
    cos, sin = _table(op, taken, made, n, wide)
    if inverse:
        share = 1 / idioms.cast(op, op([n]), wide)
        if is_real:  # each bin but the first and the middle one stands for its mirror image too
            bins = op.Unsqueeze(idioms.positions(op, half), [1])
            share = share * (2 - idioms.cast(op, op.Equal(op.Mod(bins * 2, op([n])), 0), wide))
        cos, sin = cos * share, sin * -share
    real, *imaginary = (op.Gather(rows, part, axis=3) for part in range(2 if parts == 2 else 1))
    results = [real @ cos, real @ -sin]
    for part in imaginary:
        results = [results[0] + part @ sin, results[1] + part @ cos]
    kept = [op.Unsqueeze(y, [3]) for y in results[: 1 if is_real else 2]]
    y = idioms.swap_axes(op, op.Concat(*kept, axis=3), 1, 2)
    return idioms.cast(op, idioms.reshape(op, y, [outer, made, inner, len(kept)]), x)


def _frame_length(op: Builder, x: Expr, window: Expr | None, length: Expr | None) -> Extent:
    if window is not None:
        return idioms.extent(op, window, 0)
    return idioms.extent(op, x, 1) if length is None else idioms.as_extent(op, length)


@decomposition("STFT")
def stft_by_conv(
    op: Builder,
    x: Expr,
    step: Expr,
    window: Expr | None = None,
    length: Expr | None = None,
    *,
    onesided: int,
) -> Results:
    n, stride = _frame_length(op, x, window, length), idioms.integers(step, "step")
    if x.shape[2:] not in ((), (1,)) or not isinstance(n, int) or x.dtype == ir.DataType.DOUBLE:
        raise Error("that is for a real signal in floats, and frames of a known length")
    bins, wide = n // 2 + 1 if onesided else n, idioms.widened(op, x)
    cos, sin = _table(op, bins, n, n, wide)
    basis = op.Reshape(op.Concat(cos, -sin, axis=1), [2 * bins, 1, n])
    filters = basis if window is None else basis * idioms.cast(op, window, wide)
    y = op.Conv(op.Reshape(wide, [0, 1, -1]), filters, strides=stride)
    return idioms.cast(op, op.Reshape(idioms.swap_axes(op, y, 1, 2), [0, 0, bins, 2]), x)


@fallback("STFT")
def stft_by_dft(
    op: Builder,
    x: Expr,
    step: Expr,
    window: Expr | None = None,
    length: Expr | None = None,
    *,
    onesided: int,
) -> Results:
    signal = op.Unsqueeze(x, [2]) if x.rank == 2 else x  # onnxruntime takes a real one so too
    n, hop = _frame_length(op, x, window, length), idioms.as_extent(op, step)
    count = idioms.divided(idioms.extent(op, x, 1) - n, hop) + 1
    samples = op.Unsqueeze(idioms.positions(op, count) * hop, [1]) + idioms.positions(op, n)
    frames = op.Gather(signal, samples, axis=1)
    windowed = frames if window is None else frames * op.Unsqueeze(window, [1])
    return dft(op, windowed, inverse=0, onesided=onesided)
