"""A causal model's layers skip padding and repeated prefixes, and train as in PyTorch."""

import kit
import language
import numpy as np
import onnx
import pytest
import torch
import transformers
from equivalence import with_weights

import acdc
from acdc.passes.gradients.efficient import attention, scores
from acdc.runtime.engine import Engine

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LAYERS = SIZES | {"intermediate_size": 24, "pad_token_id": 49}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**LAYERS, num_key_value_heads=1),
    "gpt2": lambda: transformers.GPT2Config(**SIZES, tie_word_embeddings=False),
    "phi3": lambda: transformers.Phi3Config(**LAYERS),
    "gemma2": lambda: transformers.Gemma2Config(
        **LAYERS, num_key_value_heads=1, head_dim=8, sliding_window=3, tie_word_embeddings=False
    ),
}
# A zero is padding, but in the fourth row it is a word. The last row has no label.
IDS = np.array(
    [
        [1, 2, 3, 0, 0, 0],
        [1, 2, 4, 5, 6, 0],
        [1, 2, 4, 5, 7, 8],
        [1, 2, 3, 0, 9, 9],
        [1, 2, 4, 5, 6, 0],
        [3, 2, 4, 0, 0, 0],
        [5, 5, 5, 0, 0, 0],
    ]
)
MASK = (np.arange(6) < np.array([3, 5, 6, 6, 5, 3, 3])[:, None]).astype(np.int64)
LABELS = np.where(MASK * (np.arange(6) > 1) * (np.arange(7) < 6)[:, None], IDS, -100)
PLACES = np.tile(np.arange(6), (7, 1))
RIGHT = {"input_ids": IDS, "attention_mask": MASK, "position_ids": PLACES, "target": LABELS}
LEFT = {
    name: np.array([np.roll(row, 6 - n) for row, n in zip(x, MASK.sum(1), strict=True)])
    for name, x in RIGHT.items()
}
BATCHES = {
    "right": (RIGHT, 11),
    "left": (LEFT, 42),
    "other positions": (RIGHT | {"position_ids": PLACES * np.arange(1, 8)[:, None] % 11}, 19),
    "many rows": ({name: x[[*[0] * 32, 1, 2, 2]] for name, x in RIGHT.items()}, 10),
    "one row": ({name: x[2:3] for name, x in RIGHT.items()}, 5),
}
"""Each with the number of rows that the layers compute."""
SGD = {"optimizer": "sgd", "lr": 0.05, "loss": "cross-entropy", "shift": True, "keep_last": True}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    made = {}

    def export(kind):
        if kind not in made:
            config, folder = CONFIGS[kind](), tmp_path_factory.mktemp(kind)
            network = language.shaken(transformers.AutoModelForCausalLM.from_config(config))
            config.architectures = [type(network).__name__]
            config.save_pretrained(folder)
            inputs = language.tokens() | {"position_ids": torch.arange(5).repeat(2, 1)}
            call = lambda f, **x: f(**x, use_cache=False).logits  # noqa: E731
            language.export(network, call, inputs, "logits", folder / "model.onnx")
            made[kind] = folder, network
        return made[kind]

    return export


@pytest.fixture
def opened(monkeypatch):
    models, original = [], Engine.open
    monkeypatch.setattr(Engine, "open", lambda self, m: models.append(m) or original(self, m))
    monkeypatch.setattr(scores, "MANY_CLASSES", 32)
    monkeypatch.setattr(scores, "BLOCK", 4)
    return models


def packed_rows(model, batch):
    """The rows of each of the forward pass's products with a matrix, as onnxruntime finds them."""
    proto = acdc.ir.files.save.whole_proto(model)
    products = [
        node.output[0]
        for node in proto.graph.node
        if node.op_type in ("Gemm", "MatMul") and "mlp" in node.name and "grad" not in node.name
    ]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in products)
    declared = (value for value in model.graph.inputs if value.name not in batch)
    state = {v.name: np.ones(v.shape.numpy(), v.dtype.numpy()) for v in declared}
    found = kit.run(proto, False, **batch, **state)
    return {found[name].shape[:-1] for name in products}


@pytest.mark.parametrize(
    ("kind", "case", "in_blocks"),
    [
        *(("llama", case, in_blocks) for case in BATCHES for in_blocks in (False, True)),
        *((kind, "right", False) for kind in CONFIGS if kind != "llama"),
    ],
)
def test_a_step_and_validation_are_pytorchs(
    exports, opened, tmp_path, monkeypatch, kind, case, in_blocks
):
    if in_blocks:
        monkeypatch.setattr(attention, "SHORT", 0)
        monkeypatch.setattr(attention, "BLOCK", 4)
    (folder, network), (batch, rows) = exports(kind), BATCHES[case]
    out = tmp_path / "out.onnx"
    history = acdc.train(folder, batch, out, validation=batch, batch_size=35, **SGD)
    assert [packed_rows(model, batch) for model in opened[-2:]] == [{(rows,)}] * 2

    given = {name: torch.tensor(x) for name, x in batch.items()}
    labels, weights = given.pop("target"), dict(network.named_parameters())
    found = network(**given, labels=labels)
    slopes = torch.autograd.grad(found.loss, list(weights.values()))
    moved = {name: w - SGD["lr"] * g for (name, w), g in zip(weights.items(), slopes, strict=True)}
    after = torch.func.functional_call(network, moved, (), given | {"labels": labels})
    losses = [history.losses[0], *(epoch.validation_loss for epoch in history.epochs)]
    assert losses == pytest.approx([x.loss.item() for x in (found, found, after)], rel=1e-4)
    is_right = (found.logits[:, :-1].argmax(-1) == labels[:, 1:])[labels[:, 1:] >= 0]
    assert history.epochs[0].validation_accuracy == pytest.approx(is_right.float().mean().item())
    logits = kit.run(onnx.load(out), **{name: batch[name] for name in given})["logits"]
    is_real = batch["attention_mask"] > 0
    np.testing.assert_allclose(logits[is_real], after.logits.detach()[is_real], 1e-3, 1e-4)


