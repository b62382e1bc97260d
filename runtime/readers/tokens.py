"""Texts as tokens, cut to the model's length and padded into batches."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir import exporters
from acdc.ir.errors import Error
from acdc.ir.exporters import DECODER_TOKENS, MASK, TOKEN_TYPES, TOKENS
from acdc.passes.training.losses import IGNORED
from acdc.runtime.readers import packed
from acdc.runtime.readers.columns import Row, Table
from acdc.runtime.readers.examples import TARGET, Arrays, Examples
from acdc.runtime.readers.request import Request, blamed

PLACES, BOUNDS = "acdc.places", "acdc.bounds"
"""What a sequence may have beside its tokens: a number for each token, and two numbers."""

_LONGEST = 1024
_CHARACTERS_AT_ONCE = 1 << 20
_CHARACTERS_IN_A_TOKEN = 16


class Tokens:
    """Tokenizes into `examples`. Each is a list of sequences: one, or a query and documents."""

    def __init__(self, request: Request, usual_length: int | None = None) -> None:
        self.tokenizer, config = request.tokenizer, request.config()
        start, tables = exporters.first_position(config), map(config.get, exporters.LENGTH_KEYS)
        known = [self.tokenizer.model_max_length, *(n - start for n in tables if n)]
        fixed = request.fixed_size(TOKENS, 1)
        limit = fixed or min(filter(None, known))
        if (request.max_length or 0) > limit and DECODER_TOKENS not in request.inputs:
            raise Error(f"the model takes at most {limit} tokens. Lower --max-length.")
        self.length: int = request.max_length or fixed or min(limit, usual_length or _LONGEST)
        self.examples = Examples(partial(_batch, request))
        self.is_cut, self._highest = False, -1

    def read_table(self, table: Table, read_row: Callable[["Tokens", Row], None]) -> None:
        examples = self.examples
        for row in table:
            self.is_cut, before = False, examples.rows
            with blamed(row.place):
                read_row(self, row)
            fate = "Left out {} rows with no answer in the first"
            fate = "Cut {} rows to" if examples.rows > before else fate
            examples.remarks[f"{fate} {self.length} tokens. See --max-length."] += self.is_cut
        examples.remarks.update(table.remarks)

    def read_blocks(self, path: Path) -> None:
        """Reads running text, in blocks of the greatest length."""
        ids: list[int] = self.tokenizer("")[TOKENS]
        for piece in _pieces(path):
            ids += self.tokenizer(piece, add_special_tokens=False, verbose=False)[TOKENS]
            whole = len(ids) - len(ids) % self.length
            for start in range(0, whole, self.length):
                self.add_predicted(np.array(ids[start : start + self.length]), True)
            del ids[:whole]
        self.add_predicted(np.array(ids, np.int64), True)

    def read_lines(self, path: Path, prepared: Callable[[str], str]) -> None:
        with packed.opened(path) as file:
            for line in filter(None, map(str.strip, file)):
                self.add([self.encoded(prepared(line))])

    def clipped(self, text: str) -> str:
        """Drops text far past the length limit, since a tokenizer takes 400 bytes a character."""
        size, keeps_end = _CHARACTERS_IN_A_TOKEN * self.length, self.tokenizer.truncation_side
        while size < len(text):
            part = text[-size:] if keeps_end == "left" else text[:size]
            if len(self.tokenizer(part, verbose=False)[TOKENS]) > 2 * self.length:
                return part
            size *= 4
        return text

    def encoded(self, *parts: str, is_target: bool = False) -> Arrays:
        parts = tuple(map(self.clipped, parts))
        given = dict(
            zip(("text_target" if is_target else "text", "text_pair"), parts, strict=False)
        )
        found = self.tokenized(**given)
        return {name: np.array(found[name]) for name in (TOKENS, TOKEN_TYPES) if name in found}

    def tokenized(self, **given: Any) -> Any:
        """The tokenizer's result, truncated to the length limit."""
        encode = partial(self.tokenizer, **given, return_token_type_ids=True)
        if len((found := encode(verbose=False))[TOKENS]) <= self.length:
            return found
        self.is_cut = True
        return encode(truncation=True, max_length=self.length)

    def add_predicted(self, ids: NDArray[Any], counts: Any, row: Row | None = None) -> None:
        """Adds a text of which a language model must predict the tokens where `counts` is true."""
        self.is_cut = len(ids) > self.length
        target = np.where(counts, ids, IGNORED)[: self.length]
        if (target[1:] >= 0).any():
            self.add([{TOKENS: ids[: self.length], TARGET: target}], row)

    def add(self, sequences: list[Arrays], row: Row | None = None) -> None:
        """Adds one example, with the label and the weight that `row` has."""
        arrays = [x.astype(np.int64) for sequence in sequences for x in sequence.values()]
        ids = [one[name] for one in sequences for name in (TOKENS, TARGET) if name in one]
        if (highest := max(int(x.max()) for x in ids)) > self._highest:
            self._highest, self.examples.extremes = highest, [self.examples.rows]
        content = b"".join(x.tobytes() for x in arrays)
        self.examples.add(sequences, content, max(map(len, ids)), row)


def _pieces(path: Path) -> Iterator[str]:
    with packed.opened(path) as file:
        while piece := file.read(_CHARACTERS_AT_ONCE) + file.readline(_CHARACTERS_AT_ONCE):
            yield piece


def _batch(request: Request, rows: Sequence[list[Arrays]]) -> Arrays:
    """Makes a batch, padded on the right. It has a mask even if the model takes none."""
    sequences = [sequence for row in rows for sequence in row]
    for sequence in sequences:
        sequence[MASK] = np.ones_like(sequence[TOKENS])
    fills = {TOKENS: request.tokenizer.pad_token_id or 0, TARGET: IGNORED, PLACES: IGNORED}
    batch = {}
    for name in sequences[0]:
        is_decoded = name == TARGET and DECODER_TOKENS in request.inputs
        fixed = request.fixed_size(DECODER_TOKENS if is_decoded else TOKENS, 1)
        length = 2 if name == BOUNDS else fixed or max(len(one[name]) for one in sequences)
        batch[name] = np.full((len(sequences), length), fills.get(name, 0))
        for padded, sequence in zip(batch[name], sequences, strict=True):
            padded[: len(sequence[name])] = sequence[name]
    return batch
