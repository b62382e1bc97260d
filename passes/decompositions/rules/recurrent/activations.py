"""The activations that a recurrent op names."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error


class _Kind(NamedTuple):
    function: Callable[..., Expr]
    defaults: tuple[float, ...] = ()
    """The defaults of alpha and beta, as far as the function takes them.

    These are onnxruntime's: the standard would have ThresholdedRelu start at 1.
    """


_KINDS = {
    "affine": _Kind(lambda op, x, alpha, beta: x * alpha + beta, (0, 0)),
    "elu": _Kind(lambda op, x, alpha: op.Elu(x, alpha=alpha), (1,)),
    "hardsigmoid": _Kind(lambda op, x, a, b: op.HardSigmoid(x, alpha=a, beta=b), (0.2, 0.5)),
    "leakyrelu": _Kind(lambda op, x, alpha: op.LeakyRelu(x, alpha=alpha), (0.01,)),
    "relu": _Kind(lambda op, x: op.Relu(x)),
    "scaledtanh": _Kind(lambda op, x, alpha, beta: op.Tanh(x * beta) * alpha, (0, 0)),
    "sigmoid": _Kind(lambda op, x: op.Sigmoid(x)),
    "softplus": _Kind(lambda op, x: op.Softplus(x)),
    "softsign": _Kind(lambda op, x: op.Softsign(x)),
    "tanh": _Kind(lambda op, x: op.Tanh(x)),
    "thresholdedrelu": _Kind(lambda op, x, alpha: op.ThresholdedRelu(x, alpha=alpha), (0,)),
}


class Gate(NamedTuple):
    """A gate, whose `value` comes from `argument` by elementwise ops, each on its first input."""

    op: Builder
    argument: Expr
    value: Expr


class Activation(NamedTuple):
    op: Builder
    function: Callable[..., Expr]
    settings: Sequence[float]
    clip: float | None

    def __call__(self, x: Expr, clipped: bool = True) -> Gate:
        limit = self.clip if clipped else None
        bounded = x if limit is None or limit < 0 else self.op.Clip(x, -limit, limit)
        return Gate(self.op, x, self.function(self.op, bounded, *self.settings))


def named(
    op: Builder,
    names: Sequence[str],
    alphas: Sequence[float] | None,
    betas: Sequence[float] | None,
    clip: float | None,
) -> Iterator[Activation]:
    """Yields the named activations. Each takes the next alpha and beta, if it uses them."""
    supplies = iter(alphas or ()), iter(betas or ())
    for name in names:
        if name.lower() not in _KINDS:
            raise Error(f"its activation {name!r} is none of the standard's.")
        function, defaults = _KINDS[name.lower()]
        yield Activation(op, function, list(map(next, supplies, defaults)), clip)
