"""Where onnxruntime's shape inference contradicts its kernels, a result follows the kernels."""

import kit
import numpy as np
import pytest

import acdc

LARGEST = 2**63 - 1
CONSTANTS = f"""float[4] up = {{1, 1, 1, 1.3}}, float[4] down = {{1, 1, 0.7, 0.9}},
    float[4] uneven = {{1, 1, 0.75, 0.9}}, int64[1] back = {{-1}}, int64[1] end = {{{LARGEST}}},
    int64[1] short = {{{2**31 - 1}}}, int64[0] none = {{}}, float[1, 1, 2, 2] w = {{1, 2, 3, 4}}"""
ROUNDING_UP = "ceil_mode = 1, kernel_shape = [1, 1], strides"
NODES = [
    (18, 'Resize(x, "", up)'),
    (18, 'Resize<mode = "linear">(x, "", down)'),
    (18, 'Resize(x, "", uneven)'),
    (18, 'Resize<mode = "cubic">(x, "", uneven)'),
    (10, "Resize(x, down)"),
    (9, "Upsample(x, up)"),
    (18, "Slice(x, back, end, back, back)"),
    (18, "Slice(x, back, short, back, back)"),
    (18, f"MaxPool<{ROUNDING_UP} = [2, 2]>(x)"),
    (18, "AveragePool<ceil_mode = 1, kernel_shape = [3, 1], strides = [2, 2]>(x)"),
    (18, 'MaxPool<kernel_shape = [2, 2], dilations = [2, 2], auto_pad = "SAME_UPPER">(x)'),
    (18, "ConvTranspose<pads = [1, 1, 1, 1], output_shape = [9, 9]>(x, w)"),
    (18, "Squeeze(x, none)"),
]
X = np.random.default_rng(0).normal(size=(2, 1, 10, 10)).astype(np.float32)


def measured(opset, node, sizes):
    body = f"h = {node}  y = Mul(h, h)  s = Shape(h)"
    return kit.parse(
        f"g (float[{sizes}] x) => (float[] y, int64[] s) <{CONSTANTS}> {{ {body} }}", opset
    )


@pytest.mark.parametrize(("opset", "node"), NODES)
def test_fixing_the_sizes_changes_no_result(opset, node):
    wanted = kit.run(measured(opset, node, ""), x=X)
    result = acdc.rewrite(measured(opset, node, "?,?,?,?"), shape="x=2,1,10,10", static_shapes=True)
    session = kit.session(result)
    assert session.get_outputs()[0].shape in ([], list(wanted["y"].shape))
    for name, found in kit.outputs(session, {"x": X}).items():
        np.testing.assert_allclose(found, wanted[name], 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(("opset", "node"), NODES[:-1])
def test_a_gradient_measures_what_the_kernel_made(opset, node):
    """`y` is of the second degree in `x`, so its gradient times `x` is twice `y`."""
    wanted = kit.run(measured(opset, node, ""), x=X)
    result = acdc.rewrite(measured(opset, node, "N, 1, 10, 10"), grad="y", wrt="x", seed="ones")
    found = kit.run(result, x=X)
    np.testing.assert_equal(found["s"], wanted["s"])
    assert (found["x_grad"] * X).sum() == pytest.approx(2 * wanted["y"].sum(), rel=1e-4)


@pytest.mark.parametrize("index", [0, 1, 6, 8])
def test_the_op_stays_where_another_form_of_it_is_exact(index):
    opset, node = NODES[index]
    (kept,) = set(
        kit.op_types(acdc.rewrite(measured(opset, node, "?,?,?,?"), shape="x=2,1,10,10"))
    ) - {"Constant", "Mul"}
    assert node.startswith(kept)


def test_a_node_with_no_other_form_is_refused():
    with pytest.raises(acdc.Error, match="would infer a wrong shape for Resize"):
        acdc.rewrite(measured(*NODES[2], "?,?,?,?"), shape="x=2,1,10,10", allow=["Resize", "Mul"])


@pytest.mark.parametrize("equation", ["abik,abkj->abij", "...ik,...kj", "abii,abkj->abij"])
@pytest.mark.parametrize("sizes", ["2", "n"])
@pytest.mark.parametrize("second", ["Identity(b)", "Concat<axis = 1>(b, c)"])
def test_an_einsum_that_broadcasts_stays_one(equation, sizes, second):
    model = kit.parse(f"""g (float[3, 1, 4, 4] a, float[1, {sizes}, 4, 5] b, float[1, 1, 4, 5] c)
        => (float[] y, int64[] s) {{
        d = {second}  h = Einsum<equation = "{equation}">(a, d)  y = Neg(h)  s = Shape(h) }}""")
    shapes = {"a": (3, 1, 4, 4), "b": (1, 2, 4, 5), "c": (1, 1, 4, 5)}
    feeds = {name: np.resize(X, shape) for name, shape in shapes.items()}
    d = np.concatenate([feeds["b"], feeds["c"]], 1) if "Concat" in second else feeds["b"]
    wanted = -np.einsum(equation, feeds["a"], d)
    found = kit.run(acdc.rewrite(model, shape="a=3,1,4,4", deny="MatMul"), **feeds)
    np.testing.assert_allclose(found["y"], wanted, 1e-5, 1e-5, strict=True)
    assert tuple(found["s"]) == wanted.shape
