"""What is learnt from a chat and what is refused, in short templates with real ones' traits."""

import json
from datetime import datetime
from itertools import groupby
from pathlib import Path

import language
import pyarrow
import pyarrow.parquet
import pytest
from transformers.utils import chat_template_utils

import acdc
from acdc.runtime.readers import chat, chat_parts
from acdc.runtime.readers.chat_replies import Replies
from acdc.runtime.readers.chat_template import Template
from acdc.runtime.readers.tokens import Tokens


def each(body, before="", after=""):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + after


PLAIN = language.TEMPLATE
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ ARGUMENTS }}){% endfor %}"
WITH_TOOLS = each(
    "<s>{{ m.role }}:{{ m.content }}" + CALLS + "</s>",
    "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}",
    "{% if add_generation_prompt %}<s>assistant:{% endif %}",
)
ENCODES = WITH_TOOLS.replace("ARGUMENTS", "c.function.arguments | tojson")
# As Mistral's: turns must alternate, calls apart, and only an open question gets the system's text.
BRACKETS = each(
    "{% if m.role == 'user' %}[Q]{% if loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content }}; {% endif %}{{ m.content }}[/Q]"
    "{% elif m.tool_calls %}[CALL]{{ m.tool_calls[0].function | tojson }}</s>"
    "{% elif m.role == 'assistant' %}{% if loop.previtem.role == 'assistant' %}"
    "{{ raise_exception('Turns must alternate!') }}{% endif %}{{ m.content }}</s>"
    "{% elif m.role == 'tool' %}[R]{{ m.content }}[/R]{% endif %}"
)
# As gpt-oss's: a result needs its call, only the last reply has reasoning, and ends differ.
CHANNELS = each(
    "{% if m.role == 'tool' %}<go>{{ loop.previtem.tool_calls[0].function.name }}:{{ m.content }}"
    "<end>{% elif m.role != 'assistant' %}<go>{{ m.role }}:{{ m.content }}<end>"
    "{% elif m.tool_calls %}<go>me to={{ m.tool_calls[0].function.name }}:"
    "{{ m.tool_calls[0].function.arguments | tojson }}<call>"
    "{% elif loop.last %}{% if m.thinking %}<go>me/think:{{ m.thinking }}<end>{% endif %}"
    "<go>me/final:{{ m.content }}<exit>{% else %}<go>me/final:{{ m.content }}<end>{% endif %}",
    "<go>system:Hello<end>",
    "{% if add_generation_prompt %}<go>me{% endif %}",
)
FORGETS = each("<s>{{ m.content if loop.last else m.content.split('</think>')[-1] }}</s>")
ONLY_TWO_ROLES = each("{% if m.role in ['user', 'assistant'] %}<s>{{ m.content }}</s>{% endif %}")


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def talk(*texts):
    return list(map(turn, ("user", "assistant") * len(texts), texts))


def calling(*arguments, content=None):
    functions = ({"name": f"f{n}", "arguments": x} for n, x in enumerate(arguments))
    return turn("assistant", content, tool_calls=[{"id": "1", "function": f} for f in functions])


def decoded(tokenizer, ids, counts):
    """With what is learnt in guillemets."""
    runs = groupby(zip(ids, counts, strict=True), lambda pair: pair[1])
    texts = ((counted, tokenizer.decode([token for token, _ in run])) for counted, run in runs)
    return "".join(f"«{text}»" if counted else text for counted, text in texts)


def learnt(source, said, tools=None, added=(), stops=()):
    tokenizer = language.tokenizer(chat_template=source)
    tokenizer.add_tokens(list(added))
    replies = Replies(Template(tokenizer), tokenizer.convert_tokens_to_ids(list(stops)))
    said, _ = chat_parts.shown(replies.template, chat.turns(said), tools)
    return decoded(tokenizer, *replies.tokenized(said, tools, 0))


