"""Texts as tokens: for a language model, a translator, a classifier or an embedding model."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir import exporters
from acdc.ir.errors import Error
from acdc.ir.exporters import DECODER_TOKENS, MASK, TOKEN_TYPES, TOKENS
from acdc.ir.files import texts
from acdc.passes.training.losses import IGNORED
from acdc.runtime.readers import chat
from acdc.runtime.readers.columns import Row, Table
from acdc.runtime.readers.examples import TARGET, Arrays, Examples, Kind
from acdc.runtime.readers.request import Request, blamed

_LANGUAGE = Kind(shift=True, batch_size=4)  # each token has a score for each word
_LONGEST = 1024
_CHARACTERS_AT_ONCE = 1 << 20
_CHAT_COLUMNS = {"instruction", "question", "query"}

Sequences = list[Arrays]
"""What one row becomes: a single sequence, or a query and its documents."""


def read(path: Path, request: Request) -> Examples:
    if path.suffix.lower() == ".txt":
        if not (request.needs_labels or _continues_text(request)):
            return _Reader(request, Kind()).lines(path)
        return _Reader(request, _LANGUAGE).running_text(path)
    table = Table(path, request.columns)
    kind, encode = _settle(table, request)
    table.take("weight", optional=True)
    return _Reader(request, kind).table(table, encode)


def _settle(table: Table, request: Request) -> tuple[Kind, Callable[["_Reader", Row], Sequences]]:
    """What the columns are for depends on the model too: `question` and `answer` suit three."""
    if DECODER_TOKENS in request.inputs and (request.needs_labels or table.has("completion")):
        table.take("completion")
        _take_text(table, "prompt")
        return Kind(batch_size=8), _Reader.translation
    if _continues_text(request) and not request.classifies:
        if table.has("messages"):
            table.take("messages")
            return _LANGUAGE, _Reader.conversation
        if table.has("completion"):
            table.take("completion")
            if "instruction" in table.first and "prompt" not in request.columns:
                table.columns["prompt"] = "instruction"  # its `input` is a part of it
            else:
                _take_text(table, "prompt")
            return _LANGUAGE, _Reader.completion
        if "label" not in table.first:
            _take_text(table, "text")
            return _LANGUAGE, _Reader.document
    if table.has("messages") and isinstance(table.first.get("messages"), list):
        raise Error("it holds chats, but the model does not predict the next token.")
    if not request.classifies and table.has("anchor", "positive") and not table.has("label"):
        table.take("anchor", "positive")
        table.take("negative", optional=True)
        return Kind("contrastive"), _Reader.pair
    table.take("label", optional=not request.needs_labels)
    table.take("text2", optional=True)
    _take_text(table, "text")
    return Kind(), _Reader.labelled


def _take_text(table: Table, role: str) -> None:
    if not table.has(role) and len(others := table.others()) == 1:
        table.columns[role] = others[0]
    else:
        table.take(role)


def _continues_text(request: Request) -> bool:
    """A model with a mask token sees the next token, so that predicting it teaches nothing."""
    if DECODER_TOKENS in request.inputs:
        return False
    return any(map(exporters.names_cache, request.inputs)) or (
        request.output_rank != 2 and request.tokenizer.mask_token is None
    )


class _Reader:
    def __init__(self, request: Request, kind: Kind) -> None:
        self._request, self._tokenizer = request, request.tokenizer
        config = request.config()
        known = [self._tokenizer.model_max_length, *map(config.get, exporters.LENGTH_KEYS)]
        limit = request.fixed_size(TOKENS, 1) or min(filter(None, known))
        if (request.max_length or 0) > limit and DECODER_TOKENS not in request.inputs:
            raise Error(f"the model takes at most {limit} tokens. Lower --max-length.")
        self._length = request.max_length or request.fixed_size(TOKENS, 1) or min(limit, _LONGEST)
        self._examples = Examples(kind, partial(_batch, request, kind))
        self._is_cut, self._highest = False, -1

    def table(self, table: Table, encode: Callable[["_Reader", Row], Sequences]) -> Examples:
        examples = self._examples
        for row in table:
            self._is_cut = False
            with blamed(row.place):
                sequences = encode(self, row)
                self._add(sequences, row)
            fate = "Cut {} rows to" if sequences else "Left out {} rows with no answer in the first"
            examples.remarks[f"{fate} {self._length} tokens. See --max-length."] += self._is_cut
        examples.columns = table.columns
        if MASK not in self._request.inputs and not examples.kind.shift:
            examples.remarks["The model takes no attention_mask, so it sees the padding."] = 1
        return examples

    def running_text(self, path: Path) -> Examples:
        """It is cut into blocks of the greatest length."""
        if not _continues_text(self._request):
            raise Error("plain text is for a model that predicts the next token, and this is none.")
        ids: list[int] = self._tokenizer("")["input_ids"]
        for piece in _pieces(path):
            ids += self._tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
            whole = len(ids) - len(ids) % self._length
            for start in range(0, whole, self._length):
                self._add(self._predicted(np.array(ids[start : start + self._length]), True))
            del ids[:whole]
        self._add(self._predicted(np.array(ids, np.int64), True))
        return self._examples

    def lines(self, path: Path) -> Examples:
        with texts.opened(path) as file:
            for line in filter(None, map(str.strip, file)):
                self._add([self._encoded(line)])
        return self._examples

    def conversation(self, row: Row) -> Sequences:
        said = _instructed(row, chat.turns(row.cell(row.columns["messages"])))
        return self._predicted(
            *chat.tokenized(self._tokenizer, said, row.record.cells.get("tools"))
        )

    def completion(self, row: Row) -> Sequences:
        """A question and its answer are a chat. A prompt is continued as it stands."""
        tokenizer, cells = (
            self._tokenizer,
            [row.cell(row.columns[r]) for r in ("prompt", "completion")],
        )
        if isinstance(cells[0], list):
            before, after = map(chat.turns, cells)
            return self._predicted(*chat.tokenized(tokenizer, before + after, first=len(before)))
        prompt, answer = row.text("prompt"), row.text("completion")
        if row.columns["prompt"] == "instruction":
            parts = (prompt, *map(row.record.cells.get, ("input", "context")))
            prompt = "\n\n".join(str(part) for part in parts if part)
        if row.columns["prompt"] in _CHAT_COLUMNS and tokenizer.chat_template:
            said = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            return self._predicted(*chat.tokenized(tokenizer, _instructed(row, said)))
        prompt += "" if prompt[-1].isspace() or answer[0].isspace() or _is_raw(row) else " "
        found = tokenizer(prompt + answer, return_offsets_mapping=True, verbose=False)
        is_answer = [end > len(prompt) for _, end in found["offset_mapping"]]
        return self._ended(found["input_ids"], is_answer)

    def document(self, row: Row) -> Sequences:
        ids = self._tokenizer(row.text("text"), verbose=False)["input_ids"]
        return self._ended(ids, [True] * len(ids))

    def translation(self, row: Row) -> Sequences:
        wanted = self._encoded(text_target=row.text("completion"))[TOKENS]
        return [self._encoded(row.text("prompt")) | {TARGET: wanted}]

    def pair(self, row: Row) -> Sequences:
        roles = (role for role in ("anchor", "positive", "negative") if role in row.columns)
        return [self._encoded(row.text(role)) for role in roles]

    def labelled(self, row: Row) -> Sequences:
        return [self._encoded(*(row.text(r) for r in ("text", "text2") if r in row.columns))]

    def _encoded(self, *parts: str, **named: str) -> Arrays:
        encode = partial(self._tokenizer, *parts, **named, return_token_type_ids=True)
        if len((found := encode(verbose=False))[TOKENS]) > self._length:
            self._is_cut, found = True, encode(truncation=True, max_length=self._length)
        return {name: np.array(found[name]) for name in (TOKENS, TOKEN_TYPES) if name in found}

    def _ended(self, ids: list[int], counts: list[bool]) -> Sequences:
        if (end := self._tokenizer.eos_token_id) is not None:
            kept = len(ids) - (ids[-1:] == [end])
            ids, counts = [*ids[:kept], end], [*counts[:kept], True]
        return self._predicted(np.array(ids), np.array(counts))

    def _predicted(self, ids: NDArray[Any], counts: Any) -> Sequences:
        self._is_cut = len(ids) > self._length
        target = np.where(counts, ids, IGNORED)[: self._length]
        return [{TOKENS: ids[: self._length], TARGET: target}] if (target[1:] >= 0).any() else []

    def _add(self, sequences: Sequences, row: Row | None = None) -> None:
        if not sequences:
            return
        arrays = [x.astype(np.int64) for sequence in sequences for x in sequence.values()]
        if (highest := max(int(x.max()) for x in arrays)) > self._highest:
            self._highest, self._examples.extremes = highest, [self._examples.rows]
        content = b"".join(x.tobytes() for x in arrays)
        self._examples.add(sequences, content, max(map(len, arrays)), row)


def _instructed(row: Row, said: chat.Turns) -> chat.Turns:
    """ShareGPT's form and Alpaca's keep the system's turn in a column of its own."""
    text = next(filter(None, map(row.record.cells.get, ("system", "system_prompt"))), None)
    if not isinstance(text, str) or any(turn["role"] == "system" for turn in said):
        return said
    return [{"role": "system", "content": text}, *said]


