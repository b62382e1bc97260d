"""Cleans up after the passes that add and remove ops. Effects are neither merged nor dropped."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from acdc.ir import edits, interface, walk
from acdc.ir.build.builder import Builder
from acdc.ir.effects.dead_code import remove_dead_code
from acdc.ir.shapes import share_facts
from acdc.ir.variables import is_identity
from acdc.passes.context import Context
from acdc.passes.optimize import constants, peepholes
from acdc.passes.optimize.common_subexpressions import merge_common_subexpressions
from acdc.passes.optimize.folding import fold
from acdc.passes.optimize.loops import capture_invariants
from acdc.passes.optimize.patterns import Rewriter, is_pinned
from acdc.passes.optimize.sizes import share_sizes
from acdc.passes.policy import Policy, Unwanted

_ROUNDS = 32
"""The most rounds of the optimizer. Real models are done after three or four."""


def simplify(model: ir.Model, context: Context) -> None:
    """Optimizes or tidies the model, unless no pass edited it and nothing asks for that."""
    if context.awaits_optimizer:
        optimize(model, context)
    elif context.is_edited:
        tidy(model, context)


def optimize(model: ir.Model, context: Context) -> bool:
    """Optimizes to a fixed point, adding no denied node. Returns whether the model changed."""
    size = _size(model)
    share_facts(model, False)  # each round may prove more than the last
    changed = constants.lift(model, context.effects(model), finds_weights=True)
    for _ in range(_ROUNDS):
        if not _round(model, context):
            break
        changed = True
    changed |= _size(model) != size
    context.awaits_optimizer = False
    context.is_edited |= changed
    return changed


def _size(model: ir.Model) -> int:
    return sum(len(graph) + len(graph.initializers) for graph in walk.graphs(model.graph))


def _round(model: ir.Model, context: Context) -> bool:
    effects = context.effects(model)
    remove_dead_code(model, effects)
    changed = capture_invariants(model, partial(is_pinned, effects=effects))
    op = Builder(model)
    op.shapes.learn_forced_sizes()
    is_denied = Unwanted(context.options, op.shapes)

    def pinned(node: ir.Node) -> bool:
        return is_pinned(node, effects) or _shapes_a_stack(op, node)

    def is_unwanted(node: ir.Node) -> bool:
        is_later = not node.domain and (node.version or 0) > op.opset
        return (is_later and node.op_type != "Constant") or is_denied(node)

    # Duplicates go before folding, which would store a weight for each step of an unrolled loop.
    changed |= constants.merge_equal(model.graph, effects, {})
    for graph in walk.graphs(model.graph):
        changed |= merge_common_subexpressions(graph, pinned)
    rewriter = Rewriter(op, pinned, is_unwanted)
    changed |= fold(op, pinned, context)
    changed |= share_sizes(rewriter, is_thorough=True)
    changed |= rewriter.apply(peepholes.chosen(context.options), walk.nodes(model.graph)) > 0
    remove_dead_code(model, effects)
    constants.lift(model, effects)
    return changed


def _shapes_a_stack(op: Builder, node: ir.Node) -> bool:
    """Whether a node reshapes a Loop's stack, whose open sizes are 0 after no iteration."""
    maker = walk.inputs(node)[0].producer() if node.op_type == "Reshape" else None
    is_stack = maker is not None and maker.op_type == "Loop"
    return is_stack and op(node.inputs[0]).fact.static_shape is None


def tidy(model: ir.Model, context: Context) -> None:
    """Quickly cleans up after gradients: dead code, common subexpressions and repeated sizes."""
    effects = context.effects(model)
    pinned = partial(is_pinned, effects=effects)
    remove_dead_code(model, effects)
    if not Policy(context.options).own.objection(("", "Constant")):
        op = Builder(model)
        op.shapes.learn_forced_sizes()
        share_sizes(Rewriter(op, pinned), is_thorough=False)
    for graph in walk.graphs(model.graph):
        merge_common_subexpressions(graph, pinned)
    _skip_final_copies(model, pinned)
    remove_dead_code(model, effects)


def _skip_final_copies(model: ir.Model, pinned: Callable[[ir.Node], bool]) -> None:
    """Removes each Identity before a state's output, for which onnxruntime would copy."""
    copies = []
    for _, output in interface.state_pairs(model):
        while (node := output.producer()) and is_identity(node) and not pinned(node):
            (source,) = walk.inputs(node)
            if source.producer() is None or source.is_graph_output():
                break
            edits.succeed(output, source)
            edits.detach(node)
            copies.append(node)
            output = source
    edits.remove(copies)
