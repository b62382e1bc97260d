"""Chats, completions and running text, for a language model."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from acdc.ir.exporters import TOKENS
from acdc.passes.training.losses import CrossEntropy
from acdc.runtime.folders.description import Kind
from acdc.runtime.objectives import prompts
from acdc.runtime.objectives.objective import Objective
from acdc.runtime.readers import Examples, chat, chat_parts
from acdc.runtime.readers.chat_replies import Replies
from acdc.runtime.readers.chat_template import Template
from acdc.runtime.readers.columns import Row, Table
from acdc.runtime.readers.examples import TARGET, Arrays
from acdc.runtime.readers.tokens import Tokens

_CHAT_COLUMNS = {"instruction", "question", "query"}
_ROW_OF_PARQUET = re.compile(r"\brow \d+$")  # JSON has lines and items
_LACKS_REASONING = "The chat template leaves out the reasoning of earlier turns, in {} rows."


class NextToken(Objective):
    task = "predict the next token"
    needs = "messages, or prompt and completion, or text"
    kinds = (Kind.NEXT_TOKEN,)
    optional = ("system", "system_prompt", "tools", "history", *prompts.MATERIAL)
    batch_size = 4  # each token has a score for each word

    def fits(self, table: Table) -> bool:
        is_text = not {"label", "chosen", "rejected"} & table.first.keys()
        return table.has("messages") or table.has("completion") or is_text

    def take(self, table: Table) -> None:
        self._ignored = table.ignored
        if table.has("messages"):
            table.take("messages")
        elif table.has("completion"):
            prompts.take(table)
        else:
            table.take_text("text")

    def reads(self, row: Row, column: str) -> bool:
        is_material = column in prompts.MATERIAL
        return "text" not in row.columns and not (is_material and "messages" in row.columns)

    def minds(self, row: Row, column: str) -> bool:
        return super().minds(row, column) and not prompts.is_approval(row, column)

    def read_row(self, tokens: Tokens, row: Row) -> None:
        if "messages" in row.columns:
            self._chat(tokens, row, self._turns(row, "messages"))
        elif "completion" in row.columns:
            self._completion(tokens, row)
        else:
            ids = tokens.tokenizer(tokens.clipped(row.text("text")), verbose=False)[TOKENS]
            _add_ended(tokens, row, ids, [True] * len(ids))

    def read_text(self, tokens: Tokens, path: Path) -> None:
        tokens.read_blocks(path)

    def settle(self, data: Examples | Arrays | None) -> None:
        self.loss = self.chosen_loss(CrossEntropy, shift=True)

    def marks(self, batch: Arrays) -> dict[int, str]:
        return dict.fromkeys((np.flatnonzero(batch[TARGET][0, 1:] >= 0) + 1).tolist(), "")

    def _completion(self, tokens: Tokens, row: Row) -> None:
        """Adds a row: a question and its answer as a chat, or a prompt continued as it stands."""
        if isinstance(row.cell(row.columns["prompt"]), list):
            before, after = self._turns(row, "prompt"), self._turns(row, "completion")
            return self._chat(tokens, row, before + after, len(after))
        prompt, answer = tokens.clipped(prompts.of(row)), tokens.clipped(row.text("completion"))
        is_chat = row.columns["prompt"] in _CHAT_COLUMNS and tokens.tokenizer.chat_template
        if is_chat or any(map(row.optional, ("system", "system_prompt", "tools", "history"))):
            said = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            return self._chat(tokens, row, said, 1)
        # Only JSON keeps the space between a prompt and its completion.
        is_raw = row.columns["prompt"] == "prompt" and not row.record.delimiter
        prompt += "" if prompt[-1].isspace() or answer[0].isspace() or is_raw else " "
        found = tokens.tokenizer(prompt + answer, return_offsets_mapping=True, verbose=False)
        is_answer = [end > len(prompt) for _, end in found["offset_mapping"]]
        return _add_ended(tokens, row, found[TOKENS], is_answer)

    def _chat(self, tokens: Tokens, row: Row, said: chat.Turns, last: int | None = None) -> None:
        """Adds a chat. `last` is the number of turns at the end that are learnt, if not all."""
        earlier = chat.history(_structure(row, "history"), self._ignored)
        system = row.optional("system") or row.optional("system_prompt")
        tools = chat.tools(_structure(row, "tools")) or None
        count = last or len(said)
        said = chat.preceded(said, system, earlier)
        said = [turn | {"content": tokens.clipped(turn["content"])} for turn in said]
        said, lacks_reasoning = chat_parts.shown(self._replies.template, said, tools)
        tokens.examples.remarks[_LACKS_REASONING] += lacks_reasoning
        tokens.add_predicted(*self._replies.tokenized(said, tools, len(said) - count), row)

    def _turns(self, row: Row, role: str) -> chat.Turns:
        row.cell(row.columns[role])  # it must not be empty
        return chat.turns(_structure(row, row.columns[role]), self._ignored)

    @cached_property
    def _replies(self) -> Replies:
        stops = self.request.config().get("eos_token_id") or []
        return Replies(Template(self.request.tokenizer), np.ravel(stops).tolist())


def _structure(row: Row, column: str) -> Any:
    """Parses a cell, without the nulls that Parquet gives an object for other rows' keys."""
    if (cell := row.optional(column)) is None:
        return []
    is_struct = not isinstance(cell, str) and _ROW_OF_PARQUET.search(row.place)
    return chat.without_nulls(cell) if is_struct else row.parsed(column)


def _add_ended(tokens: Tokens, row: Row, ids: list[int], counts: list[bool]) -> None:
    if (end := tokens.tokenizer.eos_token_id) is not None:
        kept = len(ids) - (ids[-1:] == [end])
        ids, counts = [*ids[:kept], end], [*counts[:kept], True]
    tokens.add_predicted(np.array(ids), np.array(counts), row)
