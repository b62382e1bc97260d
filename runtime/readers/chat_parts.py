"""Refuses a chat of which the template would drop a part: each gets a mark, which must show."""

import re
from typing import Any, NamedTuple

from acdc.ir.errors import Error
from acdc.runtime.readers.chat import CALLS, WEIGHT, Turn, Turns
from acdc.runtime.readers.chat_template import (
    Template,
    Tools,
    leading_up,
    marked,
    turn_of,
    with_function,
)

_NO_PARTS = {"role", "content", CALLS, WEIGHT, "id", "tool_call_id", "timestamp"}
_END_OF_TAGGED_TEXT = re.compile(r"[^>\s]\s*</\w+>")


class _Part(NamedTuple):
    name: str
    remedy: str
    turn: int | None = None
    may_be_reasoning: bool = False


def shown(template: Template, said: Turns, tools: Tools) -> tuple[Turns, bool]:
    """The turns to print, and whether the template leaves out the reasoning of earlier ones."""
    parts = _Parts()
    changed = [parts.of_turn(turn, index) for index, turn in enumerate(said)]
    changed_tools = tools and [parts.of_tool(tool) for tool in tools]
    places = template.render(changed, changed_tools).places
    dropped = {number: part for number, part in enumerate(parts.found) if number not in places}
    before = leading_up(said) if dropped else []
    for number, part in dropped.items():
        if part.turn is not None and part.may_be_reasoning:
            # What a template prints while the turn is the last, it later drops by design.
            ending_there = [changed[index] for index in (*before[part.turn], part.turn)]
            if number in template.render(ending_there, tools).places:
                continue
        if part.turn == 0 and (joined := _system_in_question(template, said)):
            return shown(template, joined, tools)
        raise Error(
            f"the chat template drops {part.name}. {part.remedy}, or give --processor a tokenizer "
            "whose template prints that."
        )
    return said, bool(dropped)


class _Parts:
    """Makes marked copies of turns and tools. A mark's number is its part's index in `found`."""

    def __init__(self) -> None:
        self.found: list[_Part] = []

    def of_turn(self, turn: Turn, index: int) -> Turn:
        role, content, changed = turn["role"], turn["content"], dict(turn)
        where, is_reply = f"the {role} turn {index + 1}", role == "assistant"
        if is_reply and (tagged := _END_OF_TAGGED_TEXT.search(content)):  # as in <think>
            part = _Part(f"the reasoning in {where}", "Remove it", index, True)
            end = tagged.start() + 1
            content = self._marked(content[:end], part) + content[end:]
        if content.strip():
            part = _Part(where, "Give it another role, remove it", index)
            if CALLS in turn:
                part = _Part(f"the text beside the call in {where}", "Remove it", index, True)
            changed["content"] = self._marked(content, part)
        # A tool's name only repeats that of its call.
        unsaid = _NO_PARTS | {"name"} if role in ("tool", "function", "ipython") else _NO_PARTS
        for key in (key for key in turn if key not in unsaid):
            remedy = f"Give --column ignore={key} to train without it"
            part = _Part(f"{key!r} of {where}", remedy, index, is_reply)
            changed[key] = self._marked(turn[key], part)
        if CALLS in turn:
            changed[CALLS] = [self._of_call(call, where) for call in turn[CALLS]]
        return changed

    def of_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool.get("function", tool)
        remedy = "Describe the tools in the system turn and give --column ignore=tools"
        name = self._marked(function.get("name"), _Part("the row's 'tools'", remedy))
        return with_function(tool, name=name) if "function" in tool else tool | {"name": name}

    def _of_call(self, call: dict[str, Any], where: str) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        what, remedy = f"the call of {name!r} in {where}", 'Write the call as its "content"'
        name = self._marked(name, _Part(what, remedy))
        part = _Part(f"the arguments of {what}", remedy)
        arguments = arguments and self._marked(dict.fromkeys(arguments), part)
        return with_function(call, name=name, arguments=arguments)

    def _marked(self, value: Any, part: _Part) -> Any:
        self.found.append(part)
        return marked(value, len(self.found) - 1)


def _system_in_question(template: Template, said: Turns) -> Turns | None:
    """The turns with the system's text moved into the last question, if the template does so.

    Mistral's templates do, but only until that question has a reply.
    """
    questions = [index for index, turn in enumerate(said) if turn["role"] == "user"]
    if said[0] != turn_of("system", said[0]["content"]) or not questions:
        return None
    apart = [turn_of("system", marked("a", 0)), turn_of("user", marked("b", 1))]
    text, places = template.render(apart, prompts=True)
    joint = text[places.get(0, 0) : places.get(1, 0) - 1]
    if template.text([turn_of("user", f"a{joint}b")], prompts=True) != text or 0 not in places:
        return None
    last = questions[-1]
    question = said[last] | {"content": said[0]["content"] + joint + said[last]["content"]}
    return [*said[1:last], question, *said[last + 1 :]]
