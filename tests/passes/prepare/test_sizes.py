import kit
import pytest
from equivalence import inferred, rewritten, with_weights

import acdc


def is_static(result):
    dims = (dim for tensor in inferred(result) for dim in tensor.shape.dim)
    return all(dim.HasField("dim_value") for dim in dims)


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x) i = Cast<to = 6>(s) j = Cast<to = 7>(i) e = Expand(one, j) y = Add(x, e)",
        """s = Size(x) f = Cast<to = 1>(s) r = Range(one, f, one) t = Unsqueeze(r, axes)
        y = Mul(x, t)""",
    ],
)
def test_the_proof_reaches_the_outputs(body):
    model = kit.parse(
        f"g (float[n] x) => (float[] y) <float one = {{1}}, int64[1] axes = {{1}}> {{ {body} }}"
    )
    result = rewritten(model, shape="n=3", static_shapes=True)
    assert len(kit.op_types(result)) == 1
    assert is_static(result)


@pytest.mark.parametrize(
    ("inputs", "body", "weights"),
    [
        (
            "float[4, 2, 3] x",
            "y = LSTM<hidden_size = 2>(x, w, r)",
            {"w": (1, 8, 3), "r": (1, 8, 2)},
        ),
        ("float[4, 2, 3] x", "y = GRU<hidden_size = 2>(x, w, r)", {"w": (1, 6, 3), "r": (1, 6, 2)}),
        ("float[1] x", 'y = Resize<mode = "linear">(w, "", scales)', {"w": (1, 2, 3, 3)}),
        ("float[1] x", 'y = Resize(w, "", scales)', {"w": (1, 2, 3, 3)}),
        ("float[1, 4, 4, 2] x", "y = GridSample(w, x)", {"w": (1, 2, 3, 3)}),
        ("int64[2, 3] x", "y = Gather(w, x)", {"w": (5, 4)}),
    ],
)
def test_gradients_have_static_shapes(inputs, body, weights):
    model = kit.parse(f"g ({inputs}) => (float[] y) {{ {body} }}")
    with_weights(model, scales=kit.floats(1, 1, 2, 1.5), **weights)
    result = acdc.rewrite(model, grad="y", wrt=list(weights), static_shapes=True, verify=True)
    outputs = result.to_proto().graph.output
    assert all(dim.HasField("dim_value") for y in outputs for dim in y.type.tensor_type.shape.dim)


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [
        (["n=4"], [4, 4, 4]),
        (["a=4"], [4, 4, 4]),
        (["a=1", "b=3"], [1, 3, "n"]),
        (["a=1", "n=3"], [1, 3, 3]),
    ],
)
def test_namesakes_follow_unless_they_are_told_apart(shape, wanted):
    model = kit.parse("g (float[n] a, float[n] b, float[n] c) => (float[] y) { y = Sum(a, b, c) }")
    session = kit.session(acdc.rewrite(model, shape=shape))
    assert [x.shape[0] for x in session.get_inputs()] == wanted


@pytest.mark.parametrize(
    "body",
    ["y = Add(a, b)", "t = Transpose(a)  y = MatMul(t, b)", "s = Shape(a)  y = Reshape(b, s)"],
)
def test_namesakes_are_not_told_apart_where_a_node_could_not_run(body):
    model = kit.parse(f"g (float[n, 2] a, float[n, 2] b) => (float[] y) {{ {body} }}")
    with pytest.raises(acdc.Error, match=r"gives 'n' the lengths \[2, 3\], and .* cannot run"):
        acdc.rewrite(model, shape=["a=2,2", "b=3,2"])
