"""Training from files of text, beside transformers on the same tokens."""

import copy
import json
import shutil
from pathlib import Path

import language
import numpy as np
import onnx
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from click.testing import CliRunner
from language import lines

import acdc
from acdc.cli.main import main

TOKENIZER = language.tokenizer(chat_template=language.TEMPLATE)
SGD = {"optimizer": "sgd", "lr": 0.1, "threads": 1}


def chat(*texts):
    turns = zip(("user", "assistant") * len(texts), texts, strict=False)
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def loss_on(model, *marked):
    """In each text, what stands in brackets is to be predicted."""
    total, count = 0, 0
    for text in marked:
        pieces = [TOKENIZER(piece).input_ids for piece in text.replace("]", "[").split("[")]
        ids = torch.tensor([[token for piece in pieces for token in piece]])
        labels = [t if n % 2 else -100 for n, piece in enumerate(pieces) for t in piece]
        terms = sum(label != -100 for label in labels[1:])
        total += model(ids, labels=torch.tensor([labels])).loss.item() * terms
        count += terms
    return pytest.approx(total / count, rel=1e-5)


HI = "<s>user\nHi</s>\n<s>assistant\n[Hé</s>]\n"


@pytest.mark.parametrize(
    ("rows", "marked"),
    [
        (
            [chat("Hi", "Hé"), chat("assistant", " assistant ", "b", "b")],
            [
                HI,
                "<s>user\nassistant</s>\n<s>assistant\n[assistant</s>]\n<s>user\nb</s>\n<s>assistant\n[b</s>]\n",
            ],
        ),
        (
            [{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hé"}]}],
            [HI],
        ),
        ([{"Question": "Hi", "Answer": "Hé"}], [HI]),
        ([chat("Hi", "Hé") | {"system": "Be"}], ["<s>system\nBe</s>\n" + HI]),
        ([{"system": "Be", "query": "Hi", "answer": "Hé"}], ["<s>system\nBe</s>\n" + HI]),
        ([{"instruction": "H", "input": "i", "output": "Hé"}], [HI.replace("Hi", "H\n\ni")]),
        (
            [{"prompt": "1+1=", "completion": "2"}, {"prompt": "a", "completion": " bc"}],
            ["1+1=[2</s>]", "a[ bc</s>]"],
        ),
        (
            [
                {
                    "prompt": chat("x", "y", "Hi")["messages"],
                    "completion": chat("", "Hé")["messages"][1:],
                }
            ],
            ["<s>user\nx</s>\n<s>assistant\ny</s>\n" + HI],
        ),
        ([{"text": "one"}, {"text": "three"}], ["[one</s>]", "[three</s>]"]),
    ],
)
def test_the_loss_is_on_what_the_model_should_say(llama, rows, marked):
    history = acdc.train(llama[0], lines(rows), "out/", lora="*q_proj", **SGD)
    assert history.losses == [loss_on(llama[1], *marked)]


def test_plain_text_is_cut_into_blocks(llama):
    Path("book.txt").write_bytes("abcd\r\nefghij".encode("utf-8-sig"))
    history = acdc.train(llama[0], "book.txt", "out/", max_length=4, lora="*q_proj", **SGD)
    assert history.losses == [loss_on(llama[1], "[abcd]", "[\nefg]", "[hij]")]


def test_rows_that_are_cut_are_counted(llama):
    rows = [chat("Hi", "a" * 99), chat("a" * 99, "b"), chat("Hi", "b"), chat("Hi", "c" * 99)]
    history = acdc.train(llama[0], lines(rows), "out/", lora="*q_proj", **SGD)
    assert history.warnings == [
        "data.jsonl: Cut 2 rows to 96 tokens. See --max-length.",
        "data.jsonl: Left out 1 rows with no answer in the first 96 tokens. See --max-length.",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "line 3 is not one whole JSON object"),
        ('{"messages": "hello"}', "line 3: "),
        ('{"other": 1}', "line 3: 'messages' is empty"),
        ('{"messages": [{"role": "asistant", "content": "a"}]}', "line 3: each turn needs"),
        (json.dumps(chat("Hi")), "line 3: the assistant says nothing"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_written(llama, line, message):
    Path("data.jsonl").write_text(f"{json.dumps(chat('a', 'b'))}\n\n{line}\n")
    with pytest.raises(acdc.Error, match=f"data.jsonl: {message}"):
        acdc.train(llama[0], "data.jsonl", "out/", **SGD)
    assert [path.name for path in Path().iterdir()] == ["data.jsonl"]


def test_a_masked_model_is_not_taught_the_token_that_it_sees(bert):
    Path("book.txt").write_text("words")
    with pytest.raises(acdc.Error, match="predicts the next token"):
        acdc.train(bert[0], "book.txt", "out/", **SGD)


def test_a_resumed_run_on_a_file_ends_with_the_same_bytes(llama):
    data = lines([chat("q" * n, "a" * (9 - n)) for n in range(1, 9)] * 2)
    flags = {"batch_size": 3, "epochs": 2, "validation": 0.25, "lora": "*v_proj", **SGD}
    whole = acdc.train(llama[0], data, "whole/", **flags)
    flags["checkpoint"] = "saved.safetensors"
    acdc.train(llama[0], data, "out/", callback=lambda at: at["step"] == 6 and "stop", **flags)
    resumed = acdc.train(llama[0], data, "out/", resume=True, **flags)
    assert (resumed.resumed_at, resumed.epochs) == (6, whole.epochs)
    assert Path("out/model.onnx").read_bytes() == Path("whole/model.onnx").read_bytes()


REVIEWS = [
    ("good, very good", "up"),
    ('a "bad" one', "down"),
    ("fine\nenough", "up"),
    ("nö", "down"),
]
CLEAN = 'text,label\n"good, very good",up\n"a ""bad"" one",down\n"fine\nenough",up\nnö,down\n'


def pooled(model, text):
    return model(torch.tensor([TOKENIZER(text).input_ids]))[0].mean(1)


def test_a_head_learns_as_in_pytorch_and_its_classes_are_named(bert):
    Path("data.csv").write_text(CLEAN, encoding="utf-8")
    command = f"train {bert[0]} --data data.csv -o out/ --head auto --optimizer sgd"
    command += " --lr 0.05 --epochs 3"
    printed = CliRunner().invoke(main, command).output
    assert "Trained 34 parameters" in printed and "Classes: 'down', 'up'." in printed
    start = acdc.rewrite(bert[0] / "model.onnx", head=2).model.graph.initializers
    layer = torch.nn.Linear(16, 2)
    layer.load_state_dict(
        {n: torch.tensor(start[f"head.{n}"].const_value.numpy()) for n in ("weight", "bias")}
    )
    features = torch.cat([pooled(bert[1], text) for text, _ in REVIEWS]).detach()
    optimizer = torch.optim.SGD(layer.parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(layer(features), torch.tensor([1, 0, 1, 0])).backward()
        optimizer.step()
    found = language.run("out/model.onnx", [TOKENIZER("nö").input_ids])
    np.testing.assert_allclose(found, layer(features[3:]).detach(), atol=1e-4)
    assert json.loads(Path("out/config.json").read_text())["id2label"] == {"0": "down", "1": "up"}
    notes = {entry.key: entry.value for entry in onnx.load("out/model.onnx").metadata_props}
    assert notes == {"acdc.classes": '["down", "up"]'}
    again = acdc.train("out", "data.csv", "again/", **SGD)  # by the names, with no new head
    wanted = torch.nn.functional.cross_entropy(layer(features), torch.tensor([1, 0, 1, 0]))
    assert again.losses == pytest.approx([wanted.item()], rel=1e-4)


def test_every_way_to_save_a_table_gives_the_same_run(bert):
    semicolons = "Review ; SENTIMENT\n\ngood, very good;Up\n"
    semicolons += '"a ""bad"" one";down \n;\n"fine\nenough";UP\nnö;down'
    saved = {
        "clean.csv": CLEAN.encode(),
        "excel.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        "wide.tsv": semicolons.replace(";", "\t").encode("utf-16"),
        "semicolons.CSV": f"sep=;\n{semicolons}".encode(),
        "pandas.csv": ',y,words\n0,up,"good, very good"\n1,down,a "bad" one\n'
        '2,up,"fine\nenough"\n3,down,nö'.encode(),
        "list.json": json.dumps([{"text": t, "label": y} for t, y in REVIEWS], indent=2).encode(),
    }
    for name, content in saved.items():
        Path(name).write_bytes(content)
    table = pyarrow.Table.from_pylist([{"sentence": t, "class": y} for t, y in REVIEWS])
    pyarrow.parquet.write_table(table, "table.parquet")
    runs = [
        acdc.train(bert[0], f, "out/", head="auto", epochs=2, **SGD)
        for f in (*saved, "table.parquet")
    ]
    assert len({tuple(run.losses) for run in runs}) == 1


def test_the_contrastive_loss_follows_pytorch_and_equal_texts_are_no_negatives(bert):
    pairs = [("cat", "a pet"), ("oak", "a tall tree"), ("dog", "a pet")]
    data = lines({"query": a, "document": b} for a, b in pairs)
    vectors = torch.cat([pooled(bert[1], text) for pair in pairs for text in pair])
    unit = torch.nn.functional.normalize(vectors)
    logs = (unit @ unit.T / 0.1).fill_diagonal_(-1e9).log_softmax(1)
    groups = torch.tensor([0, 0, 1, 1, 0, 0])
    wanted = (groups[:, None] == groups).fill_diagonal_(False)
    flags = SGD | {"lr": 0.01, "loss": "contrastive", "temperature": 0.1, "epochs": 3}
    history = acdc.train(bert[0], data, "out/", **flags)
    assert history.losses[0] == pytest.approx(
        -((logs * wanted).sum(1) / wanted.sum(1)).mean().item(), rel=1e-4
    )
    assert history.losses[2] < history.losses[0]


@pytest.mark.parametrize("lora", [(), ("*.q", "*lm_head")])
def test_an_encoder_and_its_decoder_train_as_one_and_every_file_follows(t5, lora):
    shutil.copytree(t5[0], "t5")
    follower = onnx.load("t5/decoder_model.onnx")
    renamed = {tensor.name: f"w{n}" for n, tensor in enumerate(follower.graph.initializer)}
    for tensor in follower.graph.initializer:
        tensor.name = renamed[tensor.name]
    for node in follower.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    onnx.save(follower, "t5/decoder_with_past_model.onnx")
    data = lines([{"source": "one", "target": "eins"}, {"source": "eleven", "target": "elf"}])
    history = acdc.train("t5", data, "out/", epochs=2, validation=data, lora=lora, **SGD)

    batch = TOKENIZER(
        ["one", "eleven"], text_target=["eins", "elf"], padding=True, return_tensors="pt"
    )
    batch["labels"][batch["labels"] == 0] = -100
    model = copy.deepcopy(t5[1])
    optimizer = torch.optim.SGD(model.parameters(), SGD["lr"])
    for found in history.losses[: 1 if lora else 2]:
        (loss := model(**batch).loss).backward()
        assert found == pytest.approx(loss.item(), rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()

    ids, mask = batch["input_ids"].numpy(), batch["attention_mask"].numpy()
    states = language.run("out/encoder_model.onnx", ids, attention_mask=mask)
    for name in ("decoder_model", "decoder_with_past_model"):
        given = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
        logits = language.run(f"out/{name}.onnx", model._shift_right(batch["labels"]), **given)
        loss = torch.nn.functional.cross_entropy(torch.tensor(logits).mT, batch["labels"])
        assert loss.item() == pytest.approx(history.epochs[-1].validation_loss, rel=1e-4)
    assert history.epochs[-1].validation_loss < history.losses[0] - 0.01


def test_a_collators_labels_give_the_decoder_its_tokens(t5):
    rows = [TOKENIZER("one", text_target="eins"), TOKENIZER("eleven", text_target="elf")]
    batch = transformers.DataCollatorForSeq2Seq(TOKENIZER)(rows)
    history = acdc.train(t5[0], [batch], "out/", loss="cross-entropy", lora="*.q", **SGD)
    assert history.losses == pytest.approx([t5[1](**batch).loss.item()], rel=1e-4)


def test_a_collators_labels_do_not_teach_a_language_model_to_copy(llama):
    collator = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
    batch = collator([TOKENIZER("one"), TOKENIZER("eleven")])
    with pytest.raises(acdc.Error, match="Give --shift"):
        acdc.train(llama[0], [batch], "out/", loss="cross-entropy", **SGD)


def test_a_first_try_is_told_what_it_lacks(bert):
    data = lines([{"text": "one", "label": 0}, {"text": "two", "label": 1}])
    for model, source, remedy in (
        (bert[0], data, "Give --head"),
        (bert[0], ".", "Give --head"),
        ("google-bert/bert-base-uncased", data, "must be exported first"),
    ):
        with pytest.raises(acdc.Error, match=remedy):
            acdc.train(model, source, "out/", **SGD)


def test_pairs_train_a_model_whose_batch_is_fixed(bert):
    fixed = acdc.rewrite(
        bert[0] / "model.onnx",
        shape=[
            "batch=1",
            *(f"{name}_length=8" for name in ("input_ids", "attention_mask", "token_type_ids")),
        ],
    ).to_proto()
    data = lines([{"query": "a" * n, "passage": "b" * n} for n in range(1, 5)])
    flags = {"processor": str(bert[0]), **SGD, "lr": 1e-3}
    found, wanted = (
        acdc.train(m, data, "out.onnx", **flags) for m in (fixed, bert[0] / "model.onnx")
    )
    assert found.losses == pytest.approx(wanted.losses, rel=1e-4)
