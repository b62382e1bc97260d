"""Lowers the gradients that a traced program asks for, each where it stands.

Variables are not data flow yet. So the gradient for one is the sum over its reads, and does not go
back through a write: a second training step does not differentiate the first one's update.
"""

import onnx_ir as ir

from acdc.ir import ops, walk
from acdc.ir.build import idioms
from acdc.ir.errors import Error, some
from acdc.ir.schemas import ACDC, CUSTOM_GRADIENT, GRADIENT
from acdc.passes.context import Context
from acdc.passes.gradients import containers
from acdc.passes.gradients.problem import Problem


def is_traced_with_gradients(model: ir.Model) -> bool:
    keys = map(ops.key_of, walk.nodes(model.graph))
    return ACDC in model.opset_imports and any(key in (GRADIENT, CUSTOM_GRADIENT) for key in keys)


def lower_traced_gradients(model: ir.Model, context: Context) -> None:
    """Lowers them in program order, so that a later gradient can differentiate an earlier one."""
    while node := next((n for n in walk.nodes(model.graph) if ops.key_of(n) == GRADIENT), None):
        _lower(model, context, node)
        context.note_replaced("Gradient")


def _lower(model: ir.Model, context: Context, node: ir.Node) -> None:
    count = (len(node.inputs) - len(node.outputs)) // 2
    given = walk.inputs(node)
    problem = Problem(model, context, given[:count], given[-len(node.outputs) :], body=node.graph)
    op, upstream = problem.op, problem.path.flow.upstream(problem.targets)
    unused = [walk.name(source) for source in problem.sources if source not in upstream]
    if unused and not walk.attribute(node, "allow_unused"):
        raise Error(
            f"the target of {ops.describe(node)} does not depend on {some(unused)}. "
            "Pass allow_unused=True to get zeros."
        )
    seeds = [
        containers.ones(op, op(y)) if seed is None else idioms.reshape_like(op, op(seed), op(y))
        for y, seed in zip(problem.targets, node.inputs[count:], strict=False)
    ]
    found = zip(problem.pull_back(seeds), problem.sources, strict=True)
    op.replace(node, *(containers.zeros(op, op(x)) if g is None else g for g, x in found))
