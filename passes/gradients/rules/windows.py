"""The geometry of a sliding window, and the three products that its gradients are made of.

A window relates a wide tensor to a narrow one, which has an element for each place where the
window stands. Conv and pooling go from wide to narrow, and ConvTranspose goes the other way.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import Extent

Settings = Mapping[str, Any]
"""The attributes of a node that slides a window."""


@dataclass(frozen=True)
class Window:
    """The geometry of a sliding window. Each list has an entry for each spatial axis."""

    op: Builder
    kernel: Sequence[Extent]
    strides: Sequence[int]
    dilations: Sequence[int]
    wide: Sequence[Extent]
    narrow: Sequence[Extent]
    pads: Sequence[Extent]
    """The wide tensor's pads: all before, then all after. A negative one crops."""

    @classmethod
    def between(
        cls, op: Builder, wide: Expr, narrow: Expr, kernel: Sequence[Extent], settings: Settings
    ) -> Self:
        """The window between two tensors, with the node's explicit pads but no `auto_pad`."""
        rank = len(kernel)
        explicit = settings["pads"] if settings["auto_pad"] == "NOTSET" else None
        return cls(
            op,
            kernel,
            settings["strides"] or [1] * rank,
            settings["dilations"] or [1] * rank,
            [idioms.extent(op, wide, axis) for axis in range(2, 2 + rank)],
            [idioms.extent(op, narrow, axis) for axis in range(2, 2 + rank)],
            explicit or [0] * 2 * rank,
        )

    def padded_by(self, totals: Sequence[Extent], auto_pad: str) -> Self:
        """Splits each total into two pads. Only SAME_UPPER puts the odd element after."""
        rounding = int(auto_pad != "SAME_UPPER")
        before = [idioms.divided(total + rounding, 2) for total in totals]
        after = [total - pad for total, pad in zip(totals, before, strict=True)]
        return replace(self, pads=[*before, *after])

    def shortfalls(self, spans: Sequence[Extent]) -> list[Extent]:
        """How far windows of these spans overhang the wide tensor, if one starts on each stride."""
        return [
            span - 1 - (0 if stride == 1 else _remainder(self.op, size - 1, stride))
            for span, size, stride in zip(spans, self.wide, self.strides, strict=True)
        ]

    @property
    def axes(self) -> list[int]:
        return list(range(2, 2 + len(self.kernel)))

    @property
    def spans(self) -> list[Extent]:
        """The length from the window's first element to its last."""
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def least_sizes(self) -> list[Extent]:
        """The least sizes of the wide tensor into which one window fits after padding."""
        rank = len(self.kernel)
        return [span - sum(self.pads[axis::rank]) for axis, span in enumerate(self.spans)]

    @property
    def fitting_taps(self) -> list[Extent]:
        """The taps that fit, since onnxruntime keeps a sole window that hangs over the end."""
        taps = list(self.kernel)
        for axis, (least, size) in enumerate(zip(self.least_sizes, self.wide, strict=True)):
            if self.strides[axis] > 1 and not (isinstance(least, int) and least <= 1):
                over = least - size
                over = max(over, 0) if isinstance(over, int) else self.op.Max(over, 0)
                gap = self.dilations[axis]
                taps[axis] -= over if gap == 1 else idioms.divided(over + (gap - 1), gap)
        return taps

    @property
    def covered(self) -> list[Extent]:
        """The length from the start of the first window to the end of the last."""
        steps = zip(self.narrow, self.strides, self.spans, strict=True)
        return [(count - 1) * stride + span for count, stride, span in steps]

    @property
    def tight_pads(self) -> list[Extent]:
        """The pads that make the wide tensor end where the last window does."""
        before = self.pads[: len(self.kernel)]
        sizes = zip(self.covered, self.wide, before, strict=True)
        return [*before, *(covered - size - pad for covered, size, pad in sizes)]

    @property
    def margins(self) -> list[int] | None:
        """The pads with which sliding over the narrow tensor gives the wide one's size, if any."""
        if set(self.strides) != {1} or as_attribute(self.pads) is None:
            return None
        pairs = zip(self.spans * 2, self.pads, strict=True)
        return as_attribute([span - 1 - pad for span, pad in pairs])

    @property
    def _is_even(self) -> bool:
        """Whether the pads are the same at both ends. cuDNN takes no others."""
        rank = len(self.kernel)
        return as_attribute(self.pads[:rank]) == as_attribute(self.pads[rank:])

    def pad(self, x: Expr, pads: Sequence[Extent]) -> Expr:
        rank = len(self.kernel)
        if as_attribute(pads) == [0] * 2 * rank:
            return x
        return self.op.Pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]])

    def collect(self, wide: Expr, filters: Expr, group: int = 1) -> Expr:
        """The narrow tensor of each window's weighted sum."""
        return self._convolve(wide, filters, group, self.strides, self.dilations)

    def spread(self, narrow: Expr, filters: Expr, group: int = 1) -> Expr:
        """The transpose of `collect`: hands each element to all that lie under its window."""
        op, rank = self.op, len(self.kernel)
        # On a CPU, ConvTranspose is the slower kernel. On CUDA it is cuDNN's own gradient.
        if self.margins is not None and not (idioms.tuned_for(op) == "cuda" and self._is_even):
            turned = self._turned(filters, group)
            return op.Conv(narrow, turned, pads=self.margins, dilations=self.dilations, group=group)
        steps: Settings = {"strides": self.strides, "dilations": self.dilations, "group": group}
        pads = as_attribute(self.pads)
        if pads is None:
            full = op.ConvTranspose(narrow, filters, **steps)
            return self.pad(full, [-pad for pad in self.tight_pads])
        # Elements past the last window get zeros. If their number is open, make enough and cut.
        tight = self.tight_pads[rank:]
        ends = [
            exact if isinstance(exact, int) else pad - (stride - 1)
            for exact, pad, stride in zip(tight, pads[rank:], self.strides, strict=True)
        ]
        # Pads that are equal on both sides are the only ones that cuDNN takes.
        cropped = [
            start if 0 <= start - end < stride else max(end, 0)
            for start, end, stride in zip(pads, ends, self.strides, strict=False)
        ]
        added = [crop - end for crop, end in zip(cropped, ends, strict=True)]
        wide = op.ConvTranspose(
            narrow, filters, pads=[*pads[:rank], *cropped], output_padding=added, **steps
        )
        return wide if ends == tight else op.Slice(wide, [0] * rank, self.wide, self.axes)

    def correlate(self, wide: Expr, narrow: Expr, group: int) -> Expr:
        """The gradient for the filters. Batch and channels trade places, as do the two steps."""
        op = self.op
        images, filters = _regrouped(op, wide, group), idioms.swap_axes(op, narrow, 0, 1)
        full = self._convolve(images, filters, group, self.dilations, self.strides)
        if set(self.strides) != {1}:  # elements past the last window add positions
            full = op.Slice(full, [0] * len(self.kernel), self.kernel, self.axes)
        return idioms.swap_axes(op, full, 0, 1)

    def _convolve(
        self, wide: Expr, filters: Expr, group: int, strides: Sequence[int], gaps: Sequence[int]
    ) -> Expr:
        pads = as_attribute(self.pads)
        if pads is None:
            wide = self.pad(wide, self.tight_pads)
        return self.op.Conv(wide, filters, group=group, pads=pads, strides=strides, dilations=gaps)

    def _turned(self, filters: Expr, group: int) -> Expr:
        """Mirrors the filters, and exchanges their inputs and outputs within each group."""
        op, back = self.op, [-1] * len(self.kernel)
        mirrored = op.Slice(filters, back, [-idioms.END] * len(back), self.axes, back)
        if group == 1:
            return idioms.swap_axes(op, mirrored, 0, 1)
        outputs, inputs, *kernel = idioms.extents(op, filters)
        share = idioms.divided(outputs, group)
        grouped = idioms.reshape(op, mirrored, [group, share, inputs, *kernel])
        exchanged = idioms.swap_axes(op, grouped, 1, 2)
        return idioms.reshape(op, exchanged, [group * inputs, share, *kernel])


def as_attribute(sizes: Sequence[Extent]) -> list[int] | None:
    """The sizes, if all are known before the run and none is negative."""
    fixed = [size for size in sizes if isinstance(size, int) and size >= 0]
    return fixed if len(fixed) == len(sizes) else None


def _regrouped(op: Builder, x: Expr, group: int) -> Expr:
    """Rearranges [batch, group * channel, ...] as [channel, group * batch, ...]."""
    if group == 1:
        return idioms.swap_axes(op, x, 0, 1)
    batch, channels, *image = idioms.extents(op, x)
    share = idioms.divided(channels, group)
    exchanged = idioms.swap_axes(op, idioms.reshape(op, x, [batch, group, share, *image]), 0, 2)
    return idioms.reshape(op, exchanged, [share, group * batch, *image])


def _remainder(op: Builder, size: Extent, divisor: int) -> Extent:
    return size % divisor if isinstance(size, int) else op.Mod(size, divisor)
