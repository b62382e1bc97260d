"""Gives each value of a forbidden element type one that is allowed."""

import onnx_ir as ir

from acdc.ir import functions, names, walk
from acdc.ir.build.builder import Builder
from acdc.ir.effects.dead_code import remove_dead_code
from acdc.ir.shapes import Shapes
from acdc.passes.context import Context
from acdc.passes.legalize.conversion import convert, offences
from acdc.passes.legalize.types.borders import retype_boundaries
from acdc.passes.legalize.types.extremes import fit_extremes
from acdc.passes.legalize.types.nodes import Retyping, Stored
from acdc.passes.legalize.types.overflow import GUARDS, refuse_integer_sums
from acdc.passes.legalize.types.stand_ins import StandIns
from acdc.passes.optimize.patterns import Rewriter, is_pinned
from acdc.passes.optimize.simplify import optimize


def refuse_overflow(model: ir.Model, context: Context) -> None:
    """Refuses integer layers whose sums overflow float16, before a repair hides what they were."""
    if context.options.types and _halves(StandIns(context.options)):
        refuse_integer_sums(model)


def _halves(stand_ins: StandIns) -> bool:
    return stand_ins.get(ir.DataType.FLOAT) == ir.DataType.FLOAT16


def _element_types(model: ir.Model) -> set[ir.DataType | None]:
    shapes = Shapes(model)
    return {shapes[v].dtype for graph in walk.graphs(model.graph) for v in walk.values(graph)}


def change_types(model: ir.Model, context: Context) -> bool:
    if not offences(model, context, "element-type"):
        return False
    functions.inline(model)
    stand_ins = StandIns(context.options)
    narrows = any(map(stand_ins.narrows, _element_types(model)))
    if narrows and context.awaits_optimizer:
        optimize(model, context)  # the constants that other repairs built are folded, and judged
    if _halves(stand_ins):
        effects = context.effects(model)
        rewriter = Rewriter(Builder(model), lambda node: is_pinned(node, effects))
        rewriter.apply(GUARDS, walk.nodes(model.graph))
        remove_dead_code(model, effects)
    if narrows:
        fit_extremes(model, context, stand_ins)
    retype_boundaries(model, context, stand_ins)
    names.settle(model)
    stored: Stored = {}
    has_helped = convert(model, context, "element-type", lambda op, c: Retyping(op, c, stored))
    for (old, _), new in stored.items():
        if new.is_initializer() and not old.is_initializer() and old.producer() is None:
            new.name = names.Namer(model.graph.initializers).fresh(walk.name(old))
    return has_helped