def test_the_accuracy_counts_the_labels_that_are_likeliest(exports, opened, tmp_path):
    folder, network = exports("llama")
    given = {name: torch.tensor(x) for name, x in RIGHT.items() if name != "target"}
    tops = network(**given).logits.argmax(-1).roll(1, 1).numpy()
    labels = np.where(LABELS < 0, LABELS, np.where(PLACES % 2, (tops + 1) % 50, tops))
    batch = RIGHT | {"target": labels}
    history = acdc.train(folder, batch, tmp_path / "out.onnx", validation=batch, **SGD)
    assert history.epochs[0].validation_accuracy == pytest.approx(
        (PLACES % 2 == 0)[labels >= 0].mean()
    )


PROMPT = "p = Slice(h, zero, two, axis) s = ReduceSum(p, axis) m = Add(h, s)"
"""The first token sees the second, and no other sees ahead."""


@pytest.mark.parametrize(
    ("inputs", "mixing", "is_declared", "is_packed"),
    [
        ("", "m = CumSum(h, one)", True, True),
        ("", "m = CumSum(h, one)", False, False),
        ("", "m = CumSum<reverse = 1>(h, one)", True, False),
        ("", PROMPT, True, False),
        ("", "f = Slice(h, zero, two, axis) m = Concat<axis = 1>(f, h)", True, False),
        (", float[B, 1, 8] style", "m = Add(h, style)", True, False),
        ("", "r = RandomNormalLike(h) m = Add(h, r)", True, False),
    ],
)
def test_only_what_follows_from_a_prefix_is_packed(
    opened, tmp_path, inputs, mixing, is_declared, is_packed
):
    text = f"""g (int64[B, T] input_ids{inputs}) => (float[B, S, 16] logits)
        <int64 one = {{1}}, int64[1] zero = {{0}}, int64[1] two = {{2}}, int64[1] axis = {{1}}> {{
        h = Gather(e, input_ids) {mixing} u = MatMul(m, v) logits = MatMul(u, w) }}"""
    onnx.save(
        with_weights(kit.parse(text), e=(16, 8), v=(8, 8), w=(8, 16)), tmp_path / "model.onnx"
    )
    kind = "ForCausalLM" if is_declared else "Model"
    (tmp_path / "config.json").write_text(f'{{"architectures": ["Some{kind}"]}}')
    batch = {"input_ids": IDS, "target": np.pad(LABELS, [(0, 0), (2 * ("Concat" in mixing), 0)])}
    batch |= {"style": np.ones((7, 1, 8), np.float32)} if inputs else {}
    acdc.train(tmp_path, batch, tmp_path / "out/", **SGD)
    made = {node.op_type for model in opened for node in model.graph}
    assert ("GatherND" in made) == is_packed


def test_onnxruntimes_fused_layers_are_packed(opened, tmp_path):
    text = """g (int64[B, T] input_ids) => (float[B, T, 50] logits) {
        h = Gather(e, input_ids) p = MatMul(h, u)
        a = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(p, h, h)
        n, , , s = com.microsoft.SkipSimplifiedLayerNormalization(h, a, scale)
        [mlp] m = MatMul(n, v) r = Add(m, s) logits = MatMul(r, w) }"""
    sizes = {"e": (50, 8), "u": (8, 8), "v": (8, 8), "w": (8, 50), "scale": 8}
    onnx.save(with_weights(kit.parse(text), **sizes), tmp_path / "model.onnx")
    batch, flags = {"input_ids": IDS, "target": LABELS}, SGD | {"epochs": 2, "batch_size": 7}
    histories = []
    for kind in ("ForCausalLM", "Model"):
        (tmp_path / "config.json").write_text(f'{{"architectures": ["Some{kind}"]}}')
        histories.append(
            acdc.train(tmp_path, batch, tmp_path / f"{kind}/", validation=batch, **flags)
        )
    assert [packed_rows(model, batch) for model in opened[1:]] == [{(11,)}] * 2 + [{(7, 6)}] * 2
    packed, whole = ([*h.losses, *(one.validation_loss for one in h.epochs)] for h in histories)
    assert packed == pytest.approx(whole, rel=1e-4)


def test_layers_that_start_from_kept_features_are_not_packed(tmp_path):
    text = """g (int64[7, 6] input_ids) => (float[7, 6, 16] logits) {
        h = Gather(e, input_ids) m = MatMul(h, u) t = Tanh(m) n = MatMul(t, v)
        logits = MatMul(n, w) }"""
    model = with_weights(kit.parse(text), e=(16, 64), u=(64, 8), v=(8, 8), w=(8, 16))
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text('{"architectures": ["SomeForCausalLM"]}')
    batch = {"input_ids": IDS, "target": LABELS}
    once, twice = (
        acdc.train(tmp_path, batch, tmp_path / f"{n}/", wrt="v", epochs=n, **SGD) for n in (1, 2)
    )
    assert twice.features and twice.losses[0] == pytest.approx(once.losses[0], rel=1e-5)


def test_validation_arrays_may_have_another_length(exports, tmp_path):
    (folder, network), shorter = exports("llama"), {name: x[:, :4] for name, x in RIGHT.items()}
    history = acdc.train(folder, RIGHT, tmp_path / "out.onnx", validation=shorter, **SGD)
    given = {name.replace("target", "labels"): torch.tensor(x) for name, x in shorter.items()}
    assert history.epochs[0].validation_loss == pytest.approx(
        network(**given).loss.item(), rel=1e-4
    )
