"""Gradients of the classification losses. None builds a one-hot matrix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.passes.gradients.registry import Gradients, Outputs
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.gradients.rules.elementwise import only_where


class _Picks(NamedTuple):
    """What the labels pick. The first three have an axis of size 1 in place of the classes."""

    classes: Expr
    log_probabilities: Expr
    pull: Expr
    """The gradient of each picked log-probability, negated."""
    to_weights: Expr | None


@vjp("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    op: Builder,
    g: Expr,
    y: Expr,
    x: Expr,
    labels: Expr,
    weights: Expr | None = None,
    **settings: Any,
) -> Gradients:
    picks = _pick(op, g, y, x, labels, weights, **settings)
    to_x = op.ScatterElements(idioms.zeros_like(op, x), picks.classes, -picks.pull, axis=1)
    return to_x, None, picks.to_weights


@vjp("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    op: Builder,
    g: Sequence[Expr | None],
    y: Outputs,
    x: Expr,
    labels: Expr,
    weights: Expr | None = None,
    **settings: Any,
) -> Gradients:
    to_loss, to_log = (*g, None)[:2]
    to_loss = idioms.zeros_like(op, y[0]) if to_loss is None else to_loss
    picks = _pick(op, to_loss, y[0], y[1], labels, weights, **settings)
    probabilities = op.Exp(y[1])
    at_labels = (op.Exp(picks.log_probabilities) - 1) * picks.pull
    to_x = op.ScatterElements(probabilities * picks.pull, picks.classes, at_labels, axis=1)
    if to_log is not None:
        to_x += to_log - probabilities * op.ReduceSum(to_log, [1])
    return to_x, None, picks.to_weights


def _pick(
    op: Builder,
    g: Expr,
    loss: Expr,
    log_probabilities: Expr,
    labels: Expr,
    weights: Expr | None,
    *,
    reduction: str,
    ignore_index: int | None,
) -> _Picks:
    classes = op.Unsqueeze(idioms.cast(op, labels, idioms.INT64), [1])
    counts = op.Not(op.Equal(classes, idioms.END if ignore_index is None else ignore_index))
    classes = only_where(op, counts, classes)
    picked = op.GatherElements(log_probabilities, classes, axis=1)
    share = idioms.widened(op, op.Unsqueeze(g, [1]) if reduction == "none" else g)
    weight = op(1, share) if weights is None else op.Gather(idioms.widened(op, weights), classes)
    weight = only_where(op, counts, weight)
    surprise = -idioms.widened(op, picked)
    if reduction == "mean":
        share /= op.ReduceSum(weight)
        surprise -= idioms.widened(op, loss)
    to_weights = None
    if weights is not None:
        each = op.Reshape(idioms.cast(op, only_where(op, counts, share * surprise), g), [-1])
        zeros = idioms.zeros_like(op, weights)
        to_weights = idioms.add_at(op, zeros, op.Reshape(classes, [-1]), each, 0)
    pull = only_where(op, counts, share * weight)  # with no label that counts, `share` is infinite
    return _Picks(classes, picked, idioms.cast(op, pull, g), to_weights)
