"""What the three ops share: directions, lengths, and the product with the input."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import starmap
from typing import Any

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.calls import as_results
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.passes.decompositions.rules.integer_layers import float_lstm_inputs
from acdc.passes.decompositions.rules.recurrent.activations import named
from acdc.passes.decompositions.rules.recurrent.cells import Affine, split
from acdc.passes.decompositions.rules.recurrent.layers import RUNS_IN_REVERSE
from acdc.passes.gradients.registry import Gradients, Outputs
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.gradients.rules.recurrent import cells
from acdc.passes.gradients.rules.recurrent.steps import Steps

Incoming = Sequence[Expr | None]


@vjp("RNN")
def rnn(op: Builder, g: Incoming, y: Outputs, *inputs: Any, **settings: Any) -> Gradients:
    return _layers(op, cells.simple, ["Tanh"], g, y[0], *inputs, **settings)


@vjp("GRU")
def gru(
    op: Builder, g: Incoming, y: Outputs, *inputs: Any, linear_before_reset: int, **settings: Any
) -> Gradients:
    cell = cells.gru_reset_after if linear_before_reset else cells.gru_reset_before
    return _layers(op, cell, ["Sigmoid", "Tanh"], g, y[0], *inputs, **settings)


@vjp("LSTM")
def lstm(
    op: Builder, g: Incoming, y: Outputs, *inputs: Any, input_forget: int, **settings: Any
) -> Gradients:
    cell = partial(cells.lstm, coupled=bool(input_forget))
    return _layers(op, cell, ["Sigmoid", "Tanh", "Tanh"], g, y[0], *inputs, **settings)


@vjp("com.microsoft::DynamicQuantizeLSTM")
def quantized_lstm(
    op: Builder, g: Incoming, y: Outputs, *inputs: Any, **settings: Any
) -> Gradients:
    """The gradient of the float LSTM that the op stands for."""
    to_x, _, _, *others = as_results(
        lstm(op, g, y, *float_lstm_inputs(op, *inputs), layout=0, **settings)
    )
    return to_x, None, None, *others


def _layers(
    op: Builder,
    cell: Callable[..., cells.CellGradients],
    usual_activations: Sequence[str],
    g: Incoming,
    y: Expr,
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
) -> Gradients:
    if layout:
        raise Error("onnxruntime does not run it with layout=1. Transpose its inputs instead.")
    names = activations or [*usual_activations] * 2
    functions = named(op, names, activation_alpha, activation_beta, clip)
    g_y, g_h, g_c = (*g, None, None)[:3]
    wide, width = idioms.widened(op, x), hidden_size or idioms.extent(op, r, 2)

    def one_direction(index: int, reverse: bool) -> list[Expr]:
        def own(tensor: Expr, axis: int = 0) -> Expr:
            return idioms.widened(op, op.Gather(tensor, index, axis=axis))

        def given(tensor: Expr | None) -> Expr | None:
            return None if tensor is None else own(tensor)

        steps = Steps(op, wide, lengths, width, reverse)
        start = steps.zero_state if initial_h is None else own(initial_h)
        wb, rb = (None, None) if b is None else split(op, own(b), 2)
        fed = Affine(op, steps.unpadded(steps.reordered(wide)), own(w), wb)
        recalled = Affine(op, steps.delayed(start, steps.reordered(own(y, 1))), own(r), rb)
        arriving = [] if g_y is None else [steps.unpadded(steps.reordered(own(g_y, 1)))]
        arriving += [] if g_h is None else [steps.at_the_end(own(g_h))]
        layer = cells.Layer(
            steps,
            [next(functions) for _ in usual_activations],
            fed.value(),
            recalled,
            reduce(Expr.__add__, arriving) if arriving else steps.filled(0),
        )
        found = cell(op, layer, *map(given, (g_c, initial_c, peepholes)))
        dw, dwb = cells.affine_back(fed, found.fed)
        db = op.Concat(dwb, found.bias, axis=0)
        return [steps.reordered(found.fed @ fed.weight), dw, found.weight, db, *found.rest]

    def stacked(parts: Sequence[Expr]) -> Expr:
        layers = [op.Unsqueeze(part, [0]) for part in parts]
        return idioms.cast(op, op.Concat(*layers, axis=0) if len(layers) > 1 else layers[0], x)

    directions = enumerate(RUNS_IN_REVERSE[direction])
    dx, *others = zip(*starmap(one_direction, directions), strict=True)
    dw, dr, db, *rest = map(stacked, others)
    return idioms.cast(op, reduce(Expr.__add__, dx), x), dw, dr, db, None, *rest
