"""Replaces the nodes that the policy does not want, by their decompositions."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import onnx_ir as ir

from acdc.ir import functions, names, ops, opsets, schemas, walk
from acdc.ir.build.builder import Builder
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error
from acdc.passes.context import Context
from acdc.passes.decompositions import decompose, qdq
from acdc.passes.decompositions.registry import DECOMPOSITIONS
from acdc.passes.policy import Policy, Unwanted, findings, refusal


def replace_unwanted(model: ir.Model, context: Context) -> bool:
    options = context.options
    if model.opset_imports.get("", 0) > (options.opset_limit or math.inf):
        options = replace(options, target=())  # kernels are judged once the opset is lowered
    found = [f for f in findings(model, Context(options), Unwanted.RULES) if not f.waivers]
    offenders = {f.node for f in found if f.node is not None}
    if not offenders:
        return False
    # A function's body is the decomposition of its calls.
    called = model.functions.keys() & {node.op_identifier() for node in offenders}
    functions.inline(model, offenders.__contains__, also=called)
    for key in {ops.key_of(node) for node in offenders} & DECOMPOSITIONS.keys():
        if not key[0]:
            opsets.require(model, schemas.MEANING_CHANGED.get(key[1], 0))

    op = Builder(model)
    is_denied = Unwanted(options, op.shapes)
    # Replacing one node must not make its neighbours look like a group that the model never had.
    grouped = set(filter(qdq.is_in_group, filter(is_denied, walk.nodes(model.graph))))

    def repair(nodes: Iterable[ir.Node]) -> Iterator[str]:
        for node in list(nodes):
            if reason := is_denied.reason(node):
                name, description = ops.name_of(node), ops.describe(node)
                try:
                    context.report.approximated |= decompose(
                        op,
                        node,
                        is_denied,
                        approximate=options.approximate,
                        break_qdq=options.break_qdq or node not in grouped,
                    )
                    context.note_replaced(name)
                    continue
                except Error as error:
                    is_listed = Policy.of(options).denies(ops.key_of(node))
                    yield f"{description}: {error}" + ("" if is_listed else f" ({reason})")
            for body in walk.bodies(node):
                yield from repair(body)

    if refused := list(repair(model.graph)):
        raise refusal(refused)
    if Policy.of(options).denies(("", "Constant")):
        _constants_to_initializers(model, context)
    return True


def _constants_to_initializers(model: ir.Model, context: Context) -> None:
    names.settle(model)
    for node in [node for node in walk.nodes(model.graph) if ops.key_of(node) == ("", "Constant")]:
        (old,), graph = node.outputs, walk.graph_of(node)
        tensor = stored_tensor(old)
        assert tensor is not None
        new = ir.val(old.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.remove(node)
        graph.register_initializer(new)
        context.note_replaced("Constant")
