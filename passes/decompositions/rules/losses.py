"""The losses. What an ignored target points at never enters a sum, so it may be infinite."""

from typing import Any

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.passes.decompositions.registry import register_decomposition as decomposition


@decomposition("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    op: Builder,
    log_probabilities: Expr,
    target: Expr,
    weights: Expr | None = None,
    *,
    ignore_index: int | None,
    reduction: str,
) -> Expr:
    wide, classes = idioms.widened(op, log_probabilities), idioms.cast(op, target, idioms.INT64)
    is_ignored = None if ignore_index is None else op.Equal(classes, ignore_index)

    def counted(x: Expr) -> Expr:
        return x if is_ignored is None else op.Where(is_ignored, 0, x)

    classes = counted(classes)
    losses = -op.Squeeze(op.GatherElements(wide, op.Unsqueeze(classes, [1]), axis=1), [1])
    if weights is None:
        shares = idioms.filled(op, idioms.shape_of(op, classes), 1, wide)
    else:
        shares = op.Gather(idioms.widened(op, weights), classes)
        losses *= shares
    losses = counted(losses)
    if reduction != "none":
        losses = op.ReduceSum(losses, keepdims=0)
    if reduction == "mean":
        losses /= op.ReduceSum(counted(shares), keepdims=0)
    return idioms.cast(op, losses, log_probabilities)


@decomposition("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(op: Builder, scores: Expr, *labels: Expr, **settings: Any) -> Results:
    log_probabilities = op.LogSoftmax(scores, axis=1)
    return negative_log_likelihood(op, log_probabilities, *labels, **settings), log_probabilities
