"""AffineGrid, and GridSample, whose slopes on a pixel and on the border come out as PyTorch's."""

from acdc.ir.build import idioms, sampling
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.indexing import along
from acdc.passes.decompositions.rules.layout import entries

_REACH = 3
"""The distance outside the image from which no filter reads any of it."""


@decomposition("GridSample", "com.microsoft::GridSample")
def grid_sample(
    op: Builder, x: Expr, grid: Expr, *, mode: str, padding_mode: str, align_corners: int
) -> Results:
    mode, wide = mode.removeprefix("bi"), idioms.widened(op, x)
    batch, channels, *sizes = idioms.extents(op, x)
    shape = idioms.extents(op, grid)[1:-1]
    points = idioms.reshape(op, idioms.widened(op, grid), [batch, idioms.volume(shape), len(sizes)])
    rows = op.Split(
        idioms.swap_axes(op, points, 1, 2), [1] * len(sizes), axis=1, outputs=len(sizes)
    )
    axes = []
    for unit, extent in zip(reversed(rows), sizes, strict=True):  # the grid lists x before y
        size = sampling.length(op, extent, unit)
        at = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        axes.append(_padded_taps(op, at, size, mode, padding_mode, align_corners))
    flat = sampling.sample(op, wide, axes, zeros_outside=padding_mode == "zeros")
    return idioms.reshape(op, idioms.cast(op, flat, x), [batch, channels, *shape])


def _padded_taps(
    op: Builder, at: Expr, size: Expr, mode: str, padding: str, align_corners: int
) -> sampling.Taps:
    if mode == "linear" and padding != "zeros":  # moving the point is moving both of its taps
        inside = _reflected(op, at, size, align_corners) if padding == "reflection" else at
        return sampling.taps(op, sampling.clamped(op, inside, 0, size - 1), mode)
    if padding != "reflection":
        return sampling.taps(op, sampling.clamped(op, at, -_REACH, size + _REACH), mode)
    places, weights = sampling.taps(op, at, mode)
    return sampling.Taps(_reflected(op, places, size, align_corners), weights)


def _reflected(op: Builder, at: Expr, size: Expr, align_corners: int) -> Expr:
    """Reflects coordinates at the outermost pixels' centers, or else at their outer edges."""
    margin, span = (0, op.Max(size - 1, 1)) if align_corners else (0.5, size)
    distance = op.Abs(at + margin)
    phase = distance - op.Floor(distance / (span * 2)) * (span * 2)
    return op.Where(phase < span, phase, span * 2 - phase) - margin


@decomposition("AffineGrid")
def affine_grid(op: Builder, theta: Expr, size: Expr, *, align_corners: int) -> Results:
    """Computes each point as the shift plus its coordinates times their columns of `theta`."""
    rank = size.shape[0] - 2 if isinstance(size.shape[0], int) else theta.shape[1]
    if not isinstance(rank, int):
        raise Error("the number of its axes is not known")
    wide, spatial = idioms.widened(op, theta), list(range(1, rank + 1))
    grid = op.Unsqueeze(op.Gather(wide, rank, axis=2), spatial)
    for axis, count in enumerate(entries(op, size, rank + 2)[2:]):
        steps = idioms.cast(op, idioms.positions(op, count), wide)
        last = idioms.cast(op, op([count - 1]), wide)
        if align_corners:  # onnxruntime puts a single point at 1
            places = 1 - (last - steps) * 2 / op.Max(last, 1)
        else:
            places = (steps * 2 + 1) / (last + 1) - 1
        column = op.Unsqueeze(op.Gather(wide, rank - 1 - axis, axis=2), spatial)
        grid += column * along(op, places, axis, rank + 1)
    return idioms.cast(op, grid, theta)
