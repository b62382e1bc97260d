"""Recognising a formula in a graph, by walking up from its result."""

import math
from collections.abc import Container

import onnx_ir as ir

from acdc.ir import edges, walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.ops import key_of


class Mismatch(Exception):
    pass


class Match:
    """No match reaches through a `pinned` value, or through a node with a control edge."""

    def __init__(self, op: Builder, pinned: Container[ir.Value]) -> None:
        self._op = op
        self._pinned = pinned

    def beside(self, result: Expr, op_type: str, constant: float) -> Expr:
        """The operand that is not the constant."""
        left, right = self.inputs(result, op_type)
        if is_near(right, constant):
            return left
        require(op_type in ("Add", "Mul") and is_near(left, constant))
        return right

    def producer(self, result: Expr, op_type: str) -> ir.Node:
        node = result.value.producer()
        if node is None or key_of(node) != ("", op_type):
            raise Mismatch
        require(result.value not in self._pinned and not edges.has_edges(node))
        return node

    def inputs(self, result: Expr, op_type: str) -> list[Expr]:
        return [self._op(value) for value in walk.inputs(self.producer(result, op_type))]


def require(condition: bool) -> None:
    if not condition:
        raise Mismatch


def is_near(x: Expr, number: float) -> bool:
    is_scalar = x.constant is not None and x.constant.shape in ((), (1,))
    return is_scalar and math.isclose(scalar(x), number, rel_tol=1e-6)


def scalar(x: Expr) -> float:
    if x.constant is None or x.constant.shape not in ((), (1,)):
        raise Mismatch
    return float(x.constant.item())
