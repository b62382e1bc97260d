import kit
import numpy as np
import pytest
from equivalence import assert_same, inferred, made_up, rewritten, with_weights

import acdc

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3},
    int64[1] far = {99}, int64[1] last = {-1}, int64[2] apart = {1, 4}, int64 axis = {3},
    int64[2, 2] picks = {1, 0, 0, 1}, int64[6] repeats = {1, 2, 1, 1, 2, 1},
    int64[12] rim = {0, 1, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0}, float step = {0.1}>"""

BODIES = [
    "b = Transpose<perm = [0, 1, 3, 2, 4, 5]>(a)",
    "b = Transpose<perm = [0, 1, 4, 2, 5, 3]>(a)",
    "b = Transpose<perm = [0, 5, 4, 3, 2, 1]>(a)",
    "b = Sigmoid(a)",
    "b = Mul(a, striped)",
    "p = Greater(a, striped) b = Where(p, a, step)",
    "b = Softmax<axis = 2>(a)",
    "b = CumSum(a, axis)",
    "b = Concat<axis = 3>(a, a)",
    "p, q = Split<axis = 1, num_outputs = 2>(a) b = Sub(p, q)",
    "b = Slice(a, one, far, last)",
    "b = Gather<axis = 4>(a, picks)",
    "b = Pad(a, rim)",
    "b = Tile(a, repeats)",
    "b = ReduceMean(a, apart)",
    "b = ReduceMax<keepdims = 0>(a, two)",
    "i = ArgMax<axis = 3>(a) b = Cast<to = 1>(i)",
    "b, i = TopK<axis = 2>(a, two)",
    "t = Transpose<perm = [0, 1, 2, 3, 5, 4]>(a) b = MatMul(a, t)",
    "b = MatMul(a, matrix)",
    "u = Unsqueeze(a, three) b = Expand(u, wide)",
    "b = LayerNormalization(a, scale)",
    "q = QuantizeLinear(a, step) b = DequantizeLinear(q, step)",
    "b = Einsum<equation = 'abcdef,fg->abdceg'>(a, matrix)".replace("'", '"'),
]


def highest_rank(result):
    return max(len(tensor.shape.dim) for tensor in inferred(result))


@pytest.mark.parametrize("limit", [4, 3])
@pytest.mark.parametrize("batch", ["2", "n"])
@pytest.mark.parametrize("body", BODIES)
def test_six_axes_come_under_the_limit(body, batch, limit):
    model = kit.parse(
        f"""g (float[{batch}, 144] x) => (float[] y) {CONSTANTS} {{
        a = Reshape(x, s) {body} y = Flatten(b) }}"""
    )
    sizes = {"s": np.array([0, 2, 3, 2, 3, 4]), "wide": np.array([2, 1, 1, 1])}
    with_weights(model, striped=(2, 1, 2, 1, 4), matrix=(4, 5), scale=4, **sizes)
    result = rewritten(model, max_rank=limit)
    assert highest_rank(result) <= limit
    assert_same(model, result, made_up(model, {"n": 1}))


def test_a_pixel_shuffle_of_open_sizes():
    model = kit.parse(
        "g (float[1, 8, n, m] x) => (float[] y) { y = DepthToSpace<blocksize = 2>(x) }"
    )
    assert highest_rank(rewritten(model, max_rank=4, deny="DepthToSpace")) == 4


def test_a_gradient_comes_under_the_limit_too():
    model = kit.parse(
        f"""g (float[n, 144] x) => (float[] y) <int64[6] s = {{0, 2, 3, 2, 3, 4}}> {{
        a = Reshape(x, s) {BODIES[1]} c = Softmax<axis = 2>(b) d = Mul(c, b) y = Flatten(d) }}"""
    )
    result = acdc.rewrite(model, grad="y", wrt="x", max_rank=4)
    assert highest_rank(result) <= 4
    assert_same(acdc.rewrite(model, grad="y", wrt="x").to_proto(), result)


def test_what_cannot_be_merged_is_named():
    model = kit.parse(
        """g (float[1, 27] x) => (float[] y) <int64[5] s = {1, 1, 3, 3, 3}> {
        a = Reshape(x, s) [odd] b = my.Op(a) y = Flatten(b) }"""
    )
    with pytest.raises(acdc.PolicyError, match="'odd': acdc knows no way to merge its axes"):
        acdc.rewrite(model, max_rank=4)


def test_the_interface_keeps_its_ranks():
    model = kit.parse("g (float[1, 2, 2, 2, 2] x) => (float[] y) { y = Flatten(x) }")
    with pytest.raises(acdc.PolicyError, match=r"'x' is part of the interface.*--cut"):
        acdc.rewrite(model, max_rank=4)


def test_control_edges_and_sums_over_open_sizes_have_proven_ranks():
    layers = " ".join(f"h{i + 1} = Tanh(h{i})" for i in range(9))
    model = kit.parse(
        f"g (float[n, 2] x, float[m, 2] z) => (float[] h9) {{ h0 = Mul(x, z) {layers} }}"
    )
    flags = {"grad": "h9", "wrt": ["x", "z"], "seed": "ones", "recompute": True}
    feeds = {"x": np.ones((3, 2), np.float32), "z": kit.floats([1, 2])}
    limited, free = (kit.run(acdc.rewrite(model, max_rank=n, **flags), **feeds) for n in (2, None))
    np.testing.assert_allclose(limited["z_grad"], free["z_grad"], 1e-6)
