"""Brings a model to the opset that was asked for.

Raising comes first, so that the other passes build for the new opset. Lowering comes after those
that add ops. It decomposes at the model's own opset, since that says what each node means, and only
then converts what is left.
"""

from collections.abc import Callable
from dataclasses import replace

import onnx
import onnx_ir as ir

from acdc.ir import functions, marks, ops, opsets, origins, verifier, walk
from acdc.ir.build.builder import Builder
from acdc.ir.effects.dead_code import remove_dead_code
from acdc.ir.errors import Error
from acdc.ir.opsets import NodeDraft, older_draft
from acdc.ir.opsets.ranges import make_range_limits_scalars
from acdc.ir.shapes import Shapes
from acdc.passes import targets
from acdc.passes.context import Context
from acdc.passes.decompositions import decompose, qdq
from acdc.passes.decompositions.registry import Decomposition
from acdc.passes.gradients import wants_gradients
from acdc.passes.lowering import tokens
from acdc.passes.policy import Unwanted
from acdc.passes.policy.kernels import missing_kernel

_GRADIENTS_SINCE = 13
_AROUND = {("", op_type): [Decomposition(rule)] for op_type, rule in opsets.AROUND.items()}
_STAY_IN_GROUP = ("Reshape", "Resize")
"""The ops that are only given other settings when lowered, so a QDQ group stays whole."""


def raise_opset(model: ir.Model, context: Context) -> None:
    limit, target = context.options.opset_limit, context.options.opset
    if limit is not None and limit < _GRADIENTS_SINCE and wants_gradients(model, context):
        raise Error(f"gradients need opset {_GRADIENTS_SINCE}, not {limit}. Ask for a later one.")
    if target is None or model.opset_imports.get("", 0) >= target:
        return
    opsets.require(model, target)
    try:
        verifier.verify_types(model)  # a few ops have lost types
    except Error as error:
        raise Error(f"in opset {target}, {error} Ask for an earlier opset.") from None


def is_asked_for(model: ir.Model, context: Context) -> bool:
    """Whether the model's opset is to be set or lowered."""
    target = context.options.opset_limit
    return target is not None and (context.options.opset is not None or _latest(model) > target)


def lower_opset(model: ir.Model, context: Context) -> bool:
    target = context.options.opset_limit
    if target is None or _latest(model) <= target:
        return False
    if _latest(model) > onnx.defs.onnx_opset_version():
        raise Error(f"the installed onnx does not know opset {_latest(model)}. Upgrade onnx.")
    opsets.check_target(target)
    functions.inline(model)
    _lower(model, context, target)
    return True


def check_opset(model: ir.Model, context: Context) -> None:
    """Raises if the final model, with the ops that later passes added, is past the opset."""
    target, final = context.options.opset_limit, _latest(model)
    if target is None:
        return
    if final > target:
        has_tokens = final == tokens.OPSET and any(map(marks.role, walk.nodes(model.graph)))
        cause = "control edges need" if has_tokens else "a pass after `opset` added ops that need"
        raise Error(f"{cause} opset {final}, not {target}. Ask for a later one.")
    if context.options.opset is not None:
        _warn_of_onnxruntime(model, context)


def _latest(model: ir.Model) -> int:
    imports = [model.opset_imports, *(f.opset_imports for f in model.functions.values())]
    return max(versions.get("", 0) for versions in imports)


def _lower(model: ir.Model, context: Context, target: int) -> None:
    op = Builder(model)
    is_denied = Unwanted(replace(context.options, runtimes=()), op.shapes)
    # Each node is judged once, while all is still known about the values that it was made for.
    verdicts: dict[ir.Node, NodeDraft | Error | None] = {}

    def obstacle(node: ir.Node) -> Error | None:
        if node not in verdicts:
            try:
                verdicts[node] = older_draft(node, op.shapes, target)
            except Error as error:
                verdicts[node] = error
        return verdict if isinstance(verdict := verdicts[node], Error) else None

    def is_unwanted(node: ir.Node) -> bool:
        return is_denied(node) or obstacle(node) is not None

    findings = _decompose_all(op, context, obstacle, is_unwanted)
    if any(isinstance(verdict, Error) for verdict in verdicts.values()):
        make_range_limits_scalars(model)
    # A replacement can leave an Identity behind, which no search has seen.
    left = [] if findings else filter(obstacle, walk.nodes(model.graph))
    if findings := findings + [f"{origins.blame(node)}: {obstacle(node)}" for node in left]:
        raise Error(
            "\n  ".join([f"opset {target} cannot express:", *findings])
            + "\nAsk for a later opset, or add a decomposition (acdc.register_decomposition)."
        )
    present, model.opset_imports[""] = model.opset_imports.get("", target), target
    for node in [node for node in walk.nodes(model.graph) if not node.domain]:
        if isinstance(draft := verdicts[node], NodeDraft):
            draft.apply(op)
        node.version = min(node.version or present, target)
    opsets.harmonize(model)
    if any(verdicts.values()):
        remove_dead_code(model, context.effects(model))  # the inputs that became attributes


def _decompose_all(
    op: Builder,
    context: Context,
    obstacle: Callable[[ir.Node], Error | None],
    is_unwanted: Callable[[ir.Node], bool],
) -> list[str]:
    """Decomposes the nodes that are too new. Returns what is wrong with each that has to stay."""
    findings, options = [], context.options
    too_new = list(filter(obstacle, walk.nodes(op.model.graph)))
    grouped = {n for n in too_new if n.op_type not in _STAY_IN_GROUP and qdq.is_in_group(n)}
    # Backwards: a body comes before its holder, and each node still sees its original inputs.
    for node in reversed(too_new):
        name, finding = ops.name_of(node), f"{origins.blame(node)}: {obstacle(node)}"
        try:
            context.report.approximated |= decompose(
                op,
                node,
                is_unwanted,
                approximate=options.approximate,
                break_qdq=options.break_qdq or node not in grouped,
                preferred=lambda node: _AROUND.get(ops.key_of(node), ()),
            )
            context.note_replaced(name)
        except Error as error:
            findings.append(f"{finding} ({error})")
    return findings[::-1]


def _warn_of_onnxruntime(model: ir.Model, context: Context) -> None:
    """Warns if onnxruntime, which lags behind the standard, could not run the model."""
    table, shapes = targets.stock(), Shapes(model)
    if _latest(model) > table.max_opset:
        context.warn(f"onnxruntime {table.version} refuses an opset past {table.max_opset}.")
        return
    for node in walk.nodes(model.graph):
        if not node.domain and (lack := missing_kernel(table, node, shapes)):
            context.warn(f"{lack}. Try another opset, or --target cpu.")
