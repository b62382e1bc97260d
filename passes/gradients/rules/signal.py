"""Gradients of Fourier transforms. The adjoint of one is the opposite one, up to a factor."""

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import Extent
from acdc.ir.errors import Error
from acdc.ir.schemas import MEANING_CHANGED
from acdc.passes.gradients.registry import Gradients
from acdc.passes.gradients.registry import register_gradient as vjp


@vjp("DFT")
def dft(
    op: Builder,
    g: Expr,
    y: Expr,
    x: Expr,
    length: Expr | None = None,
    axis: Expr | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Gradients:
    default = -2 if op.opset >= MEANING_CHANGED["DFT"] else 1
    along = default if axis is None else idioms.as_extent(op, axis)
    given = idioms.extent(op, x, along)
    if length is not None:
        n = idioms.as_extent(op, length)
    else:
        n = idioms.extent(op, y, along) if inverse else given
    adjoint = _adjoint(op, g, n, along, inverse)
    to_x = _like_components(op, idioms.pad_axis(op, adjoint, along, 0, given - n), x)
    if inverse and onesided:
        counts = idioms.cast(op, _mirror_counts(op, given, n), g)
        return to_x * op.Reshape(counts, idioms.at_axis(op, x, along, -1, 1))
    return to_x


def _adjoint(op: Builder, g: Expr, n: Extent, axis: Extent, inverse: int) -> Expr:
    """The adjoint of a complex transform of length `n`. The bins that `g` lacks count as zeros."""
    length, along = (k if isinstance(k, int) else op.Squeeze(k, [0]) for k in (n, axis))
    wide = idioms.widened(op, g)
    opposite = op.DFT(wide, length, along, inverse=not inverse)
    factor = idioms.cast(op, op(length), wide)
    return idioms.cast(op, opposite / factor if inverse else opposite * factor, g)


def _like_components(op: Builder, numbers: Expr, x: Expr) -> Expr:
    """Drops the imaginary parts if `x` is real."""
    return op.Slice(numbers, [0], [idioms.extent(op, x, -1)], [-1])


def _mirror_counts(op: Builder, bins: Extent, n: Extent) -> Expr:
    """How often each bin of half a spectrum occurs in the whole, of length `n`.

    onnxruntime mirrors all but the first bin, and for an even `n` the last, however many there
    are. A mirror image takes the place of a bin that was given. One that would fall outside the
    spectrum corrupts the result, so that is refused, or else fails the run in the Gather.
    """
    if isinstance(bins, int) and isinstance(n, int) and n % 2 + bins - 2 >= n:
        raise Error(
            f"onnxruntime mishandles {bins} bins for {n} samples. Slice the spectrum first."
        )
    index = idioms.positions(op, bins)
    last = op.Gather(idioms.positions(op, n), op.Max(op.Mod(op(n), 2) + bins - 2, 0))
    is_mirrored = op.And(index > 0, index < last + 1)
    is_kept = op.Or(index < 1, index < n - last)
    return idioms.cast(op, is_mirrored, idioms.INT64) + idioms.cast(op, is_kept, idioms.INT64)


@vjp("STFT")
def stft(
    op: Builder,
    g: Expr,
    y: Expr,
    x: Expr,
    step: Expr,
    window: Expr | None = None,
    length: Expr | None = None,
) -> Gradients:
    signal = op.Unsqueeze(x, [2]) if x.rank == 2 else x  # onnxruntime takes a real one so too
    if window is not None:
        n = idioms.extent(op, window, 0)
    else:
        n = idioms.extent(op, x, 1) if length is None else idioms.as_extent(op, length)
    to_windowed = _like_components(op, _adjoint(op, g, n, 2, inverse=False), signal)
    starts = idioms.positions(op, idioms.extent(op, y, 1)) * idioms.as_extent(op, step)
    samples = op.Unsqueeze(starts, [1]) + idioms.positions(op, n)
    to_frames = to_windowed if window is None else to_windowed * op.Unsqueeze(window, [1])
    batch, _, components = idioms.extents(op, signal)
    chained = idioms.reshape(op, to_frames, [batch, -1, components])
    targets = idioms.expand_like(op, op.Reshape(samples, [-1, 1]), chained)
    overlapped = idioms.add_at(op, idioms.zeros_like(op, signal), targets, chained, 1)
    frames = op.Gather(signal, samples, axis=1)
    to_window = op.ReduceSum(to_windowed * frames, [0, 1, 3], keepdims=0)
    return idioms.reshape_like(op, overlapped, x), None, to_window
