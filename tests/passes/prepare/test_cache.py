import kit
import numpy as np
import onnx
import pytest
from equivalence import with_weights

import acdc

DECODER = """g (int64[b, s] input_ids, int64[b, t] attention_mask, int64[b, s] position_ids,
    float[b, 1, p, 4] past_key) => (float[b, 1, s, 4] logits, float[b, 1, t, 4] present_key)
    <int64[1] one = {1}, int64[2] inner = {1, 2}, float hidden = {-1e9}, int64 two = {2}> {
    word = Gather(words, input_ids)
    PLACE
    place = Gather(places, where) sum = Add(word, place) q = Unsqueeze(sum, one)
    present_key = Concat<axis = -2>(past_key, q)
    k = Transpose<perm = [0, 1, 3, 2]>(present_key) scores = MatMul(q, k)
    seen = Cast<to = 9>(attention_mask) wide = Unsqueeze(seen, inner)
    masked = Where(wide, scores, hidden) shares = Softmax(masked)
    logits = MatMul(shares, present_key) }"""


def decoder(place="where = Identity(position_ids)"):
    return with_weights(kit.parse(DECODER.replace("PLACE", place)), words=(9, 4), places=(16, 4))


def test_a_fixed_cache_gives_what_a_growing_one_does_and_then_forgets_the_oldest():
    model = decoder()
    result = acdc.rewrite(model, cache_length=4, shape="input_ids=1,1", static_shapes=True)
    assert all(y.shape.is_static() for y in result.model.graph.outputs)
    state = {"past_key": np.zeros((1, 1, 4, 4), np.float32), "position": np.array([0])}
    past = state["past_key"][:, :, :0]
    for seen, token in enumerate([3, 1, 4, 1, 5, 8, 2]):
        ids, mask = np.array([[token]]), np.ones((1, past.shape[2] + 1), np.int64)
        own = {"attention_mask": mask, "position_ids": np.array([[seen]]), "past_key": past}
        wanted, found = (
            kit.run(model, input_ids=ids, **own),
            kit.run(result, input_ids=ids, **state),
        )
        np.testing.assert_allclose(found["logits"], wanted["logits"], 1e-5)
        past = wanted["present_key"][:, :, -4:]
        state = {"past_key": found["present_key"], "position": found["next_position"]}


def test_a_decoder_that_counts_the_slots_of_its_cache_is_refused():
    model = decoder("sizes = Shape(past_key) n = Gather(sizes, two) where = Add(position_ids, n)")
    with pytest.raises(acdc.Error, match="not what the original gives"):
        acdc.rewrite(model, cache_length=4)


