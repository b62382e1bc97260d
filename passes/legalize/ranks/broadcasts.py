"""Ops whose inputs broadcast. Neighbouring axes merge if the same inputs repeat along them."""

import math
from collections.abc import Hashable, Sequence
from itertools import groupby, pairwise
from typing import Any

import onnx_ir as ir

from acdc.ir import families
from acdc.ir.build import idioms
from acdc.ir.build.expr import Expr
from acdc.ir.build.idioms import Extent
from acdc.ir.errors import Error
from acdc.ir.shapes import Size
from acdc.passes.decompositions.rules.layout import entries, size_is
from acdc.passes.legalize.ranks.flat import Flat, Merger, rule

_OPEN_SIZE = 64
"""The size that is assumed for an open axis, to choose the cheapest one to repeat along."""
_ONLY_SIZES: Any = object()
"""The data of the operand that stands for the target of an Expand."""


class _Broadcast:
    """Some operands, with the leading axes of the result's `shape` in few enough groups."""

    def __init__(
        self, m: Merger, operands: Sequence[Flat], shape: Sequence[Size], kept: int = 0
    ) -> None:
        """Groups the axes, except for the last `kept` of each operand, which stay as they are."""
        self._m, self._shape, self._kept = m, shape[: len(shape) - kept], kept
        self.operands = [
            Flat(x.data, [*[1] * extra, *x.sizes], [*[1] * extra, *x.proven])
            for x in operands
            for extra in [len(shape) - x.rank]
        ]
        while len(groups := self._groups()) > m.limit - kept:
            self._join_two(groups)
        self.groups = groups

    def merged(self, x: Flat) -> Expr:
        return self._m.shaped(x.data, self.merged_sizes(x))

    def merged_sizes(self, x: Flat) -> list[Extent]:
        sizes = [idioms.volume(x.sizes[axis] for axis in group) for group in self.groups]
        while sizes and size_is(sizes[0], 1):  # so that a scalar stays one
            sizes.pop(0)
        return [*sizes, *x.sizes[len(self._shape) :]]

    def result(self, data: Expr) -> Flat:
        sizes: list[Extent] = [1] * len(self._shape)
        for place, group in enumerate(self.groups, -len(self.groups) - self._kept):
            for axis in group:
                holder = self._holder(axis)
                sizes[axis] = (
                    holder.sizes[axis] if holder else idioms.extent(self._m.op, data, place)
                )
        return Flat(
            data, [*sizes, *(idioms.extent(self._m.op, data, a) for a in range(-self._kept, 0))]
        )

    def _holder(self, axis: int) -> Flat | None:
        """An operand with the result's size, if every other is proven to have that size or 1."""
        full = [x for x in self.operands if x.proven[axis] != 1]
        return full[0] if len({x.proven[axis] for x in full}) == 1 else None

    def _kind(self, axis: int) -> Hashable:
        return tuple(x.proven[axis] == 1 for x in self.operands) if self._holder(axis) else axis

    def _groups(self) -> list[list[int]]:
        axes = [axis for axis, size in enumerate(self._shape) if size != 1]
        return [list(group) for _, group in groupby(axes, self._kind)]

    def _join_two(self, groups: list[list[int]]) -> None:
        """Repeat the operands that have one of two neighbouring groups along the other too."""

        def lacks(pair: tuple[list[int], list[int]]) -> list[tuple[int, list[int]]]:
            return [
                (index, group)
                for index, x in enumerate(self.operands)
                for group, other in (pair, pair[::-1])
                if x.proven[group[0]] == 1 and x.proven[other[0]] != 1
            ]

        def cost(pair: tuple[list[int], list[int]]) -> int:
            grown = (
                [*self.operands[i].proven, *(self._shape[a] for a in g)] for i, g in lacks(pair)
            )
            return sum(math.prod(n if isinstance(n, int) else _OPEN_SIZE for n in x) for x in grown)

        pairs = [pair for pair in pairwise(groups) if all(self._holder(g[0]) for g in pair)]
        if not pairs:
            raise Error("its sizes are not proven to be equal or 1. Fix them with --shape")
        for index, group in lacks(min(pairs, key=cost)):
            self.operands[index] = self._repeated(self.operands[index], group)

    def _repeated(self, x: Flat, group: list[int]) -> Flat:
        sizes, proven, holder = list(x.sizes), list(x.proven), self._holder(group[0])
        assert holder is not None
        for axis in group:
            sizes[axis], proven[axis] = holder.sizes[axis], holder.proven[axis]
        if x.data is _ONLY_SIZES:
            return Flat(x.data, sizes, proven)
        data, axis = self._m.around(x, group[0], group[-1] + 1)
        count = idioms.volume(sizes[a] for a in group)
        return Flat(self._m.op.Expand(data, [count, *[1] * (data.rank - 1 - axis)]), sizes, proven)


@rule(*families.ELEMENTWISE)
def elementwise(m: Merger, node: ir.Node, *inputs: Flat | None, **settings: Any) -> Flat:
    broadcast = _Broadcast(m, [x for x in inputs if x], m.op(node.outputs[0]).shape)
    merged = map(broadcast.merged, broadcast.operands)
    return broadcast.result(m.op[node.op_type](*(x and next(merged) for x in inputs), **settings))


@rule("QuantizeLinear", "DequantizeLinear")
def quantizer(m: Merger, node: ir.Node, x: Flat, *grid: Flat, axis: int, **settings: Any) -> Flat:
    if settings["block_size"]:
        raise Error("its scales come in blocks")
    return m.along(
        x,
        axis if grid[0].rank else 0,
        lambda data, a: m.op[node.op_type](data, *(p.data for p in grid), axis=a, **settings),
    )


@rule("Expand")
def expand(m: Merger, node: ir.Node, x: Flat, shape: Flat) -> Flat:
    op, proven = m.op, m.op.ConstantOfShape(shape.data).shape
    given = entries(op, shape.data, len(proven))
    sizes = [n if isinstance(n, int) else size for n, size in zip(proven, given, strict=True)]
    broadcast = _Broadcast(m, [x, Flat(_ONLY_SIZES, sizes, proven)], op(node.outputs[0]).shape)
    data, target = broadcast.operands
    repeats = op(broadcast.merged_sizes(target), idioms.INT64)
    return broadcast.result(op.Expand(broadcast.merged(data), repeats))


@rule("MatMul")
def matmul(m: Merger, node: ir.Node, a: Flat, b: Flat) -> Flat:
    if a.rank == 1 or b.rank == 1:
        many, last = (b, 2) if a.rank == 1 else (a, 1)
        stack = m.merged(many, [range(many.rank - last), *([i] for i in range(-last, 0))])
        product = a.data @ stack if a.rank == 1 else stack @ b.data
        return Flat(product, [*many.sizes[:-last], *list(b.sizes[-1:]) * (last - 1)])
    broadcast = _Broadcast(m, [a, b], m.op(node.outputs[0]).shape, kept=2)
    left, right = map(broadcast.merged, broadcast.operands)
    return broadcast.result(left @ right)