@pytest.mark.parametrize("added", [(), ("<user>", "<assistant>", "<end>", "<eot>", "<exit>")])
@pytest.mark.parametrize(
    ("end", "after", "wanted"),
    [
        ("<end> ", "", "<user>a<end> <assistant>«b<end>» <user>c<end> <assistant>«d<end>» "),
        (
            "<end><eot>",
            "",
            "<user>a<end><eot><assistant>«b<end><eot>»<user>c<end><eot><assistant>«d<end><eot>»",
        ),
        ("<end>", "</s>", "<user>a<end><assistant>«b<end>»<user>c<end><assistant>«d<end>»</s>"),
        (
            "<end>",
            "<assistant>",
            "<user>a<end><assistant>«b<end>»<user>c<end><assistant>«d<end>»<assistant>",
        ),
        (
            "{{ '' if m.role == 'user' else '<exit>' if loop.last else '<end>' }}",
            "",
            "<user>a<assistant>«b<end>»<user>c<assistant>«d<exit>»",
        ),
        ("{{ '\n' }}", "", "<user>a\n<assistant>«b\n»<user>c\n<assistant>«d\n»"),
        ("", "</s>", "<user>a<assistant>«b»<user>c<assistant>«d</s>»"),
    ],
)
def test_the_end_of_a_turn_is_learnt_and_the_next_header_is_not(end, after, wanted, added):
    source = each("<{{ m.role }}>{{ m.content }}" + end, after=after)
    assert learnt(source, talk(*"abcd"), added=added) == wanted


def test_a_header_is_learnt_if_the_model_stops_at_it():
    found = learnt(
        each("<{{ m.role }}>{{ m.content }}"), talk(*"abc"), None, ["<user>"], ["<user>"]
    )
    assert found == "<user>a<assistant>«b<user>»c"


AGENT = [*talk("q"), calling('{"é": null}'), turn("tool", "r", name="f0"), turn("assistant", "a")]


@pytest.mark.parametrize(
    ("source", "said", "wanted"),
    [
        (ONLY_TWO_ROLES, talk("a", " b ", "", ""), "<s>a</s><s>« b </s>»<s></s><s>«</s>»"),
        (ONLY_TWO_ROLES, talk("", "a", "b")[1:], "<s>«a</s>»<s>b</s>"),
        (ONLY_TWO_ROLES, [*talk("a", "b"), turn("assistant", "c")], "<s>a</s><s>«b</s>»<s>«c</s>»"),
        (
            ONLY_TWO_ROLES,
            [*talk("a"), turn("assistant", "b", weight=0, tool_calls=[]), *talk("c", "d")],
            "<s>a</s><s>b</s><s>c</s><s>«d</s>»",
        ),
        *(
            (
                WITH_TOOLS.replace("ARGUMENTS", arguments),
                AGENT,
                '<s>user:q</s><s>assistant:«f0({"é": null})</s>»<s>tool:r</s><s>assistant:«a</s>»',
            )
            for arguments in (
                "c.function.arguments | tojson",
                "c.function.arguments",
                "'' + c.function.arguments",
            )
        ),
        (BRACKETS, [turn("system", "s"), *talk(*"abcd")], "[Q]a[/Q]«b</s>»[Q]s; c[/Q]«d</s>»"),
        (
            BRACKETS,
            AGENT,
            '[Q]q[/Q]«[CALL]{"name": "f0", "arguments": {"é": null}}</s>»[R]r[/R]«a</s>»',
        ),
        (
            CHANNELS,
            talk(*"abcd"),
            "<go>system:Hello<end><go>user:a<end><go>me/final:«b<end>»"
            "<go>user:c<end><go>me/final:«d<exit>»",
        ),
        (
            CHANNELS,
            [*AGENT[:3], turn("assistant", "a", thinking="old"), *AGENT[:1]],
            '<go>system:Hello<end><go>user:q<end><go>me« to=f0:{"é": null}<call>»<go>f0:r<end>'
            "<go>me«/final:a<end>»<go>user:q<end>",
        ),
        (
            CHANNELS,
            [*talk("q"), turn("assistant", "a", thinking="t")],
            "<go>system:Hello<end><go>user:q<end><go>me«/think:t<end><go>me/final:a<exit>»",
        ),
        (
            FORGETS,
            talk("a", "<think>1</think>b", "c", "<think>2</think>d"),
            "<s>a</s><s>«b</s>»<s>c</s><s>«<think>2</think>d</s>»",
        ),
        (
            each("<s>{{ 'Asked: ' if m.content.endswith('?') }}{{ m.content }}</s>"),
            talk("a?", "b", "c?", "d"),
            "<s>Asked: a?</s><s>«b</s>»<s>Asked: c?</s><s>«d</s>»",
        ),
    ],
)
def test_what_the_assistant_says_is_learnt(source, said, wanted):
    assert learnt(source, said) == wanted


