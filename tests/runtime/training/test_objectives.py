"""Each objective's first loss, beside that of transformers or of sentence-transformers."""

import json
import shutil
from pathlib import Path

import encoders
import language
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from encoders import TOKENIZER, classes, encoded
from language import lines
from sentence_transformers import CrossEncoder, SentenceTransformer, cross_encoder
from sentence_transformers.sentence_transformer import losses, modules

import acdc
from acdc.cli.main import main

GENTLE = {"optimizer": "sgd", "lr": 1e-4, "threads": 1}
QUERIES, DOCUMENTS = ["cat", "an oak", "sun"], ["a pet", "a tall tree", "star"]
OTHERS = ["rock", "a fish", "the moon"]


def built(task, *outputs, **settings):
    @pytest.fixture(scope="session")
    def fixture(tmp_path_factory):
        folder = tmp_path_factory.mktemp(task)
        return folder, encoders.bert(folder, task, *outputs, **settings)

    return fixture


tagger = built("ForTokenClassification", **classes("O", "B", "I"))
reader = built("ForQuestionAnswering", ("start_logits", "end_logits"))
classifier = built("ForSequenceClassification", **classes("joy", "fear", "anger"))
reranker = built("ForSequenceClassification", num_labels=1)
filler = built("ForMaskedLM")
encoder = built("Model", ("last_hidden_state",))


@pytest.fixture(scope="session", params=["cls", "mean", "max", "lasttoken"])
def embedder(request, encoder, tmp_path_factory):
    torch.manual_seed(0)
    parts = [modules.Transformer(str(encoder[0])), modules.Pooling(16, request.param)]
    parts += [modules.Dense(16, 8), modules.Normalize()]
    model = SentenceTransformer(modules=parts, prompts={"query": "q: ", "document": "d: "})
    model.save(str(folder := tmp_path_factory.mktemp("embedder")), create_model_card=False)
    (folder / "onnx").mkdir()
    shutil.copy(encoder[0] / "model.onnx", folder / "onnx")
    return folder, model.eval()


def rows(**columns):
    return lines(
        dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    )


def trained(model, data, **flags):
    return acdc.train(model[0], data, "out/", **GENTLE | flags)


def near(loss):
    return [pytest.approx(loss.item(), rel=2e-4)]


def config():
    return json.loads(Path("out/config.json").read_text())


