"""The turns and tools of a conversation, in the one form that chat templates take."""

import json
from collections.abc import Container
from typing import Any

from acdc.ir.errors import Error

Turn = dict[str, Any]
Turns = list[Turn]

CALLS, WEIGHT = "tool_calls", "weight"

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_KNOWN_ROLES = {"assistant", "developer", "function", "ipython", "system", "tool", "user"}
_KEYS_OF_A_CALL = {"function", "id", "index", "name", "type"}


def turns(value: Any, ignored: Container[str] = ()) -> Turns:
    """Parses a conversation in OpenAI's or ShareGPT's form, less the `ignored` fields."""
    listed = _decoded(value, "the conversation")
    if not isinstance(listed, list) or not all(isinstance(turn, dict) for turn in listed):
        raise Error('a conversation is a list of turns, each with a "role" and a "content".')
    return [_turn(given, ignored) for given in listed]


def history(value: Any, ignored: Container[str] = ()) -> Turns:
    """Parses earlier turns: a conversation, or a list of questions with their answers."""
    listed = _decoded(value, "the history")
    if isinstance(listed, list) and all(isinstance(one, list) and len(one) == 2 for one in listed):
        roles = ("user", "assistant")
        listed = [
            {"role": r, "content": x} for one in listed for r, x in zip(roles, one, strict=True)
        ]
    return turns(listed, ignored)


def preceded(said: Turns, system: Any, earlier: Turns) -> Turns:
    """Puts the system turn and the history, which other columns may hold, before the turns."""
    own = said[:1] if said and said[0]["role"] == "system" else []
    if own and system is not None and own[0]["content"].strip() != str(system).strip():
        raise Error("its system turn and its column 'system' differ. Keep one of them.")
    first = own or ([] if system is None else [{"role": "system", "content": str(system)}])
    return [*first, *earlier, *said[len(own) :]]


def tools(value: Any) -> list[dict[str, Any]]:
    return _objects(value, "'tools'")


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(x) for key, x in value.items() if x is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def is_learnt(turn: Turn) -> bool:
    return bool(turn["role"] == "assistant" and turn.get(WEIGHT, 1))


def _turn(given: Turn, ignored: Container[str]) -> Turn:
    turn = {key.lower(): value for key, value in given.items() if value is not None}
    role = str(turn.pop("role", None) or turn.pop("from", None)).lower()
    content = turn.pop("content", turn.pop("value", "" if turn.get(CALLS) else None))
    if isinstance(content, list) and all(part.get("type") == "text" for part in content):
        content = "".join(part["text"] for part in content)
    if (role := _ROLES.get(role, role)) not in _KNOWN_ROLES or not isinstance(content, str):
        raise Error(
            'each turn needs a "role" of system, user, assistant or tool, and text as "content".'
        )
    if turn.get(WEIGHT, 1) not in (0, 1):
        raise Error(
            f'a turn\'s "weight" must be 0 or 1, not {turn[WEIGHT]!r}. To weigh a whole row, give '
            "it a column sample_weight."
        )
    if turn.get(CALLS):
        turn[CALLS] = list(map(_call, _objects(turn[CALLS], repr(CALLS))))
    # Templates ask whether a field is there, so an empty one must go.
    kept = (key for key in turn if key in (CALLS, WEIGHT) or key not in ignored)
    fields = {key: turn[key] for key in kept if turn[key] not in ("", [], {})}
    return fields | {"role": role, "content": content}


def _call(given: dict[str, Any]) -> dict[str, Any]:
    """Normalizes a tool call. JSON arguments are decoded: a template would encode them again."""
    call = {key: value for key, value in given.items() if value is not None}
    if "function" not in call:
        call["function"] = {key: call.pop(key) for key in ("name", "arguments") if key in call}
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Error('each tool call needs a "function" with a "name" and its "arguments".')
    if "arguments" not in function and (others := {*call, *function} - _KEYS_OF_A_CALL):
        raise Error(f'a tool call has {min(others)!r}. Name it "arguments", inside its "function".')
    what = f'the "arguments" of its call of {function["name"]!r}'
    if not isinstance(arguments := _decoded(function.get("arguments") or {}, what), dict):
        raise Error(f"{what} must be an object, with a name for each.")
    return {"type": "function"} | call | {"function": function | {"arguments": arguments}}


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    listed = _decoded(value, what)
    found = [_decoded(one, what) for one in (listed if isinstance(listed, list) else [listed])]
    if not all(isinstance(one, dict) for one in found):
        raise Error(f"{what} must be a list of objects.")
    return found


def _decoded(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise Error(f"cannot read {what} as JSON ({error}). Mend it, or remove the row.") from None
