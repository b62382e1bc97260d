"""Gives fixed sizes other lengths, where it is proven that no constant depends on them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx_ir as ir

from acdc.ir import families, origins, walk
from acdc.ir.build import calls
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.build.known import known_array
from acdc.ir.errors import Error
from acdc.ir.shapes import Fact, Shapes, Size, forced, forget
from acdc.ir.shapes.sizes import product, quotient
from acdc.passes.batching.parallel import signature_of

_OPEN_END = 2**31 - 1
_ANY_SIZE = {
    *families.MEASURING,
    *("ArgMax", "ArgMin", "CumSum", "Flatten", "GlobalAveragePool", "GlobalLpPool", "Hardmax"),
    *("GlobalMaxPool", "LogSoftmax", "LpNormalization", "MeanVarianceNormalization", "NonZero"),
    *("If", "Pad", "Softmax", "Tile", "Trilu"),
}
"""The ops that hold no number which stands for a size."""
_BEHIND_THE_CHANNELS = {
    *("AveragePool", "BatchNormalization", "Conv", "ConvInteger", "ConvTranspose", "DepthToSpace"),
    *("GroupNormalization", "InstanceNormalization", "LpPool", "LRN", "MaxPool", "QLinearConv"),
    "SpaceToDepth",
}


def redeclare(model: ir.Model, sizes: Mapping[tuple[ir.Value, int], int | str]) -> None:
    """Changes the inputs' sizes, or raises if a node depends on them and changes nothing."""
    values = [value for graph in walk.graphs(model.graph) for value in walk.values(graph)]
    earlier = Shapes(model)
    before, declared = {value: earlier[value] for value in values}, {v: v.shape for v, _ in sizes}
    for (value, axis), size in sizes.items():
        value.shape = ir.Shape([size if a == axis else n for a, n in enumerate(value.shape or ())])
    forget(model)
    proof = _Proof(op := Builder(model), before)
    try:
        for node in walk.nodes(walk.needed_for(model.graph, model.graph.outputs)):
            if (reason := proof.dependence(node)) is not None:
                names = ", ".join(dict.fromkeys(repr(value.name) for value, _ in sizes))
                raise Error(
                    f"that size of {names} cannot change, since {origins.blame(node)} depends on "
                    f"it: {reason}. Export the model with that size, or with a dynamic one."
                )
    except Error:
        for value, shape in declared.items():
            value.shape = shape
        forget(model)
        raise
    finally:
        op.take(())
    for value in values:
        if value.producer() is not None and proof.changed(value):
            value.shape = op.shapes.declaration(value)


