"""Where the windows of a convolution or a pool stand, as onnxruntime places them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import Extent
from acdc.ir.errors import Error

Settings = dict[str, Any]


@dataclass(frozen=True)
class Sliding:
    """The geometry of a sliding window. Each list has an entry for each spatial axis."""

    op: Builder
    sizes: Sequence[Extent]
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Extent]
    after: Sequence[Extent]
    """The pads that the node asks for."""
    rounds_up: bool

    @classmethod
    def of(
        cls,
        op: Builder,
        sizes: Sequence[Extent],
        kernel: Sequence[Extent],
        settings: Settings,
        is_pool: bool = False,
    ) -> Self:
        if not (fixed := [n for n in kernel if isinstance(n, int)]) or len(fixed) < len(kernel):
            raise Error("the size of its filters is not known")
        rank, auto_pad = len(fixed), settings.get("auto_pad", "NOTSET")
        strides, gaps = (settings.get(name) or [1] * rank for name in ("strides", "dilations"))
        pads = (auto_pad == "NOTSET" and settings.get("pads")) or [0] * 2 * rank
        before, after = pads[:rank], pads[rank:]
        if auto_pad.startswith("SAME"):
            # onnxruntime pads a pool as if it had no dilation.
            spans = (
                fixed if is_pool else [(k - 1) * d + 1 for k, d in zip(fixed, gaps, strict=True)]
            )
            if is_pool and any(s > k + 1 for s, k in zip(strides, spans, strict=True)):
                raise Error("its padding may be negative, on which onnxruntime's kernels disagree")
            totals = [
                at_least(op, (idioms.divided(n + (s - 1), s) - 1) * s + k - n, 0)
                for n, k, s in zip(sizes, spans, strides, strict=True)
            ]
            before = [idioms.divided(total + int(auto_pad == "SAME_LOWER"), 2) for total in totals]
            after = [total - pad for total, pad in zip(totals, before, strict=True)]
        return cls(op, sizes, fixed, strides, gaps, before, after, bool(settings.get("ceil_mode")))

    @property
    def axes(self) -> list[int]:
        return list(range(2, 2 + len(self.kernel)))

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def counts(self) -> list[Extent]:
        """The number of windows. Rounding up adds one only if it starts inside the input."""
        found = []
        for n, span, s, before, after in zip(
            self.sizes, self.spans, self.strides, self.before, self.after, strict=True
        ):
            room = n + before + after - span
            if self.rounds_up:
                most = idioms.divided(n + before - 1, s) + 1
                found.append(-at_least(self.op, -idioms.divided(room + (2 * s - 1), s), -most))
            else:
                found.append((room if s == 1 else idioms.divided(room, s)) + 1)
        return found

    @property
    def covered(self) -> list[Extent]:
        """The length from the start of the first window to the end of the last."""
        return [
            (n - 1) * s + span
            for n, s, span in zip(self.counts, self.strides, self.spans, strict=True)
        ]

    @property
    def tight_after(self) -> list[Extent]:
        """The pads with which the last window ends the input. A negative one crops."""
        return [
            c - n - pad for c, n, pad in zip(self.covered, self.sizes, self.before, strict=True)
        ]

    def padded(self, x: Expr, fill: float | None = None) -> Expr:
        return pad(self.op, x, self.before, self.tight_after, fill)

    def taps(self, x: Expr, axis: int) -> list[Expr]:
        """The slices of a padded input that each element of the window sees along an axis."""
        stride, reach = self.strides[axis], self.spans[axis] - 1
        starts = range(0, reach + 1, self.dilations[axis])
        return [
            self.op.Slice(x, [s], [s - reach or idioms.END], [2 + axis], [stride]) for s in starts
        ]

    def places(self, sizes: Sequence[Extent]) -> Expr:
        """The flat index that each tap of each window reads, in an image of these sizes."""
        op, numbers = self.op, self.op([[0]])
        for size, k, d, count, s in zip(
            sizes, self.kernel, self.dilations, self.counts, self.strides, strict=True
        ):
            along = (
                op.Unsqueeze(idioms.positions(op, k) * d, [1, 2]) + idioms.positions(op, count) * s
            )
            joined = op.Unsqueeze(numbers * size, [1, 3]) + along
            numbers = op.Flatten(joined, axis=2)
        return numbers


def pad(
    op: Builder,
    x: Expr,
    before: Sequence[Extent],
    after: Sequence[Extent],
    fill: float | None = None,
) -> Expr:
    """Pads the spatial axes."""
    if all(isinstance(n, int) and not n for n in (*before, *after)):
        return x
    return op.Pad(x, [0, 0, *before, 0, 0, *after], fill)


def at_least(op: Builder, size: Extent, least: Extent) -> Extent:
    if isinstance(size, int) and isinstance(least, int):
        return max(size, least)
    return op.Max(op([size]), op([least]))
