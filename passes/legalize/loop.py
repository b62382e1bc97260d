"""Applies repairs in turn, until none has work left. What one builds, another may have to mend."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from acdc.ir import functions, opsets, walk
from acdc.ir.shapes import infer_anew, without_sharing
from acdc.passes.context import Context
from acdc.passes.legalize import declarations
from acdc.passes.legalize.conversion import offences
from acdc.passes.legalize.input_casts import leave_casts_to_the_caller
from acdc.passes.legalize.ir_version import lower_ir_version
from acdc.passes.legalize.patterns import rewrite_patterns
from acdc.passes.legalize.ranks import lower_ranks
from acdc.passes.legalize.requantize import requantize
from acdc.passes.legalize.types import change_types, refuse_overflow
from acdc.passes.legalize.types.extremes import fit_masks
from acdc.passes.legalize.unwanted import replace_avoided, replace_unwanted
from acdc.passes.legalize.versions import is_asked_for, lower_opset
from acdc.passes.optimize.simplify import optimize
from acdc.passes.policy import Unwanted, refusal

Repair = Callable[[ir.Model, Context], bool]
"""A repair returns whether it found work, and explains in `context.obstacles` what it left."""

_ROUNDS = 12
"""The most rounds, for repairs that undo each other. The final check names what is left."""
_GROWING_ROUNDS, _GROWTH = 3, 1.25
"""After this many rounds, the repairs stop if a round multiplies the nodes by this much."""


def _clean_up(model: ir.Model, context: Context) -> bool:
    """Optimizes if a rule is broken, since much that breaks one is constant or does nothing."""
    options = context.options
    if offences(model, context, "dynamic-shape", "rank", "element-type"):
        functions.inline(model)
    elif not context.obstacles.get("denied-op"):
        has_limits = options.max_rank is not None or options.types
        if not context.awaits_optimizer or not (
            has_limits or offences(model, context, *Unwanted.RULES)
        ):
            return False
    return optimize(model, context)


_REPAIRS: tuple[Repair, ...] = (
    _clean_up,
    fit_masks,
    rewrite_patterns,
    requantize,
    replace_unwanted,
    leave_casts_to_the_caller,
    replace_avoided,
    lower_ranks,
    change_types,
)


def denylist(model: ir.Model, context: Context) -> None:
    """Repairs the model for the policy at its own opset, which says what each node means."""
    refuse_overflow(model, context)
    _repair(model, context, _REPAIRS)
    if not is_asked_for(model, context):  # else another opset may open a way
        _refuse_the_rest(context)


def opset(model: ir.Model, context: Context) -> None:
    if is_converted := is_asked_for(model, context):
        _repair(model, context, (lower_opset, *_REPAIRS))
        _refuse_the_rest(context)
    if (limit := context.options.opset_limit) is not None:
        lower_ir_version(model, None if is_converted else limit)
        declarations.import_the_standard_first(model)
        if context.options.runtimes:
            declarations.unname_anonymous_sizes(model)


def _repair(model: ir.Model, context: Context, repairs: Sequence[Repair]) -> None:
    with without_sharing(model):
        is_changed = _repair_in_rounds(model, context, repairs)
    if is_changed:
        infer_anew(model)


def _repair_in_rounds(model: ir.Model, context: Context, repairs: Sequence[Repair]) -> bool:
    idle = size = 0
    is_changed = False
    for number in range(_ROUNDS):
        if number:
            before, size = size, sum(1 for _ in walk.nodes(model.graph))
            if number > _GROWING_ROUNDS and size > before * _GROWTH:
                return is_changed
        for repair in repairs:
            if repair(model, context):
                opsets.harmonize(model)
                context.is_edited, context.awaits_optimizer = True, repair is not _clean_up
                idle, is_changed = 0, True
            elif (idle := idle + 1) == len(repairs):
                return is_changed
    return is_changed


def _refuse_the_rest(context: Context) -> None:
    if refused := context.obstacles.get("denied-op"):
        raise refusal(refused, context.stuck)
