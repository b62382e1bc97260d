"""Where in a context the answer to a question starts and ends, as in SQuAD."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.exporters import SPAN_ENDS, TOKEN_TYPES, TOKENS
from acdc.passes.training.losses import CrossEntropy, Hits
from acdc.runtime.folders.description import Kind
from acdc.runtime.objectives.objective import Objective
from acdc.runtime.readers import Examples
from acdc.runtime.readers.columns import Row, Table
from acdc.runtime.readers.examples import TARGET, Arrays
from acdc.runtime.readers.tokens import BOUNDS, Tokens

_OVERLAP = 128
_LONGEST_CONTEXT = 1_000_000


class BothEnds(CrossEntropy):
    title = "cross-entropy"

    def hits(self, op: Builder, y: Expr, target: Expr) -> Hits:
        ends = idioms.cast(op, super().hits(op, y, target).right, y)
        return Hits(op.ReduceMin(ends, [1]) > 0)


class Spans(Objective):
    """Extractive question answering.

    A long context is read in windows, and one without the answer points at its first token.
    """

    task = "find the answer in a context"
    needs = "question, context and answers"
    kinds = (Kind.SPANS,)

    def fits(self, table: Table) -> bool:
        return table.has("question") or table.has("answers")

    def take(self, table: Table) -> None:
        table.take("question", "context", "answers")

    def read_row(self, tokens: Tokens, row: Row) -> None:
        question, context = row.text("question").lstrip(), str(row.cell(row.columns["context"]))
        if len(context) > _LONGEST_CONTEXT:
            raise Error(f"its context has more than {_LONGEST_CONTEXT:,} characters. Split it.")
        asked = tokens.tokenizer(tokens.clipped(question), ".", verbose=False)[TOKENS]
        if (room := tokens.length - len(asked)) < 2:
            raise Error(f"its question fills all {tokens.length} tokens. Raise --max-length.")
        start, end = _answer(row, context)
        found = tokens.tokenizer(
            *(question, context),
            truncation="only_second",
            max_length=tokens.length,
            stride=min(_OVERLAP, room // 2),
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            return_token_type_ids=True,
        )
        for window, offsets in enumerate(map(np.array, found["offset_mapping"])):
            own = np.flatnonzero([part == 1 for part in found.sequence_ids(window)])
            inside = own[(offsets[own, 1] > start) & (offsets[own, 0] < end)]
            is_whole = len(inside) and offsets[own[0], 0] <= start and end <= offsets[own[-1], 1]
            sequence = {name: np.array(found[name][window]) for name in (TOKENS, TOKEN_TYPES)}
            tokens.add(
                [sequence | {BOUNDS: inside[[0, -1]] if is_whole else np.zeros(2, int)}], row
            )

    def settle(self, data: Examples | Arrays | None) -> None:
        self.loss = self.chosen_loss(BothEnds, class_axis=-1)

    def prediction(self, op: Builder, y: Expr) -> Expr:
        return both_ends(op, y)

    def target(self, examples: Examples, rows: NDArray[Any], batch: Arrays) -> NDArray[Any]:
        return batch[BOUNDS]

    def marks(self, batch: Arrays) -> dict[int, str]:
        start, end = batch[TARGET][0]
        return dict.fromkeys(range(start, end + 1), "")


def both_ends(op: Builder, y: Expr) -> Expr:
    """The scores of the start and of the end, with the tokens last."""
    if y.value.name not in SPAN_ENDS:
        return op.Transpose(y, perm=[0, 2, 1])
    outputs = {value.name: value for value in op.model.graph.outputs}
    return op.Concat(*(op.Unsqueeze(outputs[name], [1]) for name in SPAN_ENDS), axis=1)


def _answer(row: Row, context: str) -> tuple[int, int]:
    """The first answer's range of characters in the context, or (0, 0) without an answer."""
    column = row.columns["answers"]
    answers = None if row.optional(column) is None else row.parsed(column)
    first = _first(answers)
    given = first if isinstance(first, dict) else row.record.cells | {"text": first}
    text, start = _first(given.get("text")), _first(given.get("answer_start"))
    if text is None or not (whole := str(text)).strip():
        return 0, 0
    if start is None and context.count(whole) > 1:
        raise Error(f"its context holds {whole!r} more than once. Give its answer_start.")
    place = context.find(whole) if start is None else int(start)
    if place < 0 or not context.startswith(whole, place):
        raise Error(f"its context does not hold {whole!r}{f' at {start}' * (start is not None)}.")
    return place + len(whole) - len(whole.lstrip()), place + len(whole.rstrip())


def _first(cell: Any) -> Any:
    return next(iter(cell), None) if isinstance(cell, list) else cell