def declaring(model, **changes):
    shutil.copytree(model[0], "changed")
    file = Path("changed/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return "changed", model[1]


WORDS, TAGS = [["Jo", "Lee", "ran"], ["go"]], [["B", "I", "O"], ["O"]]


def test_a_word_is_tagged_at_its_first_token(tagger):
    labels = torch.full((2, 8), -100)
    labels[0, [0, 2, 5]], labels[1, 0] = torch.tensor([1, 2, 0]), 0
    wanted = tagger[1](**encoded(WORDS, is_split_into_words=True), labels=labels).loss
    history = trained(tagger, rows(tokens=WORDS, ner_tags=TAGS))
    assert history.losses == near(wanted)
    assert history.plan.example == "[[J: B]]o[[L: I]]ee[[r: O]]an"
    Path("data.csv").write_text("words,tags\n\"['Jo', 'Lee', 'ran']\",1 2 0\ngo,0")
    numbered = trained(tagger, "data.csv")
    assert numbered.losses == near(wanted) and "0=O, 1=B, 2=I" in numbered.plan.classes
    with pytest.raises(acdc.Error, match="line 1: it has 3 tokens, but 1 tags"):
        trained(tagger, rows(tokens=WORDS, tags=TAGS[::-1]))


def test_an_encoder_becomes_a_tagger(encoder):
    data = rows(tokens=WORDS, tags=TAGS)
    history = trained(encoder, data, head="auto", lr=0.05, epochs=3, validation=data)
    assert language.run("out/model.onnx", [[5, 6]]).shape == (1, 2, 3)
    assert config()["architectures"] == ["BertForTokenClassification"]
    again = acdc.train("out", data, "again/", **GENTLE)
    assert again.losses == pytest.approx([history.epochs[-1].validation_loss], rel=1e-4)


SQUAD = {
    "question": ["Who?", "Why"],
    "context": ["It is Jo, so", "None"],
    "answers": [{"text": ["Jo"], "answer_start": [6]}, {"text": [], "answer_start": []}],
}


def test_spans_follow_transformers(reader):
    ends = {"start_positions": torch.tensor([10, 0]), "end_positions": torch.tensor([11, 0])}
    wanted = reader[1](**encoded(SQUAD["question"], SQUAD["context"]), **ends).loss
    history = trained(reader, rows(**SQUAD))
    assert history.losses == near(wanted) and history.plan.example == "Who?It is [[Jo]], so"
    assert trained(reader, rows(**SQUAD | {"answers": ["Jo", ""]})).losses == near(wanted)
    with pytest.raises(acdc.Error, match="line 1: its context does not hold 'Jo' at 5"):
        trained(reader, rows(**SQUAD | {"answers": [[{"text": "Jo", "answer_start": 5}], []]}))


def test_a_long_context_is_read_in_windows(reader):
    data = rows(question=["?"], context=["a" * 20 + "Jo"], answer=["Jo"])
    found = encoded(["?"] * 3, ["a" * 12, "a" * 12, "a" * 6 + "Jo"])
    ends = {"start_positions": torch.tensor([0, 0, 7]), "end_positions": torch.tensor([0, 0, 8])}
    assert trained(reader, data, max_length=13).losses == near(reader[1](**found, **ends).loss)


@pytest.mark.parametrize(
    "labels",
    [
        [["joy", "anger"], [], ["fear"]],
        [[0, 2], [], [1]],
        [[1, 0, 1], [0, 0, 0], [0, 1, 0]],
        ["joy|anger", "", "fear"],
    ],
)
def test_several_labels_follow_transformers(classifier, labels):
    targets = torch.tensor([[1.0, 0, 1], [0, 0, 0], [0, 1, 0]])
    logits = classifier[1](**encoded(QUERIES)).logits
    wanted = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets)
    is_text = isinstance(labels[0], str)
    model = declaring(classifier, problem_type="multi_label_classification" if is_text else None)
    assert trained(model, rows(text=QUERIES, labels=labels)).losses == near(wanted)
    assert config()["problem_type"] == "multi_label_classification"


def test_several_labels_in_a_table_are_not_taken_for_single_ones(encoder):
    wanted = trained(encoder, rows(text=QUERIES, labels=[["a", "b"], ["b"], ["c"]]), head="auto")
    Path("wide.csv").write_text("text,a,b,c\ncat,1,1,0\nan oak,0,1,0\nsun,0,0,1")
    assert trained(encoder, "wide.csv", head="auto").losses == wanted.losses
    Path("data.csv").write_text("text,labels\ncat,a;b\nan oak,b\nsun,c")
    with pytest.raises(acdc.Error, match="Give --loss bce"):
        trained(encoder, "data.csv", head="auto")
    assert trained(encoder, "data.csv", head="auto", loss="bce").losses == wanted.losses


def test_a_new_head_leaves_no_old_problem_type_or_labels(classifier):
    model = declaring(classifier, problem_type="multi_label_classification")
    trained(model, rows(text=QUERIES, label=["b", "a", "b"]), head="auto")
    assert config()["problem_type"] == "single_label_classification"
    assert config()["label2id"] == {"a": 0, "b": 1}
    trained(model, rows(text=QUERIES, label=[0.5, 2, 1]), head="auto", loss="mse")
    assert (config()["problem_type"], config()["id2label"]) == ("regression", {"0": "LABEL_0"})


def test_a_reranker_follows_sentence_transformers(reranker):
    loss = cross_encoder.losses.BinaryCrossEntropyLoss(CrossEncoder(str(reranker[0])).eval())
    labels = [1] * 3 + [0] * 3
    wanted = loss([QUERIES * 2, DOCUMENTS + OTHERS], torch.tensor(labels))
    for data in (
        {"query": QUERIES * 2, "passage": DOCUMENTS + OTHERS, "label": labels},
        {"query": QUERIES, "positive": DOCUMENTS, "negative": OTHERS},
    ):
        assert trained(reranker, rows(**data)).losses == near(wanted)


