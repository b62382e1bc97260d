"""The gradient of Det is the matrix of cofactors, which a singular matrix has too."""

import numpy as np
import onnx_ir as ir

from acdc.ir.build import idioms, regions
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.passes.gradients.registry import Gradients
from acdc.passes.gradients.registry import register_gradient as vjp

_SMALL = range(2, 7)
"""The sizes for which the determinants of all minors cost less than a loop."""


@vjp("Det")
def det(op: Builder, g: Expr, y: Expr, x: Expr) -> Gradients:
    n = idioms.extent(op, x, -1)
    stack = idioms.reshape(op, x, [idioms.as_extent(op, op.Size(y)), n, n])
    if isinstance(n, int) and n in _SMALL:
        cofactors = _by_minors(op, stack, n)
    else:
        cofactors = _by_elimination(op, idioms.cast(op, stack, ir.DataType.DOUBLE), n)
    return op.Unsqueeze(g, [-2, -1]) * idioms.reshape_like(op, idioms.cast(op, cofactors, x), x)


def _by_minors(op: Builder, x: Expr, n: int) -> Expr:
    others = np.array([np.delete(np.arange(n), index) for index in range(n)])
    minors = op.Gather(op.Gather(x, others, axis=2), others, axis=1)
    signs = (-1.0) ** np.add.outer(range(n), range(n))
    return op.Det(op.Transpose(minors, perm=[0, 1, 3, 2, 4])) * signs


def _by_elimination(op: Builder, x: Expr, n: idioms.Extent) -> Expr:
    """The cofactors, by Bareiss's elimination, which ends with the adjugate.

    A step divides only by the pivot before its own. With the largest pivots first, that is zero
    only where the rank is below n - 1, and all cofactors are zero.
    """
    numbers = idioms.element_numbers(op, op([1, n, n]))

    def step(_: Expr, left: Expr, right: Expr, pivots: Expr, previous: Expr) -> list[Expr]:
        is_free = op.ReduceSum(pivots, [1]) + op.ReduceSum(pivots, [2]) < 1
        best = op.ArgMax(op.Flatten(op.Where(is_free, op.Abs(left), -1)), axis=1)
        chosen = idioms.cast(op, op.Equal(numbers, op.Unsqueeze(best, [2])), x)
        in_row, in_column = op.ReduceSum(chosen, [2]), op.ReduceSum(chosen, [1])
        column = op.ReduceSum(left * in_column, [2])
        pivot = op.ReduceSum(column * in_row, [1])

        def eliminated(m: Expr) -> Expr:
            row = op.ReduceSum(m * in_row, [1])
            return op.Where(in_row > 0, m, (pivot * m - column * row) / previous)

        divisor = op.Where(op.Equal(pivot, 0), 1, pivot)
        return [eliminated(left), eliminated(right), pivots + chosen, divisor]

    index = idioms.positions(op, n)
    identity = idioms.cast(op, op.Equal(op.Unsqueeze(index, [1]), index), x)
    ones = idioms.filled(op, [idioms.extent(op, x, 0), 1, 1], 1, x)
    initial = [x, idioms.expand_like(op, identity, x), idioms.zeros_like(op, x), ones]
    _, right, pivots, _ = regions.repeat(op, op.Size(index), step, initial)
    sign = op.Det(idioms.cast(op, pivots, ir.DataType.FLOAT))  # the only type that has a kernel
    unsigned = idioms.swap_axes(op, right, 1, 2) @ pivots
    # Where all cofactors vanish, the steps lose their derivative. This zero makes it NaN instead.
    size = op.ReduceL1(unsigned, [1, 2])
    singularity = idioms.cast(op, op.Equal(size, 0), x) * op.Exp(op.Log(size))
    return (unsigned + singularity) * op.Unsqueeze(idioms.cast(op, sign, x), [1, 2])
