"""`--quantize` on exporters' folders, with texts as the data."""

import json
from pathlib import Path

import kit
import language
import numpy as np
import onnx
import pytest
from narrowing import distance, layered

import acdc
from acdc.ir.files import load
from acdc.runtime.engine import Engine
from acdc.runtime.folders.folder import Folder
from acdc.runtime.quantization.generation import Generation

pytestmark = pytest.mark.slow

TEXTS = [f"{n} times {n + 3} is {n * (n + 3)}" for n in range(32)]
PAST, PRESENT = '"past_key_values.0.key"', '"present.0.key"'
FILES = {"": "decoder_model", "_with_past": "decoder_with_past_model"}
FILES["_merged"] = "decoder_model_merged"
CONSTANTS = "<int64[1] one = {1}, int64 two = {2}, int64[1] end = {999}>"


@pytest.fixture(autouse=True)
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("texts.txt").write_text("\n".join(TEXTS))
    Path("m").mkdir()


def body(has_past, mark=""):
    """Each token's logits follow from the sum of the keys so far, and from the encoder's states."""
    kept = f"Concat<axis = 2>({PAST}, k{mark})" if has_past else f"Identity(k{mark})"
    latest = f"Slice(s{mark}, last, end, one)" if has_past else f"Identity(s{mark})"
    return f"""e{mark} = Gather(table, input_ids) m{mark} = MatMul(e{mark}, w)
        k{mark} = Unsqueeze(m{mark}, one) keys{mark} = {kept} c{mark} = CumSum(keys{mark}, two)
        s{mark} = Squeeze(c{mark}, one) l{mark} = {latest} a{mark} = Add(l{mark}, heard)
        t{mark} = Tanh(a{mark}) scores{mark} = MatMul(t{mark}, head)"""


def decoder(form):
    inputs = "int64[b, s] input_ids, float[b, t, 64] encoder_hidden_states"
    inputs += f", float[b, 1, p, 64] {PAST}" * (form != "")
    nodes = body(form != "")
    if form == "_merged":
        inputs += ", bool[1] use_cache_branch"
        branches = (
            f"{way}_branch = {way} () => (float[] scores{n}, float[] keys{n}) {{ {body(n, n)} }}"
            for n, way in enumerate(("else", "then"))
        )
        nodes = f"scores, keys = If(use_cache_branch) <{', '.join(branches)}>"
    text = f"""g ({inputs}) => (float[b, s, 259] logits, float[b, 1, q, 64] {PRESENT}) {CONSTANTS}
        {{ heard = ReduceMean(encoder_hidden_states, one) last = Neg(one) {nodes}
        logits = Identity(scores) {PRESENT} = Identity(keys) }}"""
    return layered(text, table=(259, 64), w=(64, 64), head=(64, 259))


def translator(*forms):
    text = """g (int64[b, t] input_ids) => (float[b, t, 64] last_hidden_state) {
        e = Gather(table, input_ids) last_hidden_state = MatMul(e, w) }"""
    onnx.save(layered(text, w=(64, 64), table=(259, 64)), "m/encoder_model.onnx")
    for form in forms:
        onnx.save(decoder(form), f"m/{FILES[form]}.onnx")
    language.tokenizer().save_pretrained("m")
    Path("m/config.json").write_text(json.dumps({"decoder_start_token_id": 0, "eos_token_id": 1}))
    return Folder.of(Path("m"))


@pytest.mark.parametrize("forms", [("", "_with_past"), ("_merged",)])
def test_a_decoder_is_measured_on_what_it_meets_in_generating(forms):
    folder, tokens = translator(*forms), np.array([[5, 9, 200]])
    states = kit.run(onnx.load(folder.models[0]), input_ids=tokens)["last_hidden_state"]
    plain, said = kit.session(decoder("")), np.array([[0]])
    while said.shape[1] < 32 and 1 not in said:
        (logits,) = plain.run(["logits"], {"input_ids": said, "encoder_hidden_states": states})
        said = np.append(said, logits[:, -1:].argmax(-1), 1)
    (logits,) = plain.run(["logits"], {"input_ids": said, "encoder_hidden_states": states})

    path = folder.models[-1]
    batches = Generation(folder, Engine()).batches(path, load.load(path), {"input_ids": tokens})
    places = [batch[PAST[1:-1]].shape[2] for batch in batches]
    assert max(places) == said.shape[1] - 1 > 5 and (0 in places) == (len(forms) == 1)
    for place, batch in zip(places, batches, strict=True):
        found = kit.run(onnx.load(path), **batch)["logits"]
        np.testing.assert_allclose(found, logits[:, place : place + found.shape[1]], atol=1e-5)


@pytest.mark.parametrize("forms", [("", "_with_past"), ("_merged",)])
def test_an_encoder_and_its_decoders_are_quantized_on_the_encoders_data(forms):
    folder = translator(*forms)
    acdc.rewrite("m", quantize="int8", data="texts.txt").save("out")
    for path in folder.models:
        small = Path("out", path.name)
        assert small.stat().st_size < 0.4 * path.stat().st_size
        given = {"input_ids": np.array([[17, 18, 40]])}
        batch = Generation(folder, Engine()).batches(path, load.load(path), given)[-1]
        assert distance(onnx.load(path), onnx.load(small), **batch) < 0.07


def test_a_language_model_reads_texts_with_its_tokenizer():
    language.llama(Path("m"))
    language.lines([{"text": text} for text in TEXTS])
    acdc.rewrite("m", quantize="int8", data="data.jsonl").save("out")
    found, right = (language.run(f"{root}/model.onnx", [[20, 21, 22]]) for root in ("out", "m"))
    assert 0 < np.linalg.norm(found - right) < 0.07 * np.linalg.norm(right)
    assert Path("out/tokenizer.json").exists()


def test_fused_attention_in_a_late_opset_with_a_cache_of_open_width():
    text = """g (int64[b, s] input_ids, float[b, 1, p, width] past_key,
        float[b, 1, p, width] past_value) => (float[b, s, 259] logits)
        <int32[1] last = {2}, int32 total = {3}> {
        e = Gather(table, input_ids) q = MatMul(e, wq) k = MatMul(e, wk) v = MatMul(e, wv)
        a, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 2,
            kv_num_heads = 1>(q, k, v, past_key, past_value, last, total)
        logits = MatMul(a, head) }"""
    sizes = {"wq": (64, 64), "wk": (64, 32), "wv": (64, 32), "head": (64, 259)}
    model = layered(text, 22, table=(259, 64), **sizes)
    tokens = np.random.default_rng(0).integers(0, 259, (64, 3))
    result = acdc.rewrite(model, quantize="int8", data={"input_ids": tokens})
    empty = dict.fromkeys(["past_key", "past_value"], np.zeros((1, 1, 0, 32), np.float32))
    assert 0 < distance(model, result, input_ids=tokens[:1] // 2, **empty) < 0.1