def _is_raw(row: Row) -> bool:
    """Only JSON keeps the space between a prompt and its completion."""
    return row.columns["prompt"] == "prompt" and not row.record.delimiter


def _pieces(path: Path) -> Iterator[str]:
    with texts.opened(path) as file:
        while piece := file.read(_CHARACTERS_AT_ONCE) + file.readline(_CHARACTERS_AT_ONCE):
            yield piece


def _batch(request: Request, kind: Kind, rows: Sequence[Sequences]) -> Arrays:
    """Padded on the right, to the longest."""
    sequences = [sequence for row in rows for sequence in row]
    for sequence in sequences:
        sequence[MASK] = np.ones_like(sequence[TOKENS])
    fills = {TOKENS: request.tokenizer.pad_token_id or 0, TARGET: IGNORED}
    batch = {}
    for name in sequences[0].keys() & {*request.inputs, TARGET}:
        sized_by = DECODER_TOKENS if DECODER_TOKENS in request.inputs else TOKENS
        fixed = request.fixed_size(sized_by if name == TARGET else name, 1)
        length = fixed or max(len(sequence[name]) for sequence in sequences)
        batch[name] = np.full((len(sequences), length), fills.get(name, 0))
        for padded, sequence in zip(batch[name], sequences, strict=True):
            padded[: len(sequence[name])] = sequence[name]
    return batch | {TARGET: _groups(rows)} if kind.loss == "contrastive" else batch


def _groups(rows: Sequence[Sequences]) -> NDArray[Any]:
    """A pair shares a number, and so do equal texts: they are no negatives of each other."""
    keys = [[sequence[TOKENS].tobytes() for sequence in row] for row in rows]
    flat = [key for row in keys for key in row]
    groups = np.array(list(map(flat.index, flat)))
    for anchor, positive, *_ in keys:
        groups[groups == groups[flat.index(positive)]] = groups[flat.index(anchor)]
    return groups
