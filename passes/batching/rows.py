"""The two ways in which one tensor holds a value for each row, and the moves between them."""

from collections.abc import Sequence
from typing import NamedTuple

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import Extent
from acdc.ir.errors import Error
from acdc.ir.shapes import Fact, Size
from acdc.ir.shapes.sizes import product


class Rows(NamedTuple):
    data: Expr
    axis: int | None
    """The axis along which the rows are concatenated, or None if they are stacked on a new one.

    Concatenated on an axis of size 1, they are as an export with a dynamic batch has them.
    """
    proven: tuple[Size, ...] | None
    """The shape of one row."""

    @property
    def shape(self) -> tuple[Size, ...]:
        if self.proven is None:
            raise Error("its rank is not known")
        return self.proven


class Batch:
    def __init__(self, op: Builder, count: Extent) -> None:
        self.op, self.count = op, count
        self._size: Size = count if isinstance(count, int) else op.shapes.symbols.fresh()

    def rows(self, data: Expr, axis: int | None, like: Fact) -> Rows:
        """Marks `data` as holding rows, of which `like` describes one."""
        shape = None if like.shape is None else [self._size] * (axis is None) + list(like.shape)
        if shape is not None and axis is not None:
            shape[axis] = product([self._size, shape[axis]])
        fact = Fact(like.type or data.fact.type, None if shape is None else tuple(shape))
        self.op.shapes.assume(data.value, fact)
        data.value.type, data.value.shape = fact.type, fact.declared_shape
        return Rows(data, axis, like.shape)

    def extent(self, x: Rows, axis: int) -> Extent:
        """The size of one row along an axis."""
        if isinstance(size := x.shape[axis], int):
            return size
        whole = idioms.extent(self.op, x.data, axis + (x.axis is None))
        return whole / self.op.Max(self.op([self.count]), 1) if axis == x.axis else whole

    def extents(self, x: Rows) -> list[Extent]:
        return [self.extent(x, axis) for axis in range(len(x.shape))]

    def stacked(self, x: Rows | Expr, rank: int | None = None) -> Expr:
        """Stacks the rows on a new first axis. Each gains leading axes up to `rank`."""
        op = self.op
        if isinstance(x, Expr):
            sizes = op.Concat(op([self.count]), idioms.shape_of(op, x), axis=0)
            x = self.rows(op.Expand(op.Unsqueeze(x, [0]), sizes), None, x.fact)
        data = x.data
        if (axis := x.axis) is not None:
            if x.shape[axis] == 1:
                data = op.Unsqueeze(data, [axis + 1])
            else:
                sizes_ = self.extents(x)
                data = self.reshaped(data, [*sizes_[:axis], 1, *sizes_[axis:]], axis)
            data = idioms.move_axis(op, data, axis, 0)
            self.rows(data, None, Fact(x.data.fact.type, x.shape))
        lacking = 0 if rank is None else rank - len(x.shape)
        return op.Unsqueeze(data, list(range(1, lacking + 1))) if lacking else data

    def joined(self, x: Rows | Expr, axis: int) -> Expr:
        """Concatenates the rows along an axis. One that counts from the end may be new."""
        op = self.op
        if isinstance(x, Expr):
            repeats = idioms.at_axis(op, x, axis, self.count, 1)
            return op.Expand(x, repeats) if x.shape[axis] == 1 else op.Tile(x, repeats)
        if -axis > len(x.shape):
            return self.stacked(x, -axis - 1)
        if (axis := axis % len(x.shape)) == x.axis:
            return x.data
        if x.axis is not None and x.shape[x.axis] == x.shape[axis] == 1:
            return idioms.swap_axes(op, x.data, x.axis, axis)
        moved = idioms.move_axis(op, self.stacked(x), 0, axis)
        if x.shape[axis] == 1:
            return op.Squeeze(moved, [axis + 1])
        return self.reshaped(moved, self.extents(x), axis)

    def reshaped(self, data: Expr, sizes: Sequence[Extent], axis: int) -> Expr:
        """Reshapes to one row's sizes, with `axis` times the batch. One size may be -1."""
        op, own, others = self.op, sizes[axis], [*sizes[:axis], *sizes[axis + 1 :]]
        if isinstance(own, int) and isinstance(self.count, int):
            whole: Extent = max(own * self.count, -1)
        elif all(isinstance(n, int) and n > 0 for n in others) or (
            isinstance(own, int) and own < 0
        ):
            whole = -1
        elif isinstance(own, int):
            whole = idioms.volume([own, self.count])
        else:
            whole = op.Max(own * self.count, -1)
        return idioms.reshape(op, data, [*sizes[:axis], whole, *sizes[axis + 1 :]])

    def settled(self, x: Rows) -> Rows:
        """Merges the batch axis of stacked rows into their first axis, if its size is 1."""
        if x.axis is not None or not x.proven or x.proven[0] != 1:
            return x
        return self.rows(self.joined(x, 0), 0, Fact(x.data.fact.type, x.proven))
