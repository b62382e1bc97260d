"""Converts the nodes that break a limit on values, one by one.

A converted node leaves a border: a node that gives its result in the old form. The next one looks
through that, so in the end borders stand only before what could not be converted.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import onnx_ir as ir

from acdc.ir import functions, opsets, origins, schemas, walk
from acdc.ir.build.builder import Builder, replacing_many, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.effects.dead_code import remove_dead_code
from acdc.ir.errors import Error
from acdc.passes.context import Context
from acdc.passes.legalize.unwanted import Replacer
from acdc.passes.policy import Unwanted, findings


class Conversion(ABC):
    def __init__(self, op: Builder, context: Context) -> None:
        self.op, self.context = op, context
        self.is_probing = False
        """Whether `build` is only asked if the next round will have a way for a node."""

    @abstractmethod
    def concerns(self, node: ir.Node) -> bool:
        """Whether the node takes or gives a value that breaks the limit."""

    @abstractmethod
    def build(self, node: ir.Node) -> Sequence[Expr | None]:
        """What stands for each output. An Error says why there is no way."""

    @abstractmethod
    def commit(self, node: ir.Node) -> None:
        """Called before the results that were built last take the node's place."""


def offences(model: ir.Model, context: Context, *rules: str) -> int:
    return sum(not found.waivers for found in findings(model, Context(context.options), rules))


def convert(
    model: ir.Model, context: Context, rule: str, kind: Callable[[Builder, Context], Conversion]
) -> bool:
    """What has no conversion is decomposed into what has. Returns whether that helped."""
    functions.inline(model)
    before, conversion = offences(model, context, rule), kind(Builder(model), context)
    concerned = {node.op_type for node in walk.nodes(model.graph) if conversion.concerns(node)}
    opsets.require(model, max((schemas.MEANING_CHANGED.get(n, 0) for n in concerned), default=0))
    conversion = kind(op := Builder(model), context)
    is_denied, replacer = Unwanted(context.options, op.shapes), Replacer(op, context)

    def is_stuck(node: ir.Node) -> bool:
        try:
            if conversion.concerns(node):
                conversion.build(node)
        except Error:
            return True
        finally:
            op.take(())
        return False

    stuck: dict[ir.Node, str] = {}
    with replacing_many(op):
        for node in list(walk.nodes(model.graph)):
            if conversion.concerns(node) and not is_denied.is_waived(rule, node):
                op.scope = scope_of(node)
                try:
                    results = conversion.build(node)
                except Error as error:
                    op.take(())
                    stuck[node] = str(error).rstrip(".")
                else:
                    conversion.commit(node)
                    op.replace(node, *results)
    obstacles = context.obstacles[rule] = []
    conversion.is_probing = True
    for node, why in reversed(stuck.items()):  # a body comes before its holder
        try:
            replacer.replace(node, is_denied, is_stuck)
        except Error as error:
            remedy = f" ({error})" if ": pass --" in str(error) else ""
            obstacles.insert(0, f"{origins.blame(node)}: {why}{remedy}")
    remove_dead_code(model, context.effects(model))
    return len(obstacles) < len(stuck) or offences(model, context, rule) < before
