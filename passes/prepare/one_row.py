"""Makes a model for one row of one for a fixed batch, if its rows are proven not to mix."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from acdc.ir import ops, origins, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.build.known import known_array
from acdc.ir.errors import Error
from acdc.ir.shapes import Size
from acdc.ir.shapes.sizes import product, quotient
from acdc.passes.batching.parallel import signature_of, size_on
from acdc.passes.batching.signatures import ParallelAxis


def keep_one_row(
    model: ir.Model, axes: Mapping[ir.Value, int]
) -> tuple[int, dict[str, int | None]]:
    """Shrinks the batch to one row. Returns its former size, and its axis in each output."""
    counts = {(value.shape or ())[axis] for value, axis in axes.items()}
    if len(counts) > 1 or not isinstance(count := counts.pop(), int):
        raise Error("--shape changes sizes that differ to one batch size. Change only the batch.")
    if count == 1:
        return count, {}
    op = Builder(model)
    for value in (value for graph in walk.graphs(model.graph) for value in walk.values(graph)):
        op.shapes[value]  # before the edits, which it must not see
    follower = _Follower(op, count, dict(axes))
    for node in list(model.graph):
        try:
            follower.visit(node)
        except Error as error:
            raise Error(
                f"the batch of {count} cannot change, since its rows may mix at "
                f"{origins.blame(node)}: {error}. Export the model with a batch of 1."
            ) from None
    for value, axis in follower.axes.items():
        sizes = list(value.shape or ())
        if sizes and isinstance(size := sizes[axis], int):
            value.shape = ir.Shape([*sizes[:axis], size // count, *sizes[axis + 1 :]])
    ends = (value for value in model.graph.outputs if value in follower.axes)
    return count, {walk.name(value): follower.axes[value] for value in ends}


class _Follower:
    """Follows the batch axis through the nodes, along which the rows lie one after the other."""

    def __init__(self, op: Builder, count: int, axes: dict[ir.Value, int]) -> None:
        self._op, self._count, self.axes = op, count, axes

    def visit(self, node: ir.Node) -> None:
        if self.axes.keys().isdisjoint(walk.operands(node)):
            return
        self._op.scope = scope_of(node)
        own = {
            i: self.axes[v] for i, v in enumerate(node.inputs) if v is not None and v in self.axes
        }
        rules = {
            "Shape": self._shape,
            "Reshape": self._view,
            "Flatten": self._view,
            "Expand": self._expand,
            "Gather": self._pick,
            "GatherND": self._pick,
        }
        if not node.domain and node.op_type in rules and list(own) == [0]:
            rules[node.op_type](node, own[0])
        else:
            self._along_a_parallel_axis(node, own)

    def _along_a_parallel_axis(self, node: ir.Node, own: Mapping[int, int]) -> None:
        op, signature = self._op, signature_of(self._op, node)

        def has(along: ParallelAxis, index: int) -> bool:
            return along.inputs.get(index) in (own[index], own[index] - op(node.inputs[index]).rank)

        along = next(
            (one for one in signature.parallel_axes if all(has(one, i) for i in own)), None
        )
        if along is None:
            raise Error("it works along their axis")
        for index, axis in along.inputs.items():
            if index in own or (value := walk.input_at(node, index)) is None:
                continue
            if not (signature.broadcasts and size_on(op, node, index, axis) == 1):
                self._feed(node, index, self._first_row(op(value), axis % op(value).rank))
        if along.sizes is not None:
            self._divide(node, along.sizes, along.inputs[0])
        axes = (
            [along.outputs] * len(node.outputs) if isinstance(along.outputs, int) else along.outputs
        )
        used = (
            (value, axis) for value, axis in zip(node.outputs, axes, strict=False) if value.name
        )
        self.axes |= {value: axis % op(value).rank for value, axis in used}

    def _first_row(self, x: Expr, axis: int) -> Expr:
        share = quotient(x.shape[axis], self._count)
        if not isinstance(share, int) or not self._repeats(x, axis):
            raise Error(f"{x.value.name!r} is not the same for each row")
        return self._op.Slice(x, [0], [share], [axis])

    def _repeats(self, x: Expr, axis: int) -> bool:
        if (known := known_array(x)) is not None:
            first, *others = np.split(known, self._count, axis)
            return all(np.array_equal(first, other) for other in others)
        if (node := x.value.producer()) is None or node.domain:
            return False
        if node.op_type in ("Expand", "Tile"):
            return size_on(self._op, node, 0, axis - x.rank) == 1
        return node.op_type == "ConstantOfShape"

    def _shape(self, node: ir.Node, axis: int) -> None:
        """Scales a Shape's result, so that its readers still see the whole batch's size."""
        op, x, y = self._op, self._op(node.inputs[0]), node.outputs[0]
        factors = [self._count if a == axis else 1 for a in range(x.rank)]
        users = list(y.uses())
        whole = op(y) * factors[walk.attribute(node, "start", 0) : walk.attribute(node, "end")]
        op.insert_after(node, whole)
        op.shapes.assume(whole.value, op(y).fact)
        for user, index in users:
            user.replace_input_with(index, whole.value)

    def _view(self, node: ir.Node, axis: int) -> None:
        before, after = self._op(node.inputs[0]).shape, self._op(node.outputs[0]).shape
        places = (a for a in range(len(after)) if product(after[:a]) == product(before[:axis]))
        if (place := next((a for a in places if self._divides(after[a])), None)) is None:
            raise Error("it merges their axis into an earlier one, or splits it")
        if ops.key_of(node) == ("", "Reshape"):
            self._divide(node, 1, place)
        self.axes[node.outputs[0]] = place

    def _expand(self, node: ir.Node, axis: int) -> None:
        op = self._op
        from_the_end, (length,) = axis - op(node.inputs[0]).rank, op(node.inputs[1]).shape
        if not isinstance(length, int):
            raise Error("the rank of its result is not known")
        if -from_the_end <= length:
            self._divide(node, 1, length + from_the_end)
        self.axes[node.outputs[0]] = op(node.outputs[0]).rank + from_the_end

    def _pick(self, node: ir.Node, axis: int) -> None:
        """Follows a gather whose constant indices lead each row to its own elements."""
        op, (x, indices) = self._op, map(self._op, walk.inputs(node))
        is_nd, known = node.op_type == "GatherND", known_array(indices)
        along = known is not None and (
            axis < known.shape[-1] if is_nd else axis == walk.attribute(node, "axis", 0) % x.rank
        )
        if known is None or not along or walk.attribute(node, "batch_dims", 0):
            return self._along_a_parallel_axis(node, {0: axis})
        if not isinstance(share := quotient(x.shape[axis], self._count), int):
            raise Error("it works along their axis")
        step = np.eye(known.shape[-1], dtype=known.dtype)[axis] * share if is_nd else share
        for place in (a for a in range(known.ndim - is_nd) if self._divides(known.shape[a])):
            blocks = np.split(known, self._count, place)
            is_own = (blocks[0][..., axis] if is_nd else blocks[0]) // share == 0
            if is_own.all() and all(
                (b == blocks[0] + n * step).all() for n, b in enumerate(blocks)
            ):
                self._feed(node, 1, op(blocks[0]))
                self.axes[node.outputs[0]] = place + axis * (not is_nd)
                return None
        raise Error("it works along their axis")

    def _divides(self, size: Size) -> bool:
        return quotient(size, self._count) is not None

    def _divide(self, node: ir.Node, index: int, place: int) -> None:
        """Divides one entry of a vector of sizes by the batch, unless it is 1, 0 or -1."""
        op, sizes = self._op, self._op(node.inputs[index])
        (length,) = sizes.shape
        assert isinstance(length, int)
        divisors = op([self._count if a == place else 1 for a in range(length)], idioms.INT64)
        self._feed(node, index, op.Where(sizes > 1, sizes / divisors, sizes))

    def _feed(self, node: ir.Node, index: int, new: Expr) -> None:
        self._op.insert_before(node, new)
        node.replace_input_with(index, new.value)
