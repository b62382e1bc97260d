"""How well a document answers a query, for a model that reads both and gives one logit."""

from acdc.passes.training.losses import BinaryCrossEntropy, Loss
from acdc.runtime.folders.description import Kind
from acdc.runtime.objectives import pairs
from acdc.runtime.objectives.labelled import SECOND_TEXTS, Labelled
from acdc.runtime.readers.columns import Row, Table
from acdc.runtime.readers.tokens import Tokens


class Reranking(Labelled):
    task = "score a document for a query"
    needs = "query, passage and label, or query, positive and negative"
    kinds = (Kind.SCORER,)

    def suits(self) -> bool:
        model = self.spec.model
        return (
            model.kind == Kind.SCORER and not self.spec.head and model.problem_type != "regression"
        )

    def fits(self, table: Table) -> bool:
        is_judged = table.has("label", also=pairs.SCORES) or bool(pairs.negatives(table))
        return is_judged and table.has("anchor") and table.has("positive", also=SECOND_TEXTS)

    def take(self, table: Table) -> None:
        table.take("anchor")
        table.take("positive", also=SECOND_TEXTS)
        if table.has("label", also=pairs.SCORES):
            table.take("label", also=pairs.SCORES)
        else:
            table.columns |= pairs.negatives(table)

    def read_row(self, tokens: Tokens, row: Row) -> None:
        if "label" in row.columns:
            return super().read_row(tokens, row)
        for role in pairs.documents(row):
            tokens.add([tokens.encoded(row.text("anchor"), row.text(role))], row)
            tokens.examples.labels.add(str(int(role == "positive")), row.place)
        return None

    def _usual(self) -> type[Loss]:
        return BinaryCrossEntropy
