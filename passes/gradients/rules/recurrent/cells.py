"""The three cells, each as a way from the gradients of its states to those of its operands.

A name that starts with `to_` is a slope: a state's gradient times it gives that of a gate's
argument. Slopes are computed for all steps at once, outside the Loop.
"""

from collections.abc import Sequence
from typing import NamedTuple

from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.passes.decompositions.rules.recurrent.activations import Activation, Gate
from acdc.passes.decompositions.rules.recurrent.cells import (
    Affine,
    gates_reset_after,
    gates_reset_before,
    memory_gates,
    plus,
    split,
)
from acdc.passes.gradients.rules.recurrent.activations import back
from acdc.passes.gradients.rules.recurrent.steps import Steps


def affine_back(affine: Affine, g: Expr) -> tuple[Expr, Expr]:
    """The gradients of the weight and the bias."""
    op, rows = affine.op, affine.op.Flatten(g, axis=2)
    weight = op.Gemm(rows, op.Flatten(affine.x, axis=2), transA=1)
    return weight, op.ReduceSum(rows, [0], keepdims=0)


class Layer(NamedTuple):
    """One direction of the op."""

    steps: Steps
    activations: Sequence[Activation]
    fed: Expr
    """What the input adds to the gates."""
    recalled: Affine
    """What the state before each step adds to them."""
    g_h: Expr
    """The gradient that reaches each step's state from the op's outputs."""


class CellGradients(NamedTuple):
    fed: Expr
    weight: Expr
    bias: Expr
    rest: Sequence[Expr]
    """The gradients of the op's inputs from the initial state on."""


def _join(op: Builder, *gates: Expr) -> Expr:
    return op.Concat(*gates, axis=-1)


def simple(op: Builder, layer: Layer, *absent: None) -> CellGradients:
    steps, (f,), fed, recalled, g_h = layer
    to_argument = back(f(fed + recalled.value()), steps.filled(1))

    def step(dh: Expr, g_h: Expr, to_argument: Expr) -> tuple[Expr, ...]:
        d_argument = (dh + g_h) * to_argument
        return d_argument @ recalled.weight, d_argument

    d_initial, d_argument = steps.backwards(step, 1, g_h, to_argument)
    return CellGradients(d_argument, *affine_back(recalled, d_argument), [d_initial])


def gru_reset_after(op: Builder, layer: Layer, *absent: None) -> CellGradients:
    """The gradients of a GRU with `linear_before_reset`, as PyTorch and cuDNN have it."""
    steps, (f, g), fed, recalled, g_h = layer
    update, reset, new, hn = gates_reset_after(op, f, g, fed, recalled)
    to_update, to_new = back(update, recalled.x - new.value), back(new, 1 - update.value)
    to_reset = back(reset, to_new * hn)
    to_recalled = _join(op, to_update, to_reset, to_new * reset.value)

    def step(dh: Expr, g_h: Expr, update: Expr, to_recalled: Expr) -> tuple[Expr, ...]:
        dh += g_h
        return dh * update + (_join(op, dh, dh, dh) * to_recalled) @ recalled.weight, dh

    d_initial, dh = steps.backwards(step, 1, g_h, update.value, to_recalled)
    d_gates, d_new = (dh * to_update, dh * to_reset), dh * to_new
    d_recalled = _join(op, *d_gates, d_new * reset.value)
    return CellGradients(
        _join(op, *d_gates, d_new), *affine_back(recalled, d_recalled), [d_initial]
    )


