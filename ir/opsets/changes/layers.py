"""How the layers of networks changed."""

from typing import Any

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.ir.opsets.draft import NodeDraft
from acdc.ir.opsets.registry import around, down, refuse_to_raise, up
from acdc.ir.shapes import Fact


@up("Scan")
def _raise_scan(op: Builder, node: ir.Node) -> None:
    """Rewrites the old Scan, which scans each entry of a batch, as a Scan of a Scan."""
    if node.inputs[0] is not None:
        refuse_to_raise(op, node, "takes sequence lengths")
    batched = list(map(op, walk.inputs(node)))
    settings = {name: node.attributes.pop(name).value for name in list(node.attributes)}
    settings["scan_input_directions"] = settings.pop("directions", None)

    def entry(*inputs: Expr) -> tuple[Expr, ...]:
        return op.Scan(*inputs, outputs=len(node.outputs), **settings)

    body = op.body(entry, *(Fact(x.fact.type, x.fact.shape and x.shape[1:]) for x in batched))
    results = op.Scan(*batched, body=body, num_scan_inputs=len(batched), outputs=len(node.outputs))
    op.replace(node, *results)


@up("BatchNormalization", at=9)
def _raise_spatial_batch_norm(op: Builder, node: ir.Node) -> None:
    is_spatial = walk.attribute(node, "spatial", 1)
    node.attributes.pop("spatial", None)
    if is_spatial:
        return
    if any(value.name for value in node.outputs[1:]):
        refuse_to_raise(op, node, "trains with spatial=0")
    x, *parameters = map(op, walk.inputs(node))  # each element of a sample is a channel
    vectors = [op.Reshape(p, [-1]) for p in parameters]
    epsilon = walk.attribute(node, "epsilon")
    flat = op.BatchNormalization(op.Flatten(x, axis=1), *vectors, epsilon=epsilon)
    op.replace(node, op.Reshape(flat, op.Shape(x)))


@up("BatchNormalization", at=14)
def _raise_training_batch_norm(op: Builder, node: ir.Node) -> None:
    if any(value.name for value in node.outputs[1:]):
        refuse_to_raise(op, node, "returns saved statistics")


@up("GroupNormalization")
def _raise_group_norm(op: Builder, node: ir.Node) -> None:
    x, *per_group = map(op, walk.inputs(node))
    groups = walk.attribute(node, "num_groups")
    repeats = op.Gather(op.Shape(x), [1]) / groups
    shape = [groups, repeats]
    per_channel = [op.Reshape(op.Expand(op.Unsqueeze(p, [1]), shape), [-1]) for p in per_group]
    op.insert_before(node, *per_channel)
    for index, expr in enumerate(per_channel, 1):
        node.replace_input_with(index, expr.value)


@down("GroupNormalization")
@down("CausalConvWithState", "LinearAttention", "MeanVarianceNormalization", at=29)
def _lower_redefined(draft: NodeDraft) -> None:
    raise Error(f"the op was defined anew in opset {draft.schema.since}")


@up("Dropout", at=10)
def _raise_dropout(op: Builder, node: ir.Node) -> None:
    if any(map(walk.is_used, node.outputs[1:])):
        refuse_to_raise(op, node, "returns a float mask")
    node.resize_outputs(1)


@down("Dropout", at=12)
def _lower_dropout(draft: NodeDraft) -> None:
    if 2 in draft.inputs and draft.take_constant(2).any():
        raise Error("it is in training mode")
    if any(map(walk.is_used, draft.node.outputs[1:])):
        raise Error("its mask is used, which the old op leaves undefined")
    draft.inputs.pop(1, None)
    draft.drop("seed")


@around("Dropout")
def inference_dropout(
    op: Builder, x: Expr, ratio: Expr | None = None, training: Expr | None = None
) -> Results:
    if training is not None and any(idioms.integers(training, "training mode")):
        raise Error("it is in training mode")
    return x, op.Expand(True, op.Shape(x))


@down("Gemm", at=29)
def _lower_gemm(draft: NodeDraft) -> None:
    if len(draft.sizes()) != 2:
        raise Error("its first input is no matrix")
    if draft.get("beta") == 0:
        draft.inputs.pop(2, None)  # or its infinities would count


@around("Gemm")
def on_rows(op: Builder, a: Expr, b: Expr, c: Expr | None = None, **settings: Any) -> Results:
    left = idioms.swap_axes(op, a, -1, -2) if settings["transA"] and a.rank > 1 else a
    y = idioms.scaled(left @ (op.Transpose(b) if settings["transB"] else b), settings["alpha"])
    return y if c is None or settings["beta"] == 0 else y + idioms.scaled(c, settings["beta"])


@down("Attention", at=24)
def _lower_short_mask(draft: NodeDraft) -> None:
    if 3 in draft.inputs and (4 in draft.inputs or draft.sizes(3)[-1] != draft.sizes(1)[-2]):
        raise Error("its mask may be shorter than its keys")
