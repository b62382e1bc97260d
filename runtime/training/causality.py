"""Runs that show whether a language model's scores depend on the tokens that follow."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error, RunError
from acdc.ir.exporters import MASK, POSITIONS, TOKENS
from acdc.runtime.readers.arrays import Arrays
from acdc.runtime.training.batches import first_rows
from acdc.runtime.training.data import Dataset
from acdc.runtime.training.evaluation import Predictor
from acdc.runtime.training.signature import Prediction

_ENOUGH_TOKENS = 32


def refuse_copying(predictor: Predictor, sample: Dataset) -> None:
    """Refuses a model whose scores depend on the last token, which it would only learn to copy."""
    feeds = _first_row(sample)
    if _leak(predictor, feeds, predictor(feeds), _length(feeds) - 1) > 1e-3:
        raise Error(
            "such data is for a model that predicts the next token, but this one's scores change "
            "with the tokens that follow. If rounding does that, as in a quantized model, name its "
            "class among the `architectures` of config.json."
        )


def is_confirmed(predictor: Predictor, sample: Dataset, y: Prediction) -> bool:
    """Whether each token has scores, which no later one changes. A prompt may see both ways."""
    first, _ = first_rows(sample)
    per_token = [name for name in (TOKENS, MASK, POSITIONS) if name in first]
    if any(first[name].shape != y.shape[:2] for name in per_token):
        return False
    feeds = _first_row(sample)
    if predictor.takes_any_length(per_token):
        feeds |= {name: feeds[name][:, :_ENOUGH_TOKENS].copy() for name in per_token}
    if (length := _length(feeds)) < 2:
        return False
    try:
        scores = predictor(feeds)
        return all(_leak(predictor, feeds, scores, n) < 1e-6 for n in {1, (length + 1) // 2})
    except RunError:  # its graph fixes the length
        return False


def _first_row(sample: Dataset) -> Arrays:
    return sample.batch(np.zeros(sample.fixed_batch or 1, np.int64), training=False)


def _length(feeds: Arrays) -> int:
    return int(np.count_nonzero(feeds.get(MASK, np.ones_like(feeds[TOKENS]))[0]))


def _leak(predictor: Predictor, feeds: Arrays, scores: NDArray[Any], start: int) -> float:
    """How far the scores before `start` move, as a share, when all tokens from there change."""
    ids = feeds[TOKENS].copy()
    ids[:, start:] = ids[:, start:] == 0
    before, after = scores[0, :start], predictor(feeds | {TOKENS: ids})[0, :start]
    with np.errstate(all="ignore"):
        return float(np.abs(after - before).max(initial=0) / np.abs(before).max(initial=1e-4))