@pytest.mark.parametrize(
    ("source", "said", "message"),
    [
        (PLAIN, AGENT, "drops the call of 'f0' in the assistant turn 2. Write the call as"),
        (CHANNELS, [*talk("q"), calling({}, {})], "drops the call of 'f1'"),
        (WITH_TOOLS.replace("ARGUMENTS", "''"), AGENT, "drops the arguments of the call of 'f0'"),
        (BRACKETS, [*talk("q"), calling({}, content="Wait")], "drops the text beside the call"),
        (ONLY_TWO_ROLES, [turn("developer", "d"), *talk(*"ab")], "drops the developer turn 1"),
        (ONLY_TWO_ROLES, [turn("system", "s"), *talk(*"ab")], "drops the system turn 1"),
        (PLAIN, [turn("assistant", "a", thinking="t"), *talk(*"ab")], "--column ignore=thinking"),
        (PLAIN, [*talk("q"), turn("assistant", "a", train=False)], "drops 'train' of the assist"),
        (
            each("{{ m.content.split('</think>')[-1] }}</s>"),
            talk("q", "<think>t</think>a"),
            "drops the reasoning in the assistant turn 2",
        ),
        ("{{ messages[-1].content }}", talk("", "a", "", "b"), "drops the assistant turn 2"),
        (BRACKETS, [*talk(*"ab"), turn("assistant", "c")], "refuses it: Turns must alternate. Ch"),
        (PLAIN, [*talk("q"), turn("assistant", "a", weight=0.5)], "must be 0 or 1, not 0.5"),
        (PLAIN, [*talk("q"), turn("assistant", "a", weight=0)], "nothing to learn"),
        (ENCODES, [*talk("q"), calling('{"a": ')], 'cannot read the "arguments" of its call of'),
        (ENCODES, [turn("assistant", "", tool_calls=[{"name": "f", "args": {}}])], "has 'args'"),
    ],
)
def test_what_would_be_lost_is_refused(source, said, message):
    with pytest.raises(acdc.Error, match=message):
        learnt(source, said)


def test_the_work_grows_with_the_number_of_turns_and_not_with_its_square(monkeypatch):
    printed, text = [], Template.text

    def counted(self, said, *arguments):
        printed.append(len(said))
        return text(self, said, *arguments)

    def work(rounds):
        printed.clear()
        replied = [*talk("q"), turn("assistant", "a", thinking="t")]
        learnt(CHANNELS, [*replied * rounds, *talk("q"), *AGENT[1:3] * rounds])
        return sum(printed)

    monkeypatch.setattr(Template, "text", counted)
    assert work(40) < 4.5 * work(10)


class Read(BaseException):
    """Ends a run before it builds a step."""


@pytest.fixture
def read(llama, monkeypatch):
    """What `train` makes of a file's first row."""

    def add_predicted(tokens, ids, counts, row):
        raise Read(decoded(tokens.tokenizer, ids, counts))

    def run(data, source=ENCODES, **flags):
        language.tokenizer(chat_template=source).save_pretrained("tokenizer")
        with pytest.raises(Read) as caught:
            acdc.train(llama[0], data, "out/", optimizer="sgd", processor="tokenizer", **flags)
        return str(caught.value)

    monkeypatch.setattr(Tokens, "add_predicted", add_predicted)
    return run


