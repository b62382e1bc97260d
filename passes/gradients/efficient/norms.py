"""RMS normalization as one op. Its gradient takes a third of the passes, and keeps one value."""

from collections.abc import Callable

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.passes.gradients.registry import Gradients, Outputs
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.optimize.fusion import DIVISIONS
from acdc.passes.optimize.patterns import Pattern


def _pattern(
    square: Callable[[Builder, Expr], Expr], divide: Callable[[Builder, Expr, Expr], Expr]
) -> Pattern:
    def find(op: Builder, x: Expr, epsilon: Expr) -> Expr:
        return divide(op, x, op.Sqrt(op.ReduceMean(square(op, x), [-1]) + epsilon))

    def replace(op: Builder, x: Expr, epsilon: Expr) -> Expr | None:
        number = epsilon.constant
        if x.dtype != ir.DataType.FLOAT or not x.fact.shape or number is None:
            return None
        is_usual = number.shape in ((), (1,)) and number.item() > 0
        return op["acdc::Normalize"](x, epsilon, outputs=2)[0] if is_usual else None

    return Pattern(find, replace, tolerance=0)


PATTERNS = [
    _pattern(square, divide)
    for square in (lambda op, x: op.Pow(x, 2), lambda op, x: x * x)
    for divide in DIVISIONS
]


def expanded(op: Builder, node: ir.Node) -> list[Expr]:
    x, epsilon = map(op, walk.inputs(node))
    root = op.Sqrt(op.ReduceMean(x * x, [-1]) + epsilon)
    return [x / root, root]


@vjp("acdc::Normalize")
def normalize(op: Builder, g: list[Expr], y: Outputs, *inputs: Expr) -> Gradients:
    unit, root = y
    return (g[0] - unit * op.ReduceMean(g[0] * unit, [-1])) / root