def test_a_declared_regressor_gets_the_squared_error(reranker):
    scores = [4.5, 0.0, 2.0]
    wanted = reranker[1](**encoded(QUERIES, DOCUMENTS), labels=torch.tensor(scores)).loss
    data = rows(sentence1=QUERIES, sentence2=DOCUMENTS, score=scores)
    assert trained(declaring(reranker, problem_type="regression"), data).losses == near(wanted)


def features(model, *columns, prompts=("q: ", "d: ", "d: ")):
    pairs = zip(columns, prompts, strict=False)
    return [model.preprocess([prompt + text for text in texts]) for texts, prompt in pairs]


@pytest.mark.parametrize("negatives", [{}, {"negative": OTHERS}])
def test_pairs_follow_sentence_transformers(embedder, negatives):
    loss = losses.MultipleNegativesRankingLoss(embedder[1])
    wanted = loss(features(embedder[1], QUERIES, DOCUMENTS, *negatives.values()), None)
    history = trained(embedder, rows(query=QUERIES, passage=DOCUMENTS, **negatives))
    assert history.losses == near(wanted)


@pytest.mark.parametrize("embedder", ["cls"], indirect=True)
@pytest.mark.parametrize(
    ("column", "scores", "flags", "kind"),
    [
        ("score", [4.2, 0, 3], {}, losses.CoSENTLoss),
        ("is_duplicate", [1, 0, 1], {}, losses.CoSENTLoss),
        ("label", [0.9, 0, 0.3], {"loss": "mse"}, losses.CosineSimilarityLoss),
    ],
)
def test_scored_pairs_follow_sentence_transformers(embedder, column, scores, flags, kind):
    texts = features(embedder[1], QUERIES, DOCUMENTS, prompts=("", ""))
    wanted = kind(embedder[1])(texts, torch.tensor(scores, dtype=torch.float32))
    data = rows(sentence1=QUERIES, sentence2=DOCUMENTS, **{column: scores})
    assert trained(embedder, data, **flags).losses == near(wanted)


def test_an_equal_document_is_no_negative(encoder):
    history = trained(encoder, rows(query=["cat", "dog"], passage=["a pet", "a pet"]))
    assert history.losses == [0]


def test_a_head_learns_from_a_teacher_in_the_teachers_order(classifier, encoder):
    theirs = classifier[1](**encoded(QUERIES)).logits
    Path("texts.txt").write_text("\n".join(QUERIES))
    flags = {"teacher": classifier[0], "temperature": 2.0, "validation": "texts.txt"}
    history = trained(encoder, "texts.txt", head="auto", lr=0.05, epochs=2, **flags)
    assert config()["id2label"] == {"0": "joy", "1": "fear", "2": "anger"}
    ours = torch.tensor(
        np.concatenate([language.run("out/model.onnx", [TOKENIZER(q).input_ids]) for q in QUERIES])
    )
    logs = [(logits / 2).log_softmax(1) for logits in (ours, theirs)]
    wanted = 4 * torch.nn.functional.kl_div(*logs, log_target=True, reduction="batchmean")
    assert [history.epochs[-1].validation_loss] == near(wanted)

    turned = declaring(classifier, id2label={"0": "anger", "1": "joy", "2": "fear"})
    logs = theirs.log_softmax(1), theirs[:, [2, 0, 1]].log_softmax(1)
    wanted = torch.nn.functional.kl_div(*logs, log_target=True, reduction="batchmean")
    assert trained(turned, "texts.txt", teacher=classifier[0]).losses == near(wanted)


def test_an_embedder_learns_from_a_teacher(encoder):
    shutil.copytree(encoder[0], "teacher")
    model = SentenceTransformer(str(encoder[0])).eval()
    model[1] = modules.Pooling(16, "max")
    model.save("teacher", create_model_card=False)
    student = SentenceTransformer(str(encoder[0])).eval()
    wanted = losses.MSELoss(student)(
        [student.preprocess(QUERIES)], torch.tensor(model.encode(QUERIES))
    )
    assert trained(encoder, rows(text=QUERIES), teacher="teacher").losses == near(wanted)