def lines(*rows):
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return "data.jsonl"


QA = "<s>user:q</s><s>assistant:«a</s>»"
EARLIER = "<s>user:x</s><s>assistant:y</s>"


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"messages": talk(*"qa"), "system": "s"}, f"<s>system:s</s>{QA}"),
        ({"messages": [turn("system", "s"), *talk(*"qa")], "system": "s"}, f"<s>system:s</s>{QA}"),
        ({"instruction": "q", "output": "a", "history": [["x", "y"]]}, EARLIER + QA),
        (
            {"prompt": "q", "response": "a", "history": talk(*"xy"), "system": "s"},
            f"<s>system:s</s>{EARLIER}{QA}",
        ),
        ({"question": "q", "context": "c", "answer": "a"}, QA.replace("q", "q\n\nc")),
        ({"question": "q", "answer": "a", "label": True}, QA),
        ({"messages": talk(*"qa"), "tools": '[{"function": {"name": "f"}}]'}, '{"name": "f"}' + QA),
    ],
)
def test_the_other_columns_are_part_of_the_chat(read, row, wanted):
    assert read(lines(row)) == wanted


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "q", "answer": "a", "label": False}, "'label' would change"),
        ({"messages": talk(*"qa"), "context": "c"}, "'context' would change"),
        ({"messages": [turn("system", "s"), *talk(*"qa")], "system": "t"}, "its system turn and"),
        ({"messages": talk(*"qa"), "tools": [{"name": "f"}]}, "the chat template drops .*'tools'"),
    ],
)
def test_a_column_that_would_be_lost_is_refused_with_its_row(llama, row, message):
    with pytest.raises(acdc.Error, match=f"data.jsonl: line 1: {message}"):
        acdc.train(llama[0], lines(row), "out/", optimizer="sgd")


def test_a_field_can_be_ignored_but_a_weight_cannot(read):
    said = [*talk("x"), turn("assistant", "y", weight=0), turn("user", "q", language="en")]
    data = lines({"messages": [*said, turn("assistant", "a")]})
    assert read(data, column=["ignore=language", "ignore=weight"]) == EARLIER + QA


def test_parquet_adds_no_nulls_and_json_keeps_its_own(read):
    def row(**arguments):
        tool = {"function": {"name": "f0", "parameters": arguments}}
        return {"messages": [*talk("q"), calling(arguments)], "tools": [tool]}

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row(a=1), row(b=2)]), "data.parquet")
    wanted = '{"name": "f0", "parameters": {"a": 1}}<s>user:q</s><s>assistant:«f0({"a": 1})</s>»'
    assert read("data.parquet") == wanted
    assert read(lines(row(a=None))) == wanted.replace("1", "null")


def test_a_run_resumes_on_another_day_and_tells_of_reasoning_left_out(llama, monkeypatch):
    source = "{{ strftime_now('%d %b %Y') }}" + FORGETS
    assert learnt(source, talk(*"ab")) == "26 Jul 2024<s>a</s><s>«b</s>»"
    language.tokenizer(chat_template=source).save_pretrained("tokenizer")
    data = lines({"messages": talk("a", "<think>t</think>b", "c", "d")})
    flags = {"optimizer": "sgd", "lora": "*q_proj", "processor": "tokenizer", "checkpoint": "saved"}
    history = acdc.train(llama[0], data, "out/", **flags)
    assert any("reasoning of earlier turns, in 1 rows" in line for line in history.warnings)

    class Later(datetime):
        @classmethod
        def now(cls):
            return datetime(2099, 1, 1)

    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    assert acdc.train(llama[0], data, "out/", epochs=2, resume=True, **flags).resumed_at == 1
