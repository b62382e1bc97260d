"""What the three ops share: directions, lengths, layouts and the Loop."""

from collections.abc import Callable, Sequence
from typing import Any

from acdc.ir.build import idioms, regions
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.shapes import Fact
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.control_flow import trip_count
from acdc.passes.decompositions.rules.recurrent import cells
from acdc.passes.decompositions.rules.recurrent.activations import Activation, named
from acdc.passes.decompositions.rules.recurrent.cells import Affine, plus, split

RUNS_IN_REVERSE = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

Cell = Callable[..., list[Expr]]
"""Computes the next states from the activations, `fed`, `recalled`, peepholes and cell state."""


@decomposition("RNN")
def rnn(op: Builder, *inputs: Any, **settings: Any) -> Results:
    def cell(functions: Sequence[Activation], fed: Expr, recalled: Affine, _: None) -> list[Expr]:
        return [functions[0](fed + recalled.value()).value]

    return _layers(op, cell, ["Tanh"], 1, *inputs, **settings)


@decomposition("GRU")
def gru(op: Builder, *inputs: Any, linear_before_reset: int, **settings: Any) -> Results:
    gates = cells.gates_reset_after if linear_before_reset else cells.gates_reset_before

    def cell(functions: Sequence[Activation], fed: Expr, recalled: Affine, _: None) -> list[Expr]:
        update, _reset, new, _products = gates(op, functions[0], functions[1], fed, recalled)
        return [(1 - update.value) * new.value + update.value * recalled.x]

    return _layers(op, cell, ["Sigmoid", "Tanh"], 1, *inputs, **settings)


@decomposition("LSTM")
def lstm(op: Builder, *inputs: Any, input_forget: int, **settings: Any) -> Results:
    def cell(
        functions: Sequence[Activation], fed: Expr, recalled: Affine, p: Expr | None, c: Expr
    ) -> list[Expr]:
        (f, g, h), (zi, zo, zf, zn) = functions, split(op, fed + recalled.value(), 4)
        pi, po, pf = [None] * 3 if p is None else split(op, p, 3)
        admit, _, kept = cells.memory_gates(f, plus(zi, c, pi), plus(zf, c, pf), bool(input_forget))
        c = c * kept + admit.value * g(zn).value
        return [f(plus(zo, c, po)).value * h(c, clipped=False).value, c]

    return _layers(op, cell, ["Sigmoid", "Tanh", "Tanh"], 2, *inputs, **settings)


def _layers(
    op: Builder,
    cell: Cell,
    usual_activations: Sequence[str],
    state_count: int,
    x: Expr,
    w: Expr,
    r: Expr,
    b: Expr | None = None,
    lengths: Expr | None = None,
    initial_h: Expr | None = None,
    initial_c: Expr | None = None,
    peepholes: Expr | None = None,
    *,
    activations: Sequence[str] | None,
    activation_alpha: Sequence[float] | None,
    activation_beta: Sequence[float] | None,
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    layout: int,
) -> Results:
    names = activations or [*usual_activations] * 2
    supply = named(op, names, activation_alpha, activation_beta, clip)
    wide = idioms.widened(op, op.Transpose(x, perm=[1, 0, 2]) if layout else x)
    count, batch = idioms.extent(op, wide, 0), idioms.extent(op, wide, 1)
    width = hidden_size or idioms.extent(op, r, 2)
    zeros = idioms.filled(op, [batch, width], 0, wide)
    ends = None if lengths is None else op.Unsqueeze(idioms.cast(op, lengths, idioms.INT64), [1])

    def one_direction(index: int, reverse: bool) -> list[Expr]:
        def own(tensor: Expr, axis: int = 0) -> Expr:
            return idioms.widened(op, op.Gather(tensor, index, axis=axis))

        functions = [next(supply) for _ in usual_activations]
        wb, rb = (None, None) if b is None else split(op, own(b), 2)
        fed, weight = Affine(op, wide, own(w), wb).value(), own(r)
        p, trips = None if peepholes is None else own(peepholes), trip_count(op, wide, 0)
        last = op(trips) - 1

        def step(i: Expr, *states: Expr) -> list[Expr]:
            t, (h, *c) = last - i if reverse else i, states
            new = cell(functions, op.Gather(fed, t), Affine(op, h, weight, rb), p, *c)
            if ends is None:
                return [*new, new[0]]
            held = (op.Where(t < ends, *pair) for pair in zip(new, states, strict=True))
            return [*held, op.Where(t < ends, new[0], 0)]

        starts = [zeros if s is None else own(s, layout) for s in (initial_h, initial_c)]
        like = [Fact(zeros.fact.type, zeros.fact.shape)] * state_count
        *finals, y = regions.repeat(op, trips, step, starts[:state_count], like)
        y = idioms.reshape(op, y, [count, batch, width])  # without steps, the Loop cannot tell
        if ends is not None:  # onnxruntime gives zeros for an entry without steps
            finals = [op.Where(ends > 0, final, 0) for final in finals]
        return [idioms.flip(op, y, 0) if reverse else y, *finals]

    def stacked(parts: Sequence[Expr], axis: int) -> Expr:
        layers = [op.Unsqueeze(part, [axis]) for part in parts]
        return idioms.cast(op, op.Concat(*layers, axis=axis) if len(layers) > 1 else layers[0], x)

    runs = [one_direction(*pair) for pair in enumerate(RUNS_IN_REVERSE[direction])]
    sequences, *finals = zip(*runs, strict=True)
    y = stacked(sequences, 1)
    y = op.Transpose(y, perm=[2, 0, 1, 3]) if layout else y
    return y, *(stacked(states, layout) for states in finals)
