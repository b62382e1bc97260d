"""Whether a large number only hides places, as -1e9 does before a Softmax.

Then a smaller one does the same. Its copies are followed until an op makes nothing of their size.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from acdc.ir import control_flow, families, origins, schemas, walk
from acdc.ir.errors import Error
from acdc.ir.shapes import Shapes
from acdc.passes.legalize.types.spans import Spans
from acdc.passes.legalize.types.uses import Use, numbers

Levels = frozenset[float]
"""For each sign, the large element of a value that is nearest to zero."""

_STILL_HIDES = 1000
"""The least magnitude that still masks: no scores differ by as much."""
_BLIND = {
    *("ArgMax", "ArgMin", "BiasSoftmax", "Erf", "Exp", "Hardmax", "IsInf", "IsNaN", "Shape"),
    *("Sigmoid", "Sign", "Size", "Softmax", "Tanh"),
}
"""The ops that give the same for all large numbers of one sign."""
_PASS_ON = families.MOVING | {
    *("ConstantOfShape", "Dropout", "LogSoftmax", "ScatterElements", "ScatterND", "TopK", "Where"),
}
_DROP_LOW = {
    *("GlobalMaxPool", "Max", "MaxPool", "ReduceLogSumExp", "ReduceMax", "Relu", "Softplus"),
}
_DROP_HIGH = {"Min", "ReduceMin"}
_LOSSES = {"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}


def levels_of(signed: Iterable[float]) -> Levels:
    listed = list(signed)
    sides = [n for n in listed if n < 0], [n for n in listed if n > 0]
    return frozenset(min(side, key=abs) for side in sides if side)


class Hiding:
    def __init__(self, shapes: Shapes) -> None:
        self.spans, self._shapes = Spans(shapes, trusts_names=True), shapes
        self._holders = {b: n for n in walk.nodes(shapes.model.graph) for b in walk.bodies(n)}
        self._seen: set[tuple[Use, Levels]] = set()
        self.equated: set[tuple[ir.Value, float]] = set()
        """The constants that a mask is tested for, each with the level that the mask has there."""

    def require(self, uses: Iterable[Use], levels: Levels) -> None:
        """Follows large elements through their uses, and raises where their size would show."""
        pending = [(use, levels) for use in uses]
        for use, given in pending:
            if (use, given) not in self._seen:
                self._seen.add((use, given))
                if left := self._after(*use, given):
                    results = filter(self._is_float, self._results(*use))
                    pending += ((later, left) for y in results for later in self.uses(y))

    def uses(self, value: ir.Value, seen: tuple[ir.Value, ...] = ()) -> Iterator[Use]:
        """Yields a value's uses, also beyond the end of a branch or a loop's body."""
        yield from value.uses()
        if not value.is_graph_output() or value in seen:
            return
        graph = value.graph
        if graph is None or (holder := self._holders.get(graph)) is None:
            raise Error(f"it reaches the output {value.name!r}")
        leaving = graph.outputs[holder.op_type == "Loop" :]
        onward = [y for y, last in zip(holder.outputs, leaving, strict=False) if last is value]
        if control_flow.is_loop(holder):
            onward += (c.entering for c in control_flow.ports(holder).carried if c.leaving is value)
        for y in onward:
            yield from self.uses(y, (*seen, value))

    def _is_float(self, value: ir.Value) -> bool:
        dtype = self._shapes[value].dtype
        return dtype is None or dtype.is_floating_point()

    def _results(self, node: ir.Node, index: int) -> list[ir.Value]:
        if control_flow.is_loop(node):
            return [*node.outputs, walk.bodies(node)[0].inputs[index]]
        return list(node.outputs)

    def _after(self, node: ir.Node, index: int, levels: Levels) -> Levels:
        """The levels of a node's results, given those of one input. Raises if their size shows."""
        kind, others = node.op_type, [x for i, x in enumerate(node.inputs) if x and i != index]
        if kind in _BLIND or self._is_attention_mask(node, index):
            return frozenset()
        if kind in _PASS_ON or control_flow.is_loop(node):
            return levels
        if kind in ("Cast", "CastLike"):
            dtype = self._shapes[node.outputs[0]].dtype
            if index or dtype == ir.DataType.BOOL:
                return frozenset()
            if dtype is not None and dtype.is_floating_point():
                return levels
        elif kind in ("Abs", "Neg"):
            return levels_of(abs(n) if kind == "Abs" else -n for n in levels)
        elif kind in ("Add", "Sub", "Sum"):
            sign = -1 if kind == "Sub" else 1
            if not any(_rivals(x, -sign * n) for x in others for n in levels):
                return levels_of(n * sign**index for n in levels)
        elif kind == "Mul" or (kind, index) == ("Div", 0):
            factors = self._factors(others[0], is_divisor=kind == "Div")
            scaled = levels_of(n * np.clip(f, -1, 1) for n in levels for f in factors or ())
            if factors is not None and all(abs(n) >= _STILL_HIDES for n in scaled):
                return scaled
        elif kind in (*_DROP_LOW, *_DROP_HIGH, "Clip"):
            return levels_of(n for n in levels if not _is_cut_off(node, index, n))
        elif kind in _LOSSES and not index and max(levels) < 0 and len(node.outputs) == 1:
            return frozenset()
        elif kind == "Equal":
            self.equated.update((others[0], n) for n in levels)
            if not any(_rivals(others[0], n) for n in levels) or _is_beyond(others[0], levels):
                return frozenset()
        elif kind in families.COMPARING and not any(_rivals(others[0], n) for n in levels):
            return frozenset()
        raise Error(f"it reaches {origins.blame(node)}")

    def _factors(self, x: ir.Value, is_divisor: bool) -> Levels | None:
        if (known := numbers(x)) is not None:
            return levels_of(np.unique(1 / known[known != 0] if is_divisor else known).tolist())
        span = None if is_divisor else self.spans.of(x)
        return span and levels_of([-(span.low < 0), +(span.high > 0)])

    def _is_attention_mask(self, node: ir.Node, index: int) -> bool:
        schema = schemas.of(node, self._shapes.model.opset_imports)
        name = parameter.name if (parameter := schema and schema.input(index)) else ""
        return "Attention" in node.op_type and name in ("attention_bias", "attn_mask")


def _rivals(value: ir.Value | None, level: float) -> bool:
    """Whether a value is a constant with finite elements about as large as `level`, or larger."""
    known = numbers(value)
    return known is not None and bool((np.isfinite(known) & (known / level > 0.5)).any())


def _is_beyond(value: ir.Value, levels: Levels) -> bool:
    """Whether a constant is so far beyond the mask that it is shrunk too, as the mask is."""
    return all(_rivals(value, 4 * n) for n in levels if _rivals(value, n))


def _is_cut_off(node: ir.Node, index: int, level: float) -> bool:
    if node.op_type == "Clip":
        if index:
            return (index == 1) == (level < 0)
        bound = walk.input_at(node, 1 if level < 0 else 2)
        return bound is not None and not _rivals(bound, level) and _is_finite(bound)
    others = [x for i, x in enumerate(node.inputs) if i != index]
    is_dropped = node.op_type in (_DROP_LOW if level < 0 else _DROP_HIGH)
    return is_dropped and all(not _rivals(x, level) and _is_finite(x) for x in others)


def _is_finite(value: ir.Value | None) -> bool:
    return (known := numbers(value)) is None or bool(np.isfinite(known).all())
