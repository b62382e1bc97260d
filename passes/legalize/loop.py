"""Applies repairs in turn, until none has work left. What one builds, another may have to mend."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from acdc.ir import opsets
from acdc.passes.context import Context
from acdc.passes.legalize.ir_version import lower_ir_version
from acdc.passes.legalize.unwanted import replace_unwanted
from acdc.passes.legalize.versions import is_asked_for, lower_opset

Repair = Callable[[ir.Model, Context], bool]
"""Returns whether it found work."""

_REPAIRS: tuple[Repair, ...] = (replace_unwanted,)
_ROUNDS = 8
"""Repairs that undo each other stop here, and the final check names what is left."""


def denylist(model: ir.Model, context: Context) -> None:
    """At the model's own opset, which says what each node means."""
    _repair(model, context, _REPAIRS)


def opset(model: ir.Model, context: Context) -> None:
    if is_asked_for(model, context):
        _repair(model, context, (lower_opset, *_REPAIRS))
        lower_ir_version(model)


def _repair(model: ir.Model, context: Context, repairs: Sequence[Repair]) -> None:
    idle = 0
    for repair in [*repairs] * _ROUNDS:
        if repair(model, context):
            opsets.harmonize(model)
            idle = 0
        if (idle := idle + 1) == len(repairs):  # a repair leaves no work for itself
            return
