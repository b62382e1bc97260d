"""Which epoch's weights a run writes, and whether they are better than those that it began with."""

import math
from collections.abc import Callable

from acdc.ir.errors import NoBetterError
from acdc.runtime.training.evaluation import Score
from acdc.runtime.training.history import History

_ROUNDING = 1e-5
_DIVERGED = 1.5
"""On a sample of the training rows, noise alone may raise the loss a little."""
_COLLAPSED = 0.05
"""What is left of the predictions' spread, by itself and beside their size."""
_BATCHES = (2, 32)
_REMEDY = "Nothing was written. Lower --lr, or give --keep-last to write the model all the same."


def judge_by_validation(history: History, keeps_best: bool, keeps_last: bool) -> None:
    """Sets `kept_epoch`, and refuses a model whose validation loss has risen.

    `keeps_best` is false for a resumed run that lacks the best epoch's weights.
    """
    best, first, last = history.best, history.epochs[0], history.epochs[-1]
    if best is None or first.validation_loss is None:
        return
    kept = best if keeps_best else last
    history.kept_epoch = None if kept is last else kept.number
    loss, lowest = kept.validation_loss or 0.0, best.validation_loss or 0.0
    if loss > lowest:
        history.warnings.append(
            f"The validation loss was {lowest:.4g} after epoch {best.number}, and the model has "
            f"{loss:.4g}."
        )
    if not first.number and (kept.validation_accuracy or 0) < (first.validation_accuracy or 0):
        before, after = first.validation_accuracy, kept.validation_accuracy
        history.warnings.append(f"The accuracy fell from {before:.1%} to {after:.1%}.")
    if not first.number and _rose(first.validation_loss, loss, 1 + _ROUNDING):
        finding = (
            f"training made the model worse: its validation loss was {first.validation_loss:.4g}, "
            f"and is {loss:.4g} after epoch {kept.number}{', the best one' * keeps_best}."
        )
        if not keeps_last:
            raise NoBetterError(f"{finding} {_REMEDY}")
        history.warnings.append(finding.capitalize())


def judge_by_training(history: History, scores: Callable[[int], tuple[Score, Score]]) -> None:
    """Refuses a run that diverged. `scores(n)` gives the scores before and after, on n batches."""
    for count in _BATCHES:
        first, last = scores(count)
        history.sample_losses = before, after = first.loss or 0.0, last.loss or 0.0
        if not _rose(before, after, 1 + _ROUNDING):
            return refuse_collapse(first, last)
    finding = f"the loss on the training data rose from {before:.4g} to {after:.4g}."
    if _rose(before, after, _DIVERGED):
        raise NoBetterError(f"the run diverged: {finding} {_REMEDY}")
    history.warnings.append(f"{finding.capitalize()} Lower --lr, and give --validation.")
    return refuse_collapse(first, last)


def refuse_collapse(before: Score, after: Score) -> None:
    """Refuses a model whose predictions have become nearly constant, however low its loss."""
    is_narrower = after.variance < _COLLAPSED**2 * before.variance
    if (
        is_narrower
        and after.variance * before.power <= _COLLAPSED**2 * before.variance * after.power
    ):
        raise NoBetterError(
            f"the run diverged: the model now gives nearly the same for every input. {_REMEDY}"
        )


def _rose(before: float, after: float, factor: float) -> bool:
    """Whether the loss grew by more than `factor` or is not finite. It may be negative."""
    return not math.isfinite(after) or after - before > (factor - 1) * abs(before)
