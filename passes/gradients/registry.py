"""The table of gradient rules."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from acdc.ir import edits, ops
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.schemas import OpKey

Function = TypeVar("Function", bound=Callable[..., Any])

Gradients = Expr | tuple[Expr | None, ...]
"""One for each input, in order. None is a zero; an input past the end has no known gradient."""


class Rule(NamedTuple):
    function: Callable[..., Any]
    broadcasts: bool


RULES: dict[OpKey, Rule] = {}

PIECEWISE_CONSTANT = {
    *(("", name) for name in ("Bernoulli", "Ceil", "Floor", "Hardmax", "Round", "Sign")),
    ("", "MelWeightMatrix"),
    *(("ai.onnx.ml", name) for name in ("Binarizer", "LabelEncoder", "OneHotEncoder")),
    *(("ai.onnx.ml", f"TreeEnsemble{kind}") for kind in ("", "Classifier", "Regressor")),
}
"""Their gradient is zero wherever it exists."""


def register_gradient(
    *op_names: str, broadcasts: bool = False, replace: bool = False
) -> Callable[[Function], Function]:
    """Decorates `rule(op, g, y, *inputs, **attributes)`, which returns each input's gradient.

    `y` is the output and `g` its gradient; for an op with several outputs both are sequences, with
    None in `g` for a zero. With `broadcasts`, each result is summed back to its input's shape.
    """

    def register(function: Function) -> Function:
        for name in op_names:
            if ops.parse(name) in RULES and not replace:
                raise Error(
                    f"{name} has a gradient rule already. Pass replace=True to override it."
                )
            RULES[ops.parse(name)] = Rule(function, broadcasts)
        return function

    return register


class Outputs:
    """A node's outputs. Asking for an optional one that the node left out switches it on."""

    def __init__(self, op: Builder, node: ir.Node) -> None:
        self._op = op
        self._node = node

    def __len__(self) -> int:
        return len(self._node.outputs)

    def __iter__(self) -> Iterator[Expr]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Expr:
        return self._op(edits.output(self._node, index))
