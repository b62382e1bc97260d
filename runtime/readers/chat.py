"""A conversation in the model's template, and which of its tokens the assistant says."""

import json
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error

Turns = list[dict[str, Any]]

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_KNOWN_ROLES = {"assistant", "developer", "function", "ipython", "system", "tool", "user"}
_STAND_IN = {"role": "assistant", "content": "\ue000"}  # from Unicode's private area


def turns(value: Any) -> Turns:
    """From OpenAI's form or ShareGPT's. A CSV file holds either as JSON."""
    listed = json.loads(value) if isinstance(value, str) else value
    if not isinstance(listed, list) or not all(isinstance(turn, dict) for turn in listed):
        raise Error('a conversation is a list of turns, each with a "role" and a "content".')
    return list(map(_turn, listed))


def history(value: Any) -> Turns:
    """Earlier turns, as a conversation or as a list of questions and their answers."""
    listed = json.loads(value) if isinstance(value, str) else value
    if isinstance(listed, list) and all(isinstance(one, list) and len(one) == 2 for one in listed):
        roles = ("user", "assistant")
        listed = [
            {"role": r, "content": x} for one in listed for r, x in zip(roles, one, strict=True)
        ]
    return turns(listed)


def preceded(said: Turns, system: Any, earlier: Turns) -> Turns:
    """ShareGPT's form and Alpaca's keep the system's turn and the history in other columns."""
    own = said[:1] if said and said[0]["role"] == "system" else []
    if own and system is not None and own[0]["content"].strip() != str(system).strip():
        raise Error("its system turn and its column 'system' differ. Keep one of them.")
    first = own or ([] if system is None else [{"role": "system", "content": str(system)}])
    return [*first, *earlier, *said[len(own) :]]


def tokenized(
    tokenizer: Any, said: Turns, tools: Any = None, first: int = 0
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The tokens, and which belong to the assistant's turns from `first` on, with their ends."""
    if not tokenizer.chat_template:
        raise Error("the tokenizer has no chat template. Give --processor one that has.")

    def render(some_turns: Turns) -> str:
        return str(tokenizer.apply_chat_template(some_turns, tools=tools, tokenize=False))

    text = render(said)
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids = np.array(found["input_ids"], np.int64)
    starts, ends = np.reshape(found["offset_mapping"], (-1, 2)).T
    is_said = np.zeros(len(ids), bool)
    for index in (i for i in range(first, len(said)) if said[i]["role"] == "assistant"):
        # Few templates mark these turns, but each shows one by what changes with it.
        other = render([*said[:index], _STAND_IN, *said[index + 1 :]])
        start = _shared_start(text, other)
        end = len(text) - _shared_start(text[start:][::-1], other[start:][::-1])
        end = _with_end_of_turn(tokenizer, text, end, ids[ends > end], ends[ends > end])
        is_said |= (ends > start) & (starts < end)
    if not is_said.any():
        raise Error("the assistant says nothing in it, so there is nothing to learn.")
    return ids, is_said


def _shared_start(a: str, b: str) -> int:
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071  (these are no paths)


def _with_end_of_turn(
    tokenizer: Any, text: str, end: int, ids: NDArray[Any], ends: NDArray[Any]
) -> int:
    """The model must learn to stop."""
    following = ((int(token), int(stop)) for token, stop in zip(ids, ends, strict=True))
    token, stop = next(((t, stop) for t, stop in following if text[end:stop].strip()), (None, end))
    return stop if token in tokenizer.added_tokens_decoder else end


def _turn(given: dict[str, Any]) -> dict[str, Any]:
    turn = {key.lower(): value for key, value in given.items() if value is not None}
    role = str(turn.pop("role", None) or turn.pop("from", None)).lower()
    content = turn.pop("content", turn.pop("value", "" if "tool_calls" in turn else None))
    if isinstance(content, list) and all(part.get("type") == "text" for part in content):
        content = "".join(part["text"] for part in content)
    if (role := _ROLES.get(role, role)) not in _KNOWN_ROLES or not isinstance(content, str):
        raise Error(
            'each turn needs a "role" of system, user, assistant or tool, and text as "content".'
        )
    return turn | {"role": role, "content": content}
