import kit
import numpy as np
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
