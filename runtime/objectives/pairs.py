"""Pairs that belong together, for an embedding model: each anchor must find its own."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.exporters import TOKENS
from acdc.passes.training.losses import Contrastive, Hits, OfEmbeddings, Terms
from acdc.passes.training.pooling import unit
from acdc.runtime.folders.description import Kind
from acdc.runtime.objectives.objective import Objective
from acdc.runtime.readers import Examples
from acdc.runtime.readers.columns import USUAL, Row, Table
from acdc.runtime.readers.examples import Arrays
from acdc.runtime.readers.tokens import Tokens

SCORES = ("similarity", "similarity_score", "relatedness_score", "relevance", "is_relevant")
"""More names for the label's column, in a table of pairs."""
_NEGATIVE = re.compile(r"negative_\d+")
_BOOKKEEPING = re.compile(
    r"(.*_|[qp]|doc)?(id|idx|index)_?\d?|unnamed:_0|year|.*(date|time|length)"
)
_NUMBER = re.compile(r"true|false|yes|no|[+-]?\d*[.,]?\d+", re.IGNORECASE)


@dataclass(frozen=True)
class Ranking(OfEmbeddings):
    """sentence-transformers' MultipleNegativesRankingLoss.

    Each anchor is followed by its positive and its negatives. Other texts with its target are no
    negatives for it.
    """

    texts: int = 2

    title = "in-batch ranking"

    @property
    def target_type(self) -> ir.DataType:
        return idioms.INT64

    def terms(self, op: Builder, y: Expr, target: Expr) -> Terms:
        scores, is_own, is_anchor = self._scores(op, y, target)
        counts = op.Unsqueeze(idioms.cast(op, is_anchor, y), [1])
        picked = op.ReduceSum(op.LogSoftmax(scores) * idioms.cast(op, is_own, y), [1])
        return Terms(-picked * counts, counts)

    def hits(self, op: Builder, y: Expr, target: Expr) -> Hits:
        scores, _, is_anchor = self._scores(op, y, target)
        numbers = idioms.positions(op, idioms.extent(op, target, 0))
        return Hits(op.Equal(op.ArgMax(scores, axis=1, keepdims=0), numbers + 1), is_anchor)

    def _scores(self, op: Builder, y: Expr, target: Expr) -> tuple[Expr, Expr, Expr]:
        vectors, numbers = unit(op, y), idioms.positions(op, idioms.extent(op, target, 0))
        is_anchor = op.Equal(op.Mod(numbers, self.texts), 0)
        is_own = op.Equal(op.Unsqueeze(numbers, [1]) + 1, numbers)
        is_duplicate = op.And(op.Equal(op.Unsqueeze(target, [1]), target), op.Not(is_own))
        scores = op.Gemm(vectors, vectors, transB=1, alpha=self.scale)
        return op.Where(op.Or(is_duplicate, is_anchor), -1e9, scores), is_own, is_anchor


class Pairs(Objective):
    task = "embed a pair closer than the rest of its batch"
    needs = "anchor and positive"
    kinds = (Kind.ENCODER, Kind.UNKNOWN)
    usual_loss = Ranking
    other_losses = (Contrastive,)

    def fits(self, table: Table) -> bool:
        return table.has("anchor", "positive") and not table.has("label", also=SCORES)

    def take(self, table: Table) -> None:
        table.take("anchor", "positive")
        table.columns |= negatives(table)

    def minds(self, row: Row, column: str) -> bool:
        """Also true of a label or a number, which may say that the two texts are no pair."""
        is_number = _NUMBER.fullmatch(str(row.optional(column)).strip())
        is_label = column in (*USUAL["label"].split(), *SCORES)
        is_doubtful = is_label or bool(is_number and not _BOOKKEEPING.fullmatch(column))
        return is_doubtful or super().minds(row, column)

    def read_row(self, tokens: Tokens, row: Row) -> None:
        texts = [self.spec.prepared(row.text(role), "document") for role in documents(row)]
        anchor = self.spec.prepared(row.text("anchor"), "query")
        tokens.add([tokens.encoded(text) for text in (anchor, *texts)], row)

    def settle(self, data: Examples | Arrays | None) -> None:
        assert isinstance(data, Examples)
        self.loss = self.chosen_loss(Ranking, texts=len(data.arrays([0])[TOKENS]))

    def target(self, examples: Examples, rows: NDArray[Any], batch: Arrays) -> NDArray[Any]:
        """A group number for each text. A pair shares one, and so do equal texts."""
        texts = [ids.tobytes() for ids in batch[TOKENS]]
        groups = np.array(list(map(texts.index, texts)))
        for anchor in range(0, len(texts), len(examples.arrays([0])[TOKENS])):
            groups[groups == groups[anchor + 1]] = groups[anchor]
        return groups


def negatives(table: Table) -> dict[str, str]:
    """The columns of negatives, by role."""
    numbered = {name: name for name in table.first if _NEGATIVE.fullmatch(name)}
    return dict(zip(["negative"], table.candidates("negative"), strict=False)) | numbered


def documents(row: Row) -> list[str]:
    return [role for role in row.columns if role.startswith(("positive", "negative"))]
