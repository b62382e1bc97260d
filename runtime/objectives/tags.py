"""A tag for each word. It is learnt at the word's first token, as in transformers' examples."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error
from acdc.ir.exporters import TOKENS
from acdc.passes.config.parts import PER_TOKEN
from acdc.passes.training.losses import IGNORED
from acdc.runtime.folders.description import Kind
from acdc.runtime.objectives.objective import BY_TOKEN, Head, Objective
from acdc.runtime.readers import Examples
from acdc.runtime.readers.columns import Row, Table
from acdc.runtime.readers.examples import TARGET, Arrays
from acdc.runtime.readers.tokens import PLACES, Tokens


class Tags(Objective):
    task = "tag each word"
    needs = "tokens and tags"
    kinds = (Kind.TAGGER, Kind.UNKNOWN)
    architecture = BY_TOKEN

    def fits(self, table: Table) -> bool:
        return table.has("tokens", "tags")

    def take(self, table: Table) -> None:
        table.take("tokens", "tags")

    def read_row(self, tokens: Tokens, row: Row) -> None:
        words, tags = (_listed(row, role) for role in ("tokens", "tags"))
        if len(words) != len(tags):
            raise Error(f"it has {len(words)} tokens, but {len(tags)} tags.")
        labels, spaced = tokens.examples.labels, [self._space + word for word in words]
        found = tokens.tokenized(text=spaced[: 2 * tokens.length], is_split_into_words=True)
        places, previous = np.full(len(found[TOKENS]), IGNORED), None
        for position, word in enumerate(found.word_ids()):
            if word not in (None, previous) and tags[word] != str(IGNORED):
                places[position] = len(labels.codes)
                labels.add(tags[word], row.place)
            previous = word
        tokens.add([{TOKENS: np.array(found[TOKENS]), PLACES: places}], row)

    def settle(self, data: Examples | Arrays | None) -> None:
        assert isinstance(data, Examples)
        super().settle(data)
        if head := self.spec.head:
            classes = data.labels.classes(None if isinstance(head, str) else head)
            self.head = Head(len(classes), tuple(classes), PER_TOKEN)

    def targets(self, examples: Examples, classes: int | None) -> NDArray[Any]:
        return examples.labels.numbered(self.classes, classes)

    def target(self, examples: Examples, rows: NDArray[Any], batch: Arrays) -> NDArray[Any]:
        assert examples.targets is not None
        return np.where(batch[PLACES] < 0, IGNORED, examples.targets[np.maximum(batch[PLACES], 0)])

    def marks(self, batch: Arrays) -> dict[int, str]:
        tags = enumerate(batch[TARGET][0].tolist())
        return {position: self.class_name(tag) for position, tag in tags if tag != IGNORED}

    @cached_property
    def _space(self) -> str:
        """What to put before each word: a space, if tokens include it, as in RoBERTa and GPT-2."""
        spaced, bare = map(self.request.tokenizer.tokenize, (" the", "the"))
        return " " * (len(spaced) == 1 and spaced != bare)


def _listed(row: Row, role: str) -> list[str]:
    cell = row.parsed(row.columns[role])
    return list(map(str, cell)) if isinstance(cell, list) else str(cell).split()
