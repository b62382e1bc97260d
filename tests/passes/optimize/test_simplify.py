import kit
import numpy as np
import onnx
import pytest
from equivalence import assert_same, made_up, rewritten, with_weights

import acdc
from acdc.ir.build.builder import Builder
from acdc.passes.optimize import folding

INTEGERS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] far = {99},
    int64[1] back = {-1}, int64[2] rows = {-1, 4}, int64[3] cube = {-1, 2, 2}, float nought = {0},
    float unit = {1}, float[2, 1, 1] units = {1, 1}, int64[4] rim = {0, 0, 0, 0},
    int64[4] ordered = {0, 1, 2, 3}, int64[4] mixed = {0, 2, 1, 3}>"""

LEFT = {
    "a = Reshape(x, cube) b = Flatten(a) y = Relu(b)": "Relu",
    "a = Unsqueeze(x, one) b = Squeeze(a, one) y = Relu(b)": "Relu",
    "a = Transpose(x) b = Transpose<perm = [1, 0]>(a) y = Relu(b)": "Relu",
    "a = Cast<to = 11>(x) b = Cast<to = 1>(a) y = Relu(b)": "Relu",
    "a = Cast<to = 6>(x) y = Cast<to = 1>(a)": "Cast Cast",
    "a = Slice(x, one, far, one) y = Slice(a, one, two, one)": "Slice",
    "a = Slice(x, one, far, one) y = Slice(a, zero, two, zero)": "Slice",
    "a = Slice(x, zero, far, one) y = Relu(a)": "Relu",
    "a = Add(x, nought) b = Mul(unit, a) c = Pad(b, rim) d = Dropout(c) y = Relu(d)": "Relu",
    "y = Mul(x, units)": "Mul",
    "y = Sub(nought, x)": "Sub",
    "y = Div(unit, x)": "Div",
    "a = Concat<axis = 1>(x, x) y = Concat<axis = -1>(a, x)": "Concat",
    "a = Concat<axis = 0>(x, x) y = Concat<axis = 1>(a, a)": "Concat Concat",
    "a = ReduceSum<keepdims = 0>(x, one) y = Unsqueeze(a, one)": "ReduceSum",
    "a = Gather<axis = -1>(x, ordered) y = Relu(a)": "Relu",
    "a = Gather<axis = 1>(x, mixed) y = Relu(a)": "Gather Relu",
    "a = Exp(x) b = Exp(x) y = Add(a, b)": "Exp Add",
    "a = Exp(unit) b = Sqrt(a) y = Add(x, b)": "Add",
    "s = Shape(x) k = Slice(s, zero, one) t = Concat<axis = 0>(k, two, two) y = Reshape(x, t)": (
        "Reshape"
    ),
    "a = Exp(x) s = SequenceConstruct(x, a) b = SequenceAt(s, back) y = Relu(b)": "Exp Relu",
}


def on_rows(body):
    return kit.parse(f"g (float[n, 4] x) => (float[] y) {INTEGERS} {{ {body} }}")


@pytest.mark.parametrize("body", LEFT)
def test_what_is_left(body):
    model = on_rows(body.replace("SequenceAt(s, back)", "SequenceAt(s, last)"))
    with_weights(model, last=np.array(-1))
    result = rewritten(model, simplify=True)
    assert kit.op_types(result) == LEFT[body].split()
    assert_same(model, result, made_up(model, {"n": 0}))
    once = result.to_proto()
    assert acdc.rewrite(once, simplify=True).to_proto() == once


@pytest.mark.parametrize(("step", "left"), [(1, "Reshape"), (-1, "GatherND")])
def test_a_gather_of_every_row_in_order_is_a_view(step, left):
    model = kit.parse("g (float[2, 3, 4] x) => (float[] y) { y = GatherND(x, places) }")
    with_weights(model, places=np.array(list(np.ndindex(2, 3))[::step]))
    assert kit.op_types(rewritten(model, simplify=True)) == [left]


def test_a_plain_rewrite_changes_nothing():
    model = on_rows("a = Add(x, nought) b = Exp(unit) y = Mul(a, b)")
    assert kit.op_types(acdc.rewrite(model)) == ["Add", "Exp", "Mul"]


@pytest.mark.parametrize(
    ("layer", "weights"),
    [
        ("Conv<group = 2>(x, w, b)", (6, 2, 3, 3)),
        ("Conv(x, w)", (6, 4, 1, 1)),
        ("ConvTranspose<group = 2, strides = [2, 2]>(x, w, b)", (4, 3, 2, 2)),
    ],
)
def test_a_layer_takes_in_what_follows_it(layer, weights):
    model = kit.parse(
        f"""g (float[n, 4, 5, 5] x) => (float[] y) {{ a = {layer}
        c = BatchNormalization<epsilon = 0.1>(a, scale, bias, mean, variance)
        d = Mul(c, factor) y = Add(factor, d) }}"""
    )
    vectors = dict.fromkeys(("b", "scale", "bias", "mean", "variance"), 6)
    with_weights(model, w=weights, factor=(6, 1, 1), **vectors)
    result = rewritten(model, simplify=True)
    assert kit.op_types(result) == [model.graph.node[0].op_type]


def test_a_folded_weight_is_still_a_weight():
    model = kit.parse(
        "g (float[n, 4] x) => (float[] y) { t = Transpose(w) a = MatMul(x, t) y = Mul(a, half) }"
    )
    simple = acdc.rewrite(with_weights(model, w=(3, 4), half=()), simplify=True).to_proto()
    assert list(acdc.rewrite(simple, grad="y").report.gradients) == ["w/folded"]


def test_constants_fold_inside_a_loop_and_a_certain_branch_is_taken():
    model = kit.parse(
        """g (float[2] x, int64 count) => (float[] y) <float unit = {1}, bool yes = {1}> {
        y = Loop(count, yes, x) <body = b (int64 i, bool on, float[2] v) => (bool on, float[2] w) {
            e = Exp(unit)
            w = If(yes) <then_branch = t () => (float[2] p) { p = Mul(v, e) },
                         else_branch = f () => (float[2] q) { q = Neg(v) }> }> }"""
    )
    result = rewritten(model, {"x": kit.floats(1, 2), "count": np.array(3)}, simplify=True)
    assert kit.op_types(result) == ["Loop", "Mul"]


def test_the_reshape_of_what_no_iteration_stacked_keeps_its_sizes():
    model = kit.parse(
        """g (float[n] x, int64 count) => (float[] y) <bool yes = {1}, int64[1] one = {1}> {
        stack = Loop(count, yes) <body = b (int64 i, bool on) => (bool on, w) { w = Exp(x) }>
        rows = Reshape(count, one) columns = Shape(x) sizes = Concat<axis = 0>(rows, columns)
        y = Reshape<allowzero = 1>(stack, sizes) }"""
    )
    rewritten(model, {"x": kit.floats(1, 2), "count": np.array(0)}, simplify=True)


def test_folding_stops_at_its_limit_on_growth():
    def left(count):
        text = f"""g (float[1] x) => (float[] y) <int64[1] size = {{{count}}}> {{
            c = ConstantOfShape<value = float[1] {{2}}>(size) y = Add(x, c) }}"""
        return kit.op_types(rewritten(kit.parse(text), simplify=True))

    assert left(folding.GROWTH // 4) == ["Add"]
    assert left(folding.GROWTH) == ["ConstantOfShape", "Add"]


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("w = DequantizeLinear(codes, scale)", "DequantizeLinear"),
        ("v = Cast<to = 1>(codes) w = Mul(v, scale)", "Cast"),
        ("w = RandomNormal<shape = [2048]>()", "RandomNormal"),
    ],
)
def test_packed_weights_and_random_numbers_are_not_folded(body, kept):
    model = kit.parse(f"g (float[1] x) => (float[] y) {{ {body} y = Add(x, w) }}")
    with_weights(model, codes=np.ones(2048, np.int8), scale=())
    assert kept in kit.op_types(acdc.rewrite(model, simplify=True))


def test_an_initializer_that_may_be_fed_is_not_folded():
    model = kit.parse("g (float[1] x, float[1] w) => (float[] y) { e = Exp(w) y = Add(x, e) }")
    rewritten(with_weights(model, w=1), simplify=True)


def test_a_peephole_brings_in_no_denied_op():
    model = kit.parse("g (float[n, 4] x) => (float[] y) { a = MatMul(x, w) y = Add(a, b) }")
    with_weights(model, w=(4, 3), b=3)
    assert kit.op_types(rewritten(model, simplify=True)) == ["Gemm"]
    assert kit.op_types(rewritten(model, simplify=True, deny="Gemm")) == ["MatMul", "Add"]


def test_the_guard_against_nan_goes_only_if_values_are_assumed_finite():
    model = on_rows("p = Softmax(x) bad = IsNaN(p) g = Where(bad, nought, p) y = Neg(g)")
    assert "IsNaN" in kit.op_types(rewritten(model, simplify=True))
    assert kit.op_types(rewritten(model, assume_finite=True)) == ["Softmax", "Neg"]


def test_weights_are_unpacked_only_when_that_is_asked_for():
    model = kit.parse(
        "g (float[2, 900] x) => (float[] y) { w = DequantizeLinear(q, s) y = MatMul(x, w) }"
    )
    with_weights(model, q=np.ones((900, 900), np.int8), s=np.array(0.5, np.float32))
    assert kit.op_types(acdc.rewrite(model, simplify=True)) == ["DequantizeLinear", "MatMul"]
    assert kit.op_types(rewritten(model, unpack_weights=True, tolerance=1e-4)) == ["MatMul"]


@pytest.mark.parametrize(("body", "carried"), [("d = Identity(b)", 1), ("d = Identity(a)", 2)])
def test_a_loop_carries_only_what_it_changes(body, carried):
    model = kit.parse(
        f"""g (float[2] x, float[2] w) => (float[] y, float[] z) <int64 n = {{3}}> {{
        y, z = Loop(n, "", x, w) <body = step (int64 i, bool go, float[2] a, float[2] b)
        => (bool on, float[2] c, float[2] d) {{ on = Identity(go) c = Mul(a, b) {body} }}> }}"""
    )
    graph = rewritten(model, simplify=True).to_proto().graph
    assert [len(node.input) - 2 for node in graph.node if node.op_type == "Loop"] == [carried]


def test_an_embedding_has_one_form():
    model = kit.parse("g (int64[2] i) => (float[] y) { y = Gather<axis = 0>(table, i) }")
    result = rewritten(with_weights(model, table=(9, 3)), simplify=True)
    assert not result.to_proto().graph.node[0].attribute


def test_a_zero_in_a_computed_target_copies_the_size():
    model = kit.parse(
        """g (float[A, B, C] x) => (int64[2] y) <int64[2] outer = {0, 1}> {
        s = Shape(x)  pair = Gather(s, outer)  rows = ReduceProd(pair)  last = Shape<start = 2>(x)
        t = Concat<axis = 0>(rows, last)  r = Reshape(x, t)  y = Shape(r) }"""
    )
    x = np.zeros((4, 0, 0), np.float32)
    assert kit.run(acdc.rewrite(model, simplify=True), x=x)["y"].tolist() == [4, 0]


@pytest.mark.parametrize(
    ("dtype", "weight", "scale", "large", "folds"),
    [
        (np.float16, 1e-3, 2e-5, 6e4, False),
        (np.float16, 1e-3, 1e-3, 6e4, False),  # what is left has four bits
        (np.float16, 300, 300, 1e-3, False),
        (np.float32, 1e-30, 1e-20, 1e30, False),
        (np.float16, 0.1, 0.2, 6e4, True),
    ],
)
def test_a_scale_moves_into_no_weight_that_would_lose_it(dtype, weight, scale, large, folds):
    kind = "float16" if dtype is np.float16 else "float"
    model = kit.parse(f"g ({kind}[1, 2] x) => ({kind}[1, 1] y) {{ h = Gemm(x, w)  y = Mul(h, c) }}")
    w, c, x = dtype([[weight], [1]]), dtype([scale]), dtype([[large, 0]])
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (w, c), "wc"))
    result = acdc.rewrite(model, simplify=True)
    assert ("Mul" not in kit.op_types(result)) == folds
    np.testing.assert_allclose(kit.run(result, x=x)["y"], x @ w * c, 2e-3)


def test_a_chain_of_concats_is_joined_at_once(monkeypatch):
    """Joining it link by link builds a number of inputs that grows with the square."""
    links = " ".join(f"h{n + 1} = Concat<axis = 0>(h{n}, x)" for n in range(200))
    model = kit.parse(f"g (float[N] h0, float[M] x) => (float[] h200) {{ {links} }}")
    built, emit = [], Builder._emit
    monkeypatch.setattr(Builder, "_emit", lambda *call: built.extend(call[2]) or emit(*call))
    result = acdc.rewrite(model, simplify=True)
    assert kit.op_types(result) == ["Concat"] and len(built) < 1000
    assert kit.run(result, h0=kit.floats(1), x=kit.floats(2))["h200"].tolist() == [1] + [2] * 200
