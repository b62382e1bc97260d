"""Finds layer normalization and GELU as exporters spell them out, and makes each one op.

Its gradient then takes fewer passes over the tensor, and keeps one value in place of four.
"""

import math
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from itertools import permutations

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build import calls
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.build.match import Match, Mismatch, is_near, require, scalar
from acdc.ir.ops import key_of
from acdc.ir.schemas import OpKey
from acdc.passes.decompositions.rules.elementwise import GELU_TANH_CUBIC, GELU_TANH_SCALE


def fuse(
    op: Builder,
    path: Iterable[ir.Node],
    pinned: Container[ir.Value],
    is_denied: Callable[[OpKey], bool],
) -> bool:
    """Returns whether the graph changed. An op with a `pinned` value inside it stays."""
    match, changed = _Formulas(op, pinned), False
    patterns = {
        ("", "Add"): ("LayerNormalization", match.layer_norm),
        ("", "Mul"): ("Gelu", match.gelu),
    }
    allowed = {last: find for last, (fused, find) in patterns.items() if not is_denied(("", fused))}
    for node in path:
        if find := allowed.get(key_of(node)):
            op.scope = scope_of(node)
            try:
                op.replace(node, find(node))
                changed = True
            except Mismatch:
                op.take(())
    return changed


class _Formulas(Match):
    def layer_norm(self, last: ir.Node) -> Expr:
        """`(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon) * scale + bias`"""
        scaled, bias = map(self._op, walk.inputs(last))
        unit, scale = self.inputs(scaled, "Mul")
        centered, deviation = self.inputs(unit, "Div")
        x, mean = self.inputs(centered, "Sub")
        (padded,) = self.inputs(deviation, "Sqrt")
        variance, epsilon = self.inputs(padded, "Add")
        base, exponent = self.inputs(self._averaged(variance), "Pow")
        width = x.fact.shape[-1:] if x.fact.shape else None
        require(
            x.dtype == ir.DataType.FLOAT  # the fused op keeps its statistics in that type
            and self._averaged(mean).value is x.value
            and base.value is centered.value
            and scalar(exponent) == 2
            and width is not None
            and scale.fact.shape == bias.fact.shape == width
        )
        return self._op.LayerNormalization(x, scale, bias, epsilon=scalar(epsilon))

    def gelu(self, last: ir.Node) -> Expr:
        """`0.5 * x * (1 + erf(x / sqrt(2)))` in any order, or its form with tanh."""
        first, second = map(self._op, walk.inputs(last))
        for product, other in ((first, second), (second, first)):
            with suppress(Mismatch):
                for half, x, step in permutations([*self.inputs(product, "Mul"), other]):
                    with suppress(Mismatch):
                        require(is_near(half, 0.5) and x.dtype == ir.DataType.FLOAT)
                        require(bool(x.fact.shape))  # so that no constant adds an axis
                        form = self._gelu_form(self.beside(step, "Add", 1), x)
                        return self._op.Gelu(x, approximate=form)
        raise Mismatch

    def _gelu_form(self, bend: Expr, x: Expr) -> str:
        with suppress(Mismatch):
            (scaled,) = self.inputs(bend, "Erf")
            with suppress(Mismatch):
                require(self.beside(scaled, "Mul", math.sqrt(0.5)).value is x.value)
                return "none"
            require(self.beside(scaled, "Div", math.sqrt(2)).value is x.value)
            return "none"
        (scaled,) = self.inputs(bend, "Tanh")
        linear, cubic = self.inputs(self.beside(scaled, "Mul", GELU_TANH_SCALE), "Add")
        base = self.beside(self.beside(cubic, "Mul", GELU_TANH_CUBIC), "Pow", 3)
        require(linear.value is base.value is x.value)
        return "tanh"

    def _averaged(self, mean: Expr) -> Expr:
        """What `mean` is the mean of, along the last axis."""
        inputs, attributes = calls.arguments(self._op, self.producer(mean, "ReduceMean"))
        x, axes = (*inputs, None)[:2]
        if x is None or axes is None or x.fact.shape is None:
            raise Mismatch
        require(attributes["keepdims"] and axes.fact.integers in ([-1], [x.rank - 1]))
        return x
