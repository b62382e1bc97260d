"""Which tokens of a chat the assistant says. Few templates tell, so short trials find out."""

import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error
from acdc.runtime.readers.chat import CALLS, WEIGHT, Turn, Turns, is_learnt
from acdc.runtime.readers.chat_template import (
    Rendered,
    Template,
    Tools,
    leading_up,
    marked,
    turn_of,
    with_function,
)

_STAND_IN = turn_of("assistant", "\ue000")  # from Unicode's private area
_FOLLOW_UP = turn_of("user", "?")
_WORD = re.compile(r"<[^<>\s]*>|\[[^][\s]*\]|\w+|.", re.DOTALL)  # a tag counts as one
_SPACES = re.compile(r"\s*")


class Replies:
    def __init__(self, template: Template, stops: Sequence[int]) -> None:
        """`stops` are the tokens at which the model stops, beside the tokenizer's own."""
        self.template, self._tokenizer = template, template.tokenizer
        added = self._tokenizer.added_tokens_decoder
        self._stops = [str(added[x]) for x in (self._tokenizer.eos_token_id, *stops) if x in added]

    def tokenized(self, said: Turns, tools: Tools, first: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The token ids, and a mask of the replies from the turn `first` on, with their ends."""
        learnt = [index for index in range(first, len(said)) if is_learnt(said[index])]
        if not learnt:
            raise Error(
                'the assistant says nothing in it, or only with a "weight" of 0, so there is '
                "nothing to learn. Remove the row."
            )
        text = self.template.text(said, tools)
        found = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        starts, ends = np.reshape(found["offset_mapping"], (-1, 2)).T
        spans = self._spans(text, said, tools, learnt)
        # A token is said if more spans have started before its end than have ended by its start.
        started = np.searchsorted(np.sort(spans[:, 0]), ends, "left")
        ended = np.searchsorted(np.sort(spans[:, 1]), starts, "right")
        return np.array(found["input_ids"], np.int64), started > ended

    def _spans(self, text: str, said: Turns, tools: Tools, learnt: list[int]) -> NDArray[Any]:
        changed = [_with_marks(turn, index) for index, turn in enumerate(said)]
        whole, leading, spans = self.template.render(changed, tools), leading_up(said), []
        replies = (turn for turn in said if turn["role"] == "assistant")
        has_choice = bool(tools) or any(map(_has_fields, replies))
        for index in learnt:
            before, is_last = [changed[i] for i in leading[index]], index == len(said) - 1
            start = self._start(whole, before, tools, is_last, has_choice)
            spans.append((start, self._end(whole, [*before, changed[index]], tools, index, start)))
        return np.array(spans) if whole.text == text else _moved(spans, whole.text, text)

    def _start(
        self, whole: Rendered, before: Turns, tools: Tools, is_last: bool, has_choice: bool
    ) -> int:
        """The offset at which a reply starts: where a rendering with another reply diverges."""
        trial = self.template.render([*before, _STAND_IN, *[_FOLLOW_UP] * (not is_last)], tools)
        shared = (number for number in trial.places if number in whole.places)
        mark = max(shared, key=trial.places.__getitem__, default=None)
        place, opening = (
            (0, trial.text) if mark is None else (whole.places[mark], trial.after(mark))
        )
        if has_choice and mark is not None:
            # What opens a plain reply is learnt too, or calls and reasoning would have no rival.
            prompt = self.template.render(before, tools, prompts=True).after(mark)
            if prompt != self.template.render(before, tools).after(mark):
                opening = prompt
        return place + len(_shared_start(opening, whole.text[place : place + len(opening)]))

    def _end(self, whole: Rendered, said: Turns, tools: Tools, index: int, start: int) -> int:
        """The offset at which the last of `said` ends, after the token that makes a model stop."""
        marks = [number for number in (2 * index, 2 * index + 1) if number in whole.places]
        mark = max(marks, key=whole.places.__getitem__, default=None)
        end = start if mark is None else whole.places[mark]
        if mark is not None and _has_fields(said[-1]):
            rest = self.template.render(said, tools).after(mark)
            rest = _shared_words(rest, whole.text[end : end + 2 * len(rest)])
            for ending in (x for x in self._endings if x.strip() and x in rest):
                return end + rest.rindex(ending) + len(ending)
            if (rest := rest.rstrip()).endswith(tuple(self._stops)):
                return end + len(rest)
            end += len(rest)
        spaces = _SPACES.match(whole.text, end)
        for ending in (*self._stops, *self._endings):
            place = spaces.end() if spaces and ending.strip() else end
            if whole.text.startswith(ending, place):
                return place + len(ending)
        return end

    @cached_property
    def _endings(self) -> list[str]:
        """The texts that end a reply: in the middle of a chat, and at its end."""
        roles = ("user", "assistant", "user")
        said = [turn_of(role, marked("x", number)) for number, role in enumerate(roles)]
        asked, answered = (self.template.render(said[:count]) for count in (1, 2))
        last, asked_again = answered.after(1), self.template.render(said)
        between = asked_again.text[asked_again.places.get(1, 0) : asked_again.places.get(2, 1) - 1]
        if last.strip() and answered.after(0).startswith(f"{last}x"):
            # It opens the next reply even unasked, and that header is no part of the end.
            return [next(word for word in _WORD.findall(last) if word.strip())]

        def candidates() -> Iterator[str]:
            """Ways to tell the end of a reply from the header of the next question."""
            yield _shared_words(between, last)
            yield _shared_words(between, asked.after(0))
            header = _WORD.findall(asked.text[: asked.places.get(0, 1) - 1])
            words = _WORD.findall(between)
            yield "".join(words[: len(words) - len(_shared_start(words[::-1], header[::-1]))])

        usual = next((x for x in candidates() if x.strip()), _shared_words(between, last))
        is_alike = usual.strip() and last.startswith(usual)
        found = [usual] if is_alike else [last, usual]
        return sorted((x.strip() or x for x in found if x), key=str.isspace)


def _has_fields(turn: Turn) -> bool:
    """Whether the turn has more than text, such as tool calls or reasoning."""
    return bool(turn.keys() - {"role", "content", WEIGHT, "id", "timestamp"})


def _with_marks(turn: Turn, index: int) -> Turn:
    """A marked copy of a turn. System turns get no mark: templates look for switches in them."""
    if turn["role"] in ("system", "developer"):
        return turn
    changed = dict(turn)
    if turn["content"].strip() or CALLS not in turn:
        changed["content"] = marked(turn["content"], 2 * index)
    if CALLS in turn:
        *others, last = turn[CALLS]
        name = marked(last["function"]["name"], 2 * index + 1)
        changed[CALLS] = [*others, with_function(last, name=name)]
    return changed


def _shared_start(a: Any, b: Any) -> Any:
    return os.path.commonprefix([a, b])  # noqa: RUF071  (these are no paths)


def _shared_words(a: str, b: str) -> str:
    return "".join(_shared_start(_WORD.findall(a), _WORD.findall(b)))


def _moved(spans: list[tuple[int, int]], source: str, text: str) -> NDArray[Any]:
    """Maps spans from `source` to `text`, which differ if the marks changed what was printed."""
    old, new = _WORD.findall(source), _WORD.findall(text)
    old_places, new_places = ([0, *accumulate(map(len, words))] for words in (old, new))
    blocks = [(0, 0, 0), *SequenceMatcher(None, old, new).get_matching_blocks()]
    starts = [old_places[first] for first, _, _ in blocks]

    def moved(place: int) -> int:
        first, its_first, size = blocks[bisect_right(starts, place) - 1]
        return min(new_places[its_first] + place - old_places[first], new_places[its_first + size])

    return np.array([(moved(start), moved(end - 1) + 1) for start, end in spans])
