"""Which epoch's weights a run writes, and whether they are better than those that it began with."""

import math
from collections.abc import Callable

from acdc.ir.errors import NoBetterError
from acdc.runtime.training.history import History

_ROUNDING = 1e-5
_DIVERGED = 1.5
"""On a sample of the training rows, noise alone may raise the loss a little."""
_BATCHES = (2, 32)
_REMEDY = "Nothing was written. Lower --lr, or give --keep-last to write the model all the same."


def judge_by_validation(history: History, keeps_best: bool, keeps_last: bool) -> None:
    """Sets `kept_epoch`. A resumed run may not hold the best epoch's weights."""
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
    if not first.number and _rose(first.validation_loss, loss, 1 + _ROUNDING):
        finding = (
            f"training made the model worse: its validation loss was {first.validation_loss:.4g}, "
            f"and is {loss:.4g} after epoch {kept.number}{', the best one' * keeps_best}."
        )
        if not keeps_last:
            raise NoBetterError(f"{finding} {_REMEDY}")
        history.warnings.append(finding.capitalize())


def judge_by_training(history: History, losses: Callable[[int], tuple[float, float]]) -> None:
    """`losses` gives those before and after the run, on the first so many batches."""
    for count in _BATCHES:
        before, after = losses(count)
        if not _rose(before, after, 1 + _ROUNDING):
            return
    finding = f"the loss on the training data rose from {before:.4g} to {after:.4g}."
    if _rose(before, after, _DIVERGED):
        raise NoBetterError(f"the run diverged: {finding} {_REMEDY}")
    history.warnings.append(f"{finding.capitalize()} Lower --lr, and give --validation.")


def _rose(before: float, after: float, factor: float) -> bool:
    """A model's own loss may be below zero."""
    return not math.isfinite(after) or after - before > (factor - 1) * abs(before)
