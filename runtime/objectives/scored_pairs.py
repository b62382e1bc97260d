"""Pairs with a score, for an embedding model: the higher it is, the closer they must be."""

from typing import Any

from numpy.typing import NDArray

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.passes.training.losses import Demand, MeanSquaredError, OfEmbeddings, Terms
from acdc.passes.training.pooling import unit
from acdc.runtime.folders.description import Kind
from acdc.runtime.objectives.objective import Objective
from acdc.runtime.objectives.pairs import SCORES
from acdc.runtime.readers import Examples
from acdc.runtime.readers.columns import Row, Table
from acdc.runtime.readers.examples import TARGET, Arrays
from acdc.runtime.readers.tokens import Tokens


class CoSent(OfEmbeddings):
    """sentence-transformers' CoSENTLoss. Only the order of the scores counts, not their scale."""

    title = "CoSENT"

    def terms(self, op: Builder, y: Expr, target: Expr) -> Terms:
        if self.sample_weights:
            raise Error("CoSENT has one term for a whole batch, so rows have no weights.")
        cosines, scores = _cosines(op, y) * self.scale, _firsts(op, idioms.widened(op, target))
        is_lower = op.Unsqueeze(scores, [1]) < scores
        gaps = op.Where(is_lower, op.Unsqueeze(cosines, [1]) - cosines, -1e9)
        return Terms(op.ReduceLogSumExp(op.Pad(op.Reshape(gaps, [-1]), [1, 0]), [0]))


class CosineError(OfEmbeddings):
    """sentence-transformers' CosineSimilarityLoss."""

    title = "mse"

    def terms(self, op: Builder, y: Expr, target: Expr) -> Terms:
        cosines = op.Reshape(op.Expand(op.Unsqueeze(_cosines(op, y), [1]), [1, 2]), [-1])
        return Terms(
            op.Pow(idioms.reshape_like(op, cosines, target) - idioms.widened(op, target), 2.0)
        )

    def demand(self, shape: Any, name: str) -> Demand:
        return Demand(lambda x: abs(x) > 1, "a cosine is from -1 to 1. Leave --loss out")


class ScoredPairs(Objective):
    task = "embed pairs as close as their scores say"
    needs = "anchor, positive and a score as the label"
    kinds = (Kind.ENCODER,)
    usual_loss = CoSent
    other_losses = (MeanSquaredError,)

    def fits(self, table: Table) -> bool:
        return table.has("anchor", "positive") and table.has("label", also=SCORES)

    def take(self, table: Table) -> None:
        table.take("anchor", "positive")
        table.take("label", also=SCORES)
        name = table.columns["label"]
        self._may_be_classes = not table.is_given("label") and name not in (
            "score",
            "rating",
            *SCORES,
        )

    def read_row(self, tokens: Tokens, row: Row) -> None:
        is_search = row.columns["anchor"] in ("query", "question")
        uses = {"anchor": "query" * is_search, "positive": "document" * is_search}
        texts = (self.spec.prepared(row.text(role), use) for role, use in uses.items())
        tokens.add(list(map(tokens.encoded, texts)), row)

    def settle(self, data: Examples | Arrays | None) -> None:
        assert isinstance(data, Examples)
        labels, column = data.labels, data.columns["label"]
        is_graded = labels.are_measures or labels.are_shares or not self._may_be_classes
        if not (is_graded and labels.are_numbers):
            numbers = f", or --column label={column} if a higher one means more alike"
            raise Error(
                f"{column!r} seems to hold classes, which say nothing of how close a pair is. "
                f"Give --head auto to predict them{numbers * labels.are_numbers}."
            )
        if len(labels.names) < 2:
            raise Error(f"every {column!r} is the same. Give --column ignore={column}.")
        asked = self.spec.loss
        is_mse = asked.kind is not None and issubclass(asked.kind, MeanSquaredError)
        self.loss = CosineError.of(asked.flags) if is_mse else self.chosen_loss(CoSent)

    def targets(self, examples: Examples, classes: int | None) -> NDArray[Any]:
        return examples.labels.values()

    def label(self, batch: Arrays) -> str:
        return f"{batch[TARGET][0]:g}"


def _firsts(op: Builder, x: Expr, start: int = 0) -> Expr:
    return op.Slice(x, [start], [idioms.END], [0], [2])


def _cosines(op: Builder, y: Expr) -> Expr:
    vectors = unit(op, y)
    return op.ReduceSum(_firsts(op, vectors) * _firsts(op, vectors, 1), [1], keepdims=0)
