"""The formulas of the cells. `fed` is what the input adds to the gates, `recalled` the state."""

from typing import NamedTuple

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.passes.decompositions.rules.recurrent.activations import Activation, Gate


class Affine(NamedTuple):
    """The product `x @ weight.T + bias`, with its operands kept for the gradient."""

    op: Builder
    x: Expr
    weight: Expr
    bias: Expr | None

    def value(self) -> Expr:
        product = self.x @ self.op.Transpose(self.weight)
        return product if self.bias is None else product + self.bias


def split(op: Builder, gates: Expr, count: int, axis: int = -1) -> tuple[Expr, ...]:
    total = idioms.extent(op, gates, axis)
    width = total // count if isinstance(total, int) else total / count
    return op.Split(gates, [width] * count, axis=axis, outputs=count)


def gates_reset_after(
    op: Builder, f: Activation, g: Activation, fed: Expr, recalled: Affine
) -> tuple[Gate, Gate, Gate, Expr]:
    """A GRU's update, reset and new gates, and what the reset gate scales."""
    (xz, xr, xn), (hz, hr, hn) = split(op, fed, 3), split(op, recalled.value(), 3)
    update, reset = f(xz + hz), f(xr + hr)
    new = g(xn + reset.value * hn)
    return update, reset, new, hn


def gates_reset_before(
    op: Builder, f: Activation, g: Activation, fed: Expr, recalled: Affine
) -> tuple[Gate, Gate, Gate, tuple[Affine, Affine, Affine]]:
    """A GRU's three gates where the reset comes before the product, and each gate's product."""
    _, h, weight, bias = recalled
    wz, wr, wn = split(op, weight, 3, axis=0)
    bz, br, bn = [None] * 3 if bias is None else split(op, bias, 3)
    xz, xr, xn = split(op, fed, 3)
    for_update, for_reset = Affine(op, h, wz, bz), Affine(op, h, wr, br)
    update, reset = f(xz + for_update.value()), f(xr + for_reset.value())
    for_new = Affine(op, h * reset.value, wn, bn)
    return update, reset, g(xn + for_new.value()), (for_update, for_reset, for_new)


def plus(total: Expr, factor: Expr, peephole: Expr | None) -> Expr:
    return total if peephole is None else total + factor * peephole


def memory_gates(f: Activation, zi: Expr, zf: Expr, coupled: bool) -> tuple[Gate, Gate, Expr]:
    """An LSTM's input and forget gates, and the share of the cell state that is kept."""
    admit, forget = f(zi), f(zf)
    return admit, forget, 1 - admit.value if coupled else forget.value