def gru_reset_before(op: Builder, layer: Layer, *absent: None) -> CellGradients:
    """The gradients of a GRU whose reset gate comes first, which takes two products a step."""
    steps, (f, g), fed, recalled, g_h = layer
    update, reset, new, parts = gates_reset_before(op, f, g, fed, recalled)
    h, (wz, wr, wn) = recalled.x, (part.weight for part in parts)
    to_gates = _join(op, back(update, h - new.value), back(reset, h))
    to_new, gate_weight = back(new, 1 - update.value), op.Concat(wz, wr, axis=0)

    def step(
        dh: Expr, g_h: Expr, update: Expr, reset: Expr, to_gates: Expr, to_new: Expr
    ) -> tuple[Expr, ...]:
        dh += g_h
        d_kept = (dh * to_new) @ wn
        d_gates = _join(op, dh, d_kept) * to_gates
        return dh * update + d_kept * reset + d_gates @ gate_weight, dh, d_kept

    d_initial, dh, d_kept = steps.backwards(
        step, 1, g_h, update.value, reset.value, to_gates, to_new
    )
    d_parts = (*split(op, _join(op, dh, d_kept) * to_gates, 2), dh * to_new)
    weights, biases = zip(*map(affine_back, parts, d_parts), strict=True)
    d_weight = op.Concat(*weights, axis=0)
    return CellGradients(_join(op, *d_parts), d_weight, _join(op, *biases), [d_initial])


def lstm(
    op: Builder,
    layer: Layer,
    g_c: Expr | None,
    initial_c: Expr | None,
    peepholes: Expr | None,
    *,
    coupled: bool,
) -> CellGradients:
    steps, (f, g, h), fed, recalled, g_h = layer
    zi, zo, zf, zn = split(op, fed + recalled.value(), 4)
    pi, po, pf = [None] * 3 if peepholes is None else split(op, peepholes, 3)

    def gates(c: Expr, zi: Expr, zf: Expr) -> tuple[Gate, Gate, Expr]:
        return memory_gates(f, plus(zi, c, pi), plus(zf, c, pf), coupled)

    def peeping_step(c: Expr, zi: Expr, zf: Expr, new: Expr) -> Expr:
        admit, _, kept = gates(c, zi, zf)
        return c * kept + admit.value * new

    # The op does not return the cell state of each step, so a Loop without products finds it.
    new, start = g(zn), steps.zero_state if initial_c is None else initial_c
    if peepholes is None:
        admit, forget, kept = gates(start, zi, zf)
        c = steps.forwards(
            lambda c, kept, added: c * kept + added, start, kept, admit.value * new.value
        )
        before = steps.delayed(start, c)
    else:
        c = steps.forwards(peeping_step, start, zi, zf, new.value)
        before = steps.delayed(start, c)
        admit, forget, kept = gates(before, zi, zf)
    show, shown = f(plus(zo, c, po)), h(c, clipped=False)

    to_show, to_new = back(show, shown.value), back(new, admit.value)
    to_admit = back(admit, new.value - before if coupled else new.value)
    to_forget = steps.filled(0) if coupled else back(forget, before)
    to_gates = _join(op, to_admit, to_show, to_forget, to_new)
    h_to_c = plus(back(shown, show.value), to_show, po)
    c_to_c = plus(plus(kept, to_admit, pi), to_forget, pf)

    def step(
        dh: Expr, dc: Expr, g_h: Expr, h_to_c: Expr, c_to_c: Expr, to_gates: Expr, *g_c: Expr
    ) -> tuple[Expr, ...]:
        dh += g_h
        dc = sum(g_c, dc + dh * h_to_c)
        return (_join(op, dc, dh, dc, dc) * to_gates) @ recalled.weight, dc * c_to_c, dh, dc

    arriving = [] if g_c is None else [steps.at_the_end(g_c)]
    *d_initial, dh, dc = steps.backwards(step, 2, g_h, h_to_c, c_to_c, to_gates, *arriving)
    d_gates = _join(op, dc, dh, dc, dc) * to_gates
    seen = _join(op, dc * to_admit * before, dh * to_show * c, dc * to_forget * before)
    d_peepholes = op.ReduceSum(seen, [0, 1], keepdims=0)
    return CellGradients(d_gates, *affine_back(recalled, d_gates), [*d_initial, d_peepholes])