def test_a_language_model_learns_from_a_teacher_where_it_would_predict(llama):
    data = rows(prompt=["ab", "a"], completion=["c", "bcd"])
    acdc.train(llama[0], data, "teacher/", optimizer="sgd", lr=0.05)
    total = 0
    for text, start in (("abc</s>", 1), ("abcd</s>", 0)):
        ids = [language.tokenizer()(text).input_ids]
        ours, theirs = (
            torch.tensor(language.run(f"{folder}/model.onnx", ids))[0, start:-1].log_softmax(1)
            for folder in (llama[0], "teacher")
        )
        total += torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="sum")
    assert trained(llama, data, teacher="teacher").losses == near(total / 6)


PAIRS = {"query": QUERIES, "passage": DOCUMENTS}


@pytest.mark.parametrize(
    ("model", "columns", "message"),
    [
        ("reader", {"text": QUERIES, "label": [0, 1, 0]}, "a model of spans, which learns from"),
        ("encoder", SQUAD, "'answers' would change what the row means"),
        ("reranker", PAIRS, "query, passage and label, or"),
        ("classifier", PAIRS, "a classifier, which learns from"),
        ("filler", {"text": QUERIES}, "fills in masked tokens"),
        ("tagger", {"text": QUERIES, "label": [0, 1, 0]}, "a tagger of tokens.*Give --head"),
        ("encoder", {"text": QUERIES}, "an encoder, which learns from"),
        ("encoder", {"Text 1": QUERIES, "Text 2": OTHERS, "y": [0, 1, 2]}, "seems to hold classes"),
        ("encoder", PAIRS | {"gold_label": ["a", "b", "c"]}, "seems to hold classes"),
        ("encoder", PAIRS | {"label": [0, 1, 2]}, "--column label=label if a higher"),
        ("encoder", PAIRS | {"matches": [True, False, True]}, "--column ignore=matches"),
        ("classifier", {"text": QUERIES, "label": [0, 1, 0], "context": OTHERS}, "'context' would"),
        ("llama", {"prompt": QUERIES, "chosen": OTHERS, "rejected": OTHERS}, "samples/dpo.py"),
    ],
)
def test_data_that_does_not_fit_the_model_is_refused(model, columns, message, request):
    with pytest.raises(acdc.Error, match=message):
        trained(request.getfixturevalue(model), rows(**columns))
    assert not Path("out").exists()


def test_a_model_that_sees_ahead_is_found_out_by_a_run(filler):
    with pytest.raises(acdc.Error, match="change with the tokens that follow"):
        trained(declaring(filler, architectures=None), rows(text=QUERIES))


def test_a_label_that_only_a_later_row_has_is_not_dropped(encoder):
    data = lines([{"query": "a", "passage": "b"}, {"query": "c", "passage": "d", "label": 0}])
    with pytest.raises(acdc.Error, match="line 2: 'label' would change"):
        trained(encoder, data)
    assert trained(encoder, data, column="ignore=label").plan.unused_columns == ["label"]


def test_the_plan_comes_before_the_first_step(llama):
    data = rows(question=["Hi", "Ho"], answer=["Hé", "a"], topic=["x", "y"])
    words = f"train {llama[0]} --data {data} -o out/ --optimizer adamw --lora *q_proj"
    assert CliRunner().invoke(main, words).stderr.splitlines()[:7] == [
        "Task:    predict the next token",
        "Loss:    cross-entropy on 'logits'",
        "Columns: completion=answer, prompt=question; not used: 'topic'",
        "Rows:    2 to train on; 1 step in batches of 4",
        "Trained: 2 adapters, 512 parameters",
        "Rate:    0.001",
        r"Example: <s>user\nHi</s>\n<s>assistant\n[[Hé</s>]]\n",
    ]