class _Proof:
    def __init__(self, op: Builder, before: Mapping[ir.Value, Fact]) -> None:
        self._op, self._before = op, before
        self._sums: dict[ir.Value, int] = {}
        """The number of terms that each sum had, where that has changed."""

    def changed(self, value: ir.Value) -> list[int]:
        """The axes of a value that had another fixed size before."""
        old, new = self._old(value), self._op.shapes[value].shape or [None] * len(self._old(value))
        return [
            a
            for a, (m, n) in enumerate(zip(old, new, strict=False))
            if isinstance(m, int) and m != n
        ]

    def dependence(self, node: ir.Node) -> str | None:
        if (count := self._divided_sum(node)) is not None:
            return f"it divides a sum by {count}"
        changed = {i: axes for i, v in enumerate(node.inputs) if v and (axes := self.changed(v))}
        if not changed:
            return None
        if any(self._op(value).fact.shape is None for value in walk.inputs(node)):
            return "the ranks of its inputs are not proven"
        if forced.cannot_run(node, self._op.shapes.__getitem__):
            return "its inputs would not fit together"
        if (axis := self._pads_for_its_stride(node, changed.get(0, ()))) is not None:
            return f"its uneven padding on axis {axis} suits only some sizes"
        if node.op_type == "ReduceSum":
            old = product(self._old(walk.inputs(node)[0])), product(self._old(node.outputs[0]))
            if isinstance(count_ := quotient(*old), int):
                self._sums[node.outputs[0]] = count_
        if not node.domain and (node.op_type in _ANY_SIZE or node.op_type.startswith("Reduce")):
            return None
        busy = {
            index: found
            for index, axes in changed.items()
            if (found := self._constrained_axes(node, index, axes))
        }
        if not busy:
            return None
        family = "window" if node.op_type in _BEHIND_THE_CHANNELS else node.op_type.lower()
        rule: Callable[..., bool] | None = getattr(self, f"_{family}", None)
        if (
            rule is not None
            and not node.domain
            and rule(node, busy, *calls.arguments(self._op, node)[0])
        ):
            return None
        index, (axis, *_) = next(iter(busy.items()))
        value = node.inputs[index]
        assert value is not None
        return f"it was made for the size {self._old(value)[axis]} on axis {axis} of {value.name!r}"

    def _old(self, value: ir.Value) -> Sequence[Size]:
        return (self._before[value].shape or ()) if value in self._before else ()

    def _divided_sum(self, node: ir.Node) -> int | None:
        if (
            node.op_type not in ("Div", "Mul")
            or (count := self._sums.get(walk.inputs(node)[0])) is None
        ):
            return None
        by = self._op(other := walk.inputs(node)[1]).constant
        if by is None or by.size != 1 or self._is_computed(self._op(other)):
            return None
        return (
            count
            if math.isclose(
                by.item() ** (1 if node.op_type == "Div" else -1) if by.item() else 0,
                count,
                rel_tol=1e-3,
            )
            else None
        )

    def _pads_for_its_stride(self, node: ir.Node, axes: Iterable[int]) -> int | None:
        """An axis whose uneven padding suited only the old size, if there is one.

        TensorFlow's "same" padding follows from the size modulo the stride. A causal one lies all
        in front.
        """
        strides, pads = walk.attribute(node, "strides"), walk.attribute(node, "pads")
        if not strides or node.op_type == "ConvTranspose":
            return None
        x = walk.inputs(node)[0]
        for axis in (axis for axis in axes if axis > 1):
            before, after = (pads or [0] * 2 * len(strides))[axis - 2 :: len(strides)]
            if (maker := x.producer()) is not None and maker.op_type == "Pad":
                amounts, rank = calls.arguments(self._op, maker)[0][1], len(strides) + 2
                known = None if amounts is None else known_array(amounts)
                if known is not None and len(known) == 2 * rank and not self._is_computed(amounts):
                    before, after = before + known[axis], after + known[axis + rank]
            old, new, stride = self._old(x)[axis], self._op(x).shape[axis], strides[axis - 2]
            is_alike = isinstance(new, int) and isinstance(old, int) and (new - old) % stride == 0
            if stride > 1 and before < after and not is_alike:
                return axis
        return None

    def _constrained_axes(self, node: ir.Node, index: int, axes: list[int]) -> list[int]:
        """Those of `axes` along which the op works, or on which another input keeps its size."""
        try:
            signature = signature_of(self._op, node)
        except Error:
            return axes

        def follows(place: int, axis: int) -> bool:
            old = () if (value := walk.input_at(node, place)) is None else self._old(value)
            if value is None or -axis > len(old) or (signature.broadcasts and old[axis] == 1):
                return True
            return axis % len(old) in self.changed(value) or not isinstance(old[axis], int)

        rank = self._op(node.inputs[index]).rank
        free = {
            along.inputs[index] % rank
            for along in signature.parallel_axes
            if index in along.inputs and -along.inputs[index] <= rank and along.sizes is None
            if all(follows(place, axis) for place, axis in along.inputs.items())
        }
        return [axis for axis in axes if axis not in free]

    def _is_computed(self, x: Expr | None) -> bool:
        """Whether the numbers in `x` follow from the sizes, and have changed with them."""
        if x is None or x.value not in self._before:
            return False
        old, new = self._before[x.value].contents, x.fact.contents
        return old is not None and (new is None or old.tolist() != new.tolist())

    def _window(self, node: ir.Node, busy: dict[int, list[int]], x: Expr, *others: Expr) -> bool:
        kernel = walk.attribute(node, "kernel_shape") or ()
        if "Conv" in node.op_type:
            kernel = others[2 if node.op_type == "QLinearConv" else 0].shape[2:]
        whole = [
            axis for axis, size in enumerate(kernel, 2) if 1 < size == self._old(x.value)[axis]
        ]
        is_global = (
            "Pool" in node.op_type and not set(whole).isdisjoint(busy[0]) if 0 in busy else False
        )
        return (
            list(busy) == [0]
            and min(busy[0]) > 1
            and not is_global
            and "output_shape" not in node.attributes
        )

    def _matmul(self, node: ir.Node, busy: dict[int, list[int]], a: Expr, b: Expr) -> bool:
        return busy == {0: [a.rank - 1], 1: [max(b.rank - 2, 0)]}

    def _concat(self, node: ir.Node, busy: dict[int, list[int]], *parts: Expr) -> bool:
        return all(axes == [walk.attribute(node, "axis") % parts[0].rank] for axes in busy.values())

    def _split(self, node: ir.Node, busy: object, x: Expr, sizes: Expr | None = None) -> bool:
        return sizes is None or self._is_computed(sizes)

    def _resize(self, node: ir.Node, busy: object, x: Expr, *settings: Expr | None) -> bool:
        return len(settings) < 3 or self._is_computed(settings[2])

    def _topk(self, node: ir.Node, busy: dict[int, list[int]], x: Expr, k: Expr) -> bool:
        return k.fact.integers != [self._old(x.value)[busy[0][0]]] or self._is_computed(k)

    def _gather(self, node: ir.Node, busy: object, x: Expr, indices: Expr) -> bool:
        return indices.fact.integers in ([0], [-1]) or self._is_computed(indices)

    def _expand(self, node: ir.Node, busy: dict[int, list[int]], x: Expr, target: Expr) -> bool:
        sizes = [*[1] * x.rank, *(target.fact.integers or [0] * x.rank)]
        return self._is_computed(target) or all(sizes[a - x.rank] == 1 for a in busy.get(0, ()))

    def _lstm(self, node: ir.Node, busy: dict[int, list[int]], *inputs: Expr | None) -> bool:
        lengths = inputs[4] if len(inputs) > 4 else None
        is_fixed = lengths is not None and lengths.constant is not None
        return busy == {0: [walk.attribute(node, "layout", 0)]} and (
            not is_fixed or self._is_computed(lengths)
        )

    _gru = _rnn = _lstm

    def _slice(
        self,
        node: ir.Node,
        busy: dict[int, list[int]],
        x: Expr,
        starts: Expr,
        ends: Expr,
        *more: Expr | None,
    ) -> bool:
        """Whether each constant bound counts from the nearer end, as in `[1:]` and `[:1]`."""
        named = more[0].fact.integers if more and more[0] is not None else range(x.rank)
        for bounds in (one for one in (starts, ends) if not self._is_computed(one)):
            if bounds.fact.integers is None or named is None:
                return False
            for axis, bound in zip(named, bounds.fact.integers, strict=False):
                if axis % x.rank in busy.get(0, ()) and 1 < abs(bound) < _OPEN_END:
                    return False
        return True

    def _reshape(self, node: ir.Node, busy: dict[int, list[int]], x: Expr, target: Expr) -> bool:
        """Whether the target is computed, or leaves open all that the changed axes end up in."""
        if self._is_computed(target):
            return True
        if not (opened := self.changed(y := node.outputs[0])) or 0 not in busy:
            return False
        old, new = self._old(x.value), self._old(y)
        ahead = quotient(product(old[: min(busy[0])]), product(new[: min(opened)]))
        behind = quotient(product(old[max(busy[0]) + 1 :]), product(new[max(opened) + 1 :]))
        return ahead is not None and behind is not None
