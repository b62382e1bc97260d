"""The optimizer ops of `ai.onnx.preview.training`, which no runtime implements.

Their formulas are the standard's, and differ from PyTorch's. Each takes a rate, a step count, and
then groups of tensors: all weights, all gradients, and all of each slot.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from acdc.ir import functions, opsets, walk
from acdc.ir.build import calls, idioms
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.ops import describe
from acdc.passes.context import Context

_DOMAIN = "ai.onnx.preview.training"
_OPSET = 13

Settings = dict[str, Any]


def _adagrad(
    op: Builder, rate: Expr, t: Expr, x: Expr, g: Expr, slots: Sequence[Expr], s: Settings
) -> list[Expr]:
    squares = slots[0] + g * g
    return [
        x - g * (rate / (1 + t * s["decay_factor"])) / (op.Sqrt(squares) + s["epsilon"]),
        squares,
    ]


def _momentum(
    op: Builder, rate: Expr, t: Expr, x: Expr, g: Expr, slots: Sequence[Expr], s: Settings
) -> list[Expr]:
    if s["mode"] not in ("standard", "nesterov"):
        raise Error(f"Momentum's mode is 'standard' or 'nesterov', not {s['mode']!r}.")
    velocity = slots[0] * s["alpha"] + g * op.Where(t > 0, op(s["beta"], x), 1)
    return [
        x - rate * (g + velocity * s["alpha"] if s["mode"] == "nesterov" else velocity),
        velocity,
    ]


def _adam(
    op: Builder, rate: Expr, t: Expr, x: Expr, g: Expr, slots: Sequence[Expr], s: Settings
) -> list[Expr]:
    alpha, beta = s["alpha"], s["beta"]
    mean, squares = slots[0] * alpha + g * (1 - alpha), slots[1] * beta + g * g * (1 - beta)
    unbiased = rate * op.Sqrt(1 - op.Pow(op(beta, x), t)) / (1 - op.Pow(op(alpha, x), t))
    moved = x - op.Where(t > 0, unbiased, rate) * mean / (op.Sqrt(squares) + s["epsilon"])
    return [idioms.scaled(moved, 1 - s["norm_coefficient_post"]), mean, squares]


_FORMULAS: dict[str, tuple[Callable[..., list[Expr]], int]] = {
    "Adagrad": (_adagrad, 3),
    "Momentum": (_momentum, 3),
    "Adam": (_adam, 4),
}
"""With the number of groups."""


def lower_optimizer_ops(model: ir.Model, context: Context) -> None:
    def is_optimizer(node: ir.Node) -> bool:
        return node.domain == _DOMAIN and node.op_type in _FORMULAS

    functions.inline(model, is_optimizer)
    if _DOMAIN not in model.opset_imports:
        return
    if any(map(is_optimizer, walk.nodes(model.graph))):
        opsets.require(model, _OPSET)
    op = Builder(model)
    for node in list(filter(is_optimizer, walk.nodes(model.graph))):
        op.scope = scope_of(node)
        context.note_replaced(node.op_type)
        op.replace(node, *_results(op, node))
    if not any(node.domain == _DOMAIN for node in walk.nodes(model.graph)):
        del model.opset_imports[_DOMAIN]


def _results(op: Builder, node: ir.Node) -> list[Expr]:
    (formula, groups), (_, settings) = _FORMULAS[node.op_type], calls.arguments(op, node)
    rate, step, *tensors = map(op, walk.inputs(node))
    count, rest = divmod(len(tensors), groups)
    if rest or len(node.outputs) != count * (groups - 1):
        raise Error(f"{describe(node)} needs {groups} inputs and {groups - 1} outputs per weight.")
    updates = []
    for index in range(count):
        x, g, *slots = tensors[index::count]
        scalars = (idioms.cast(op, scalar, x) for scalar in (rate, step))
        updates.append(
            formula(op, *scalars, x, g + x * settings["norm_coefficient"], slots, settings)
        )
    return [value for group in zip(*updates, strict=True) for value in group]