def test_a_model_without_a_cache_is_refused():
    with pytest.raises(acdc.Error, match="needs a decoder"):
        acdc.rewrite(kit.parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"), cache_length=4)


MASKLESS = """g (float[b, 1, e, 4] encoder_hidden_states, int64[b, s] input_ids,
    float[b, 1, p, 4] past_key MORE) => (float[b, 1, s, 4] logits, float[b, 1, t, 4] present_key)
    <int64[1] first = {0}, int64[1] second = {1}, int64 zero = {0}, int64 one = {1},
    int64 two = {2}, float hidden = {-1e9}> { BODY }"""
ATTENTION = """word = Gather(words, input_ids)
    sizes = Shape(past_key) past = Gather(sizes, two) own = Shape(input_ids) new = Gather(own, one)
    total = Add(past, new) PLACE sum = Add(word, place) q = Unsqueeze(sum, second)
    present_key = Concat<axis = -2>(past_key, q)
    k = Transpose<perm = [0, 1, 3, 2]>(present_key) scores = MatMul(q, k)
    keys = Range(zero, total, one) column = Unsqueeze(where, second) distance = Sub(column, keys)
    bias = Gather(biases, distance) biased = Add(scores, bias) is_late = Less(distance, zero)
    masked = Where(is_late, hidden, biased) [weigh] shares = Softmax(masked)
    read = MatMul(shares, present_key)
    heard = Transpose<perm = [0, 1, 3, 2]>(encoder_hidden_states) cross = MatMul(read, heard)
    weights = Softmax(cross) mixed = MatMul(weights, encoder_hidden_states)
    logits = Add(read, mixed)"""
PLACES = {
    "gathered": "where = Range(past, total, one) place = Gather(places, where)",
    "sliced": """where = Range(past, total, one) start = Unsqueeze(past, first)
        end = Unsqueeze(total, first) place = Slice(places, start, end, first)""",
    "fed": "where = Identity(cache_position) place = Gather(places, where)",
}


def maskless(place, body=ATTENTION, more=""):
    more += ", int64[s] cache_position" * ("cache_position" in place)
    text = MASKLESS.replace("BODY", body).replace("PLACE", place).replace("MORE", more)
    return with_weights(kit.parse(text), words=(9, 4), places=(8, 4), biases=(16,))


def assert_decodes_alike(model, result, **pinned):
    """Up to the last of the 8 positions."""
    heard = {
        "encoder_hidden_states": np.float32(np.random.default_rng(0).normal(size=(2, 1, 3, 4)))
    }
    state = {"past_key": np.zeros((2, 1, 8, 4), np.float32), "position": np.array([0])}
    past = state["past_key"][:, :, :0]
    for seen in range(8):
        feeds = heard | {"input_ids": np.array([[seen], [8 - seen]])}
        if "cache_position" in kit.names(model.graph.input):
            pinned["cache_position"] = np.array([seen])
        wanted = kit.run(model, past_key=past, **feeds, **pinned)
        found = kit.run(result, **feeds, **state)
        np.testing.assert_allclose(found["logits"], wanted["logits"], 1e-4, 1e-6)
        past = wanted["present_key"]
        state = {"past_key": found["present_key"], "position": found["next_position"]}


@pytest.mark.parametrize("kind", PLACES)
def test_a_decoder_without_a_mask_keeps_its_positions_and_its_distances(kind):
    model = maskless(PLACES[kind])
    flags = {"shape": ["b=2", "s=1", "e=3"], "static_shapes": True, "verify": True}
    assert_decodes_alike(model, acdc.rewrite(model, cache_length=8, **flags))


def test_a_merged_decoder_needs_its_switch_pinned():
    inner = ATTENTION.replace("present_key", "longer").replace("logits", "y")
    body = f"""[merge] logits, present_key = If(use_cache_branch) <
        then_branch = a () => (float[b, 1, s, 4] y, float[b, 1, t, 4] longer) {{ {inner} }},
        else_branch = b () => (float[b, 1, s, 4] u, float[b, 1, t, 4] v) {{
            u = Neg(encoder_hidden_states) v = Abs(encoder_hidden_states) }}>"""
    model = maskless(PLACES["sliced"], body, ", bool[1] use_cache_branch")
    with pytest.raises(acdc.Error, match=r"merge.*--pin use_cache_branch=true"):
        acdc.rewrite(model, cache_length=8)
    result = acdc.rewrite(model, cache_length=8, pin="use_cache_branch=true")
    assert_decodes_alike(model, result, use_cache_branch=np.array([True]))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Gather(biases, distance)", "Gather(biases, keys)", "not what the original gives.*Shape"),
        ("Softmax(masked)", "Softmax<axis = 2>(masked)", "weigh.*last axis"),
        ("Softmax(masked)", "Sigmoid(masked)", "no Softmax"),
    ],
)
def test_an_attention_that_the_slots_would_change_is_refused(old, new, message):
    with pytest.raises(acdc.Error, match=message):
        acdc.rewrite(maskless(PLACES["gathered"], ATTENTION.replace(old, new)), cache_length=8)


def test_in_a_folder_only_the_model_with_a_cache_gets_slots(tmp_path):
    onnx.save(maskless(PLACES["sliced"]), tmp_path / "decoder_with_past_model.onnx")
    encoder = kit.parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    onnx.save(encoder, tmp_path / "encoder_model.onnx")
    parts = acdc.rewrite(tmp_path, cache_length=8).parts.values()
    assert [part.report.cache_length for part in parts] == [8, None]
