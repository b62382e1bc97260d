"""Interpolation filters: the weight of a sample, by its distance from the point asked for."""

from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr


def triangle(op: Builder, distance: Expr) -> Expr:
    return op.Max(1 - op.Abs(distance), 0)


def cubic(op: Builder, distance: Expr, a: float) -> Expr:
    """Keys' cubic convolution, whose slope at distance 1 is `a`."""
    d = op.Min(op.Abs(distance), 2)
    near = (d * (a + 2) - (a + 3)) * d * d + 1
    far = (d - 1) * (d - 2) * (d - 2) * a
    return op.Where(d < 1, near, far)
