"""A tokenizer's chat template, and marks that show where it prints each part of a chat."""

import json
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from acdc.ir.errors import Error
from acdc.runtime.readers.chat import CALLS, Turn, Turns

Tools = list[dict[str, Any]] | None

_MARK = re.compile(r"zqx(\d+)xqz")  # no template escapes, trims or splits this
_DAY = datetime(2024, 7, 26)  # Llama 3's templates print it where they have no clock
_DATE_FIELDS = {f"%{x}": _DAY.strftime(f"%{x}") for x in "aAbBcdDeFHIjmMpSTwxXyYzZ"}
_DATE_FIELDS |= {"%-d": str(_DAY.day), "%-m": str(_DAY.month)}
# transformers hands no function to a template, so this one is written in Jinja.
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace({field!r}, {value!r})" for field, value in _DATE_FIELDS.items())
    + " }}{% endmacro %}\n"
)


class Rendered(NamedTuple):
    text: str
    """The rendered chat, without the marks."""
    places: dict[int, int]
    """The offset at which each mark first stood, by its number."""

    def after(self, number: int) -> str:
        return self.text[self.places[number] :] if number in self.places else ""


class Template:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise Error("the tokenizer has no chat template. Give --processor one that has.")
        self.tokenizer = tokenizer

    def text(self, said: Turns, tools: Tools = None, prompts: bool = False) -> str:
        """Renders a chat. With `prompts`, the text ends with the opening of the model's reply."""
        if any(CALLS in turn for turn in said) and self._takes_encoded_arguments:
            said = list(map(_with_encoded_arguments, said))
        return self._applied(said, tools, prompts)

    def render(self, said: Turns, tools: Tools = None, prompts: bool = False) -> Rendered:
        pieces, length = _MARK.split(self.text(said, tools, prompts)), 0
        places: dict[int, int] = {}
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            length += len(piece)
            places.setdefault(int(number), length)
        return Rendered("".join(pieces[::2]), places)

    def _applied(self, said: Turns, tools: Tools, prompts: bool = False) -> str:
        source = self.tokenizer.get_chat_template(tools=tools)
        source = _STOPPED_CLOCK * ("strftime_now" in source) + source
        given = {"tools": tools, "chat_template": source, "add_generation_prompt": prompts}
        try:
            return str(self.tokenizer.apply_chat_template(said, tokenize=False, **given))
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            raise Error(
                f"the chat template refuses it: {str(error).rstrip('.!')}. Change the row, or give "
                "--processor a tokenizer with another template."
            ) from error

    @cached_property
    def _takes_encoded_arguments(self) -> bool:
        """Whether the template wants a call's arguments as JSON text. Most encode them."""
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
        question, reply = turn_of("user", "?"), turn_of("assistant", "") | {CALLS: [call]}
        with suppress(Error):
            return "{'x': 1}" in self._applied([question, reply], None)
        with suppress(Error):
            return '{"x": 1}' in self._applied([question, _with_encoded_arguments(reply)], None)
        return False


def turn_of(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def marked(value: Any, number: int) -> Any:
    """Appends a mark to each text in `value`, before its trailing spaces.

    Other values become the mark.
    """
    if isinstance(value, dict):
        return {key: marked(x, number) for key, x in value.items()}
    if isinstance(value, list) and value:
        return [marked(x, number) for x in value]
    text = value if isinstance(value, str) else ""
    end = len(text.rstrip())
    return f"{text[:end]}zqx{number}xqz{text[end:]}"


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | changes}


def leading_up(said: Turns) -> list[list[int]]:
    """For each turn, the indices of the few earlier ones that a template needs to print it.

    Rendering just those takes a time that does not grow with the chat.
    """
    first = [0] if said and said[0]["role"] in ("system", "developer") else []
    question: list[int] = []
    since: list[int] = []
    found = []
    for index, turn in enumerate(said):
        found.append([*first, *question, *since] if index else [])
        if turn["role"] == "user":
            question, since = [index], []
        elif turn["role"] == "assistant":
            since = [index]
        elif index not in first:
            since.append(index)
    return found


def _with_encoded_arguments(turn: Turn) -> Turn:
    calls = [
        with_function(call, arguments=json.dumps(call["function"]["arguments"], ensure_ascii=False))
        for call in turn.get(CALLS, ())
    ]
    return turn | {CALLS: calls} if calls else turn
