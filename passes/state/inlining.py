"""Inlines the functions that hide effects, so that those that remain are pure."""

import onnx_ir as ir

from acdc.ir import functions, schemas
from acdc.ir.effects.table import is_random, is_training_batch_norm
from acdc.passes.context import Context


def inline_effects(model: ir.Model, context: Context) -> None:
    if not model.functions:
        return
    if schemas.ACDC in model.opset_imports:
        functions.inline(model)  # any function may pass a variable on
        return

    def may_have_effects(node: ir.Node) -> bool:
        if is_random(node) or is_training_batch_norm(node):
            return True
        declared = effects.declaration(node)
        return effects.is_undeclared(node) if declared is None else not declared.pure

    effects = context.effects(model)
    functions.inline(model, may_have_effects)
