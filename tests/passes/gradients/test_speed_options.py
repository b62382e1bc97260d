"""The faster forms of gradients, --recompute and --shape all give the plain results."""

import kit
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from derivatives import draw, match
from torch.nn.functional import conv1d, conv2d, conv3d

import acdc


@pytest.mark.parametrize(("size", "pads"), [((14, 15), 1), ((16, 13), 0), ((9, 23), 2)])
def test_a_wide_3_by_3_convolution_takes_winograds_form(size, pads):
    body = f"y = Conv<pads = {[pads] * 4}>(x, w)"
    feeds = {"x": draw(2, 64, *size), "w": draw(65, 64, 3, 3)}
    result = match(body, lambda x, w: conv2d(x, w, padding=pads), order=1, sizes="fixed", **feeds)
    assert kit.op_types(result).count("Conv") == 1


@pytest.mark.parametrize("batch", [0, 3])
@pytest.mark.parametrize(
    ("size", "kernel", "stride", "dilation", "pad"),
    [
        ((11,), (4,), 3, 2, 2),
        ((7, 8), (3, 2), 2, 1, 1),
        ((6, 5), (1, 1), 1, 1, 0),
        ((6, 5), (1, 1), 2, 1, 0),
        ((4, 5, 6), (2, 3, 2), 1, 2, 1),
    ],
)
def test_filter_gradients_as_matrix_products(size, kernel, stride, dilation, pad, batch):
    rank, x, w = len(size), np.float32(draw(batch, 16, *size)), np.float32(draw(17, 16, *kernel))
    sizes = size if set(kernel) == {1} else [f"s{axis}" for axis in range(rank)]
    model = kit.parse(f"""g (float[n, 16, {", ".join(map(str, sizes))}] x, float{list(w.shape)} w)
        => (y) {{ c = Conv<strides = {[stride] * rank}, dilations = {[dilation] * rank},
        pads = {[pad] * 2 * rank}>(x, w)  y = Mul(c, c) }}""")
    result = acdc.rewrite(model, grad="y", wrt="w", seed="ones")
    weight = torch.tensor(w, requires_grad=True)
    convolve = (conv1d, conv2d, conv3d)[rank - 1]
    convolve(torch.tensor(x), weight, None, stride, pad, dilation).square().sum().backward()
    assert kit.op_types(result).count("Conv") == 1
    np.testing.assert_allclose(kit.run(result, x=x, w=w)["w_grad"], weight.grad, 1e-3, 2e-3)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("size", "kernel", "stride", "dilation", "pad", "group"),
    [
        ((11,), (4,), 3, 2, 2, 1),
        ((7, 8), (3, 3), 1, 1, 1, 1),
        ((9, 8), (3, 2), 1, 2, 0, 2),
        ((7, 8), (3, 3), 1, 1, 1, 4),
        ((9, 10), (7, 7), 2, 1, 3, 1),
        ((6, 5), (1, 1), 2, 1, 0, 2),
        ((4, 5, 6), (2, 3, 2), 1, 2, 1, 1),
    ],
)
def test_for_cuda_a_convolutions_gradients_are_its_transpose_and_one_product(
    size, kernel, stride, dilation, pad, group, is_transposed
):
    rank, kind = len(size), "ConvTranspose" if is_transposed else "Conv"
    x, w = np.float32(draw(3, 4, *size)), np.float32(draw(4, 4 // group, *kernel))
    sizes = ", ".join(f"s{axis}" for axis in range(rank))
    model = kit.parse(f"""g (float[n, 4, {sizes}] x, float{list(w.shape)} w) => (y) {{
        c = {kind}<strides = {[stride] * rank}, dilations = {[dilation] * rank}, group = {group},
        pads = {[pad] * 2 * rank}>(x, w)  y = Mul(c, c) }}""")
    result = acdc.rewrite(model, grad="y", wrt=["x", "w"], seed="ones", target="cuda")
    made = kit.op_types(result)
    assert [made.count(name) for name in ("Conv", "ConvTranspose", "MatMul")] == [1, 1, 1]
    given = [torch.tensor(one, requires_grad=True) for one in (x, w)]
    convolve = getattr(torch, f"conv{'_transpose' * is_transposed}{rank}d")
    settings = {"stride": stride, "padding": pad, "dilation": dilation, "groups": group}
    convolve(*given, **settings).square().sum().backward()
    found = kit.run(result, x=x, w=w)
    for name, tensor in zip("xw", given, strict=True):
        np.testing.assert_allclose(found[f"{name}_grad"], tensor.grad, 1e-3, 1e-2)


def test_relu_under_a_root_still_has_a_zero_gradient():
    match("r = Relu(x)  y = Sqrt(r)", lambda x: x.relu().sqrt(), order=1, x=[-1.0, 4.0])


def tower(layers=9):
    nodes = "".join(
        f"""m{i} = MatMul(h{i}, w)  t{i} = Tanh(m{i})  d{i} = Dropout<seed = {i}>(t{i}, ratio, yes)
            s{i} = Sin(d{i})  p{i} = Mul(s{i}, t{i})  h{i + 1} = Add(p{i}, h{i}) """
        for i in range(layers)
    )
    stored = "float ratio = {0.2}, bool yes = {1}"
    return kit.parse(f"g (float[n, 4] h0, float[4, 4] w) => (h{layers}) <{stored}> {{ {nodes} }}")


@pytest.mark.parametrize("optimize", [True, False])
def test_recomputing_repeats_pure_nodes_only_and_changes_no_gradient(optimize):
    flags = {"grad": "h9", "wrt": ["h0", "w"], "seed": "ones"}
    plain, efficient = (acdc.rewrite(tower(), recompute=again, **flags) for again in (False, True))
    assert kit.op_types(efficient).count("Dropout") == 9
    assert kit.op_types(efficient).count("Tanh") > 12
    feeds = {"h0": np.float32(draw(5, 4)), "w": np.float32(draw(4, 4))}
    expected, actual = (kit.run(result, optimize, **feeds) for result in (plain, efficient))
    for name in ("h0_grad", "w_grad"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4)


def test_onnxruntime_does_not_merge_recomputed_nodes(tmp_path):

    efficient = acdc.rewrite(tower(), grad="h9", wrt="w", recompute=True)
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "o.onnx"), 3
    ort.InferenceSession(efficient.to_proto().SerializeToString(), options)
    optimized = [node.op_type for node in onnx.load(tmp_path / "o.onnx").graph.node]
    assert optimized.count("Tanh") == kit.op_types(efficient).count("Tanh")


PAIR = """g (float[n, m] a, float[n, 1] b) => (float[n, m] y) {
    s = Shape(a)  e = Expand(b, s)  y = Mul(a, e) }"""


def test_a_fixed_shape_spreads_by_name_and_folds():
    result = acdc.rewrite(kit.parse(PAIR), shape="a=2,3", verify=True)
    graph = result.model.graph
    assert [v.shape.numpy() for v in (*graph.inputs, *graph.outputs)] == [(2, 3), (2, 1), (2, 3)]
    assert "Shape" not in kit.op_types(result)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("a=2", "contradicts"),
        ({"a": (2, 3), "b": (4, 1)}, "contradicts"),
        ("aa=2,3", "Did you mean 'a'"),
        ("a=2,-1", "is not NAME=SIZES"),
    ],
)
def test_a_shape_that_does_not_fit_is_refused(shape, message):
    with pytest.raises(acdc.Error, match=message):
        acdc.rewrite(kit.parse(PAIR), shape=shape)


@pytest.mark.parametrize(
    ("bend", "form"),
    [
        ("s = Div(x, root)  b = Erf(s)", "none"),
        ("s = Div(root, x)  b = Erf(s)", None),
        ("p = Pow(x, three)  c = Mul(cubic, p)  a = Add(x, c)  s = Mul(a, k)  b = Tanh(s)", "tanh"),
    ],
)
def test_a_expanded_gelu_is_fused_and_a_lookalike_is_not(bend, form):
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5, "three": 3, "cubic": 0.044715, "k": 0.7978846}

    def reference(x):
        if form is None:
            return 0.5 * x * (1 + (2**0.5 / x).erf())
        return torch.nn.functional.gelu(x, approximate=form)

    body = f"{bend}  step = Add(b, one)  h = Mul(x, half)  y = Mul(step, h)"
    stored = ", ".join(f"float {name} = {{{value}}}" for name, value in numbers.items())
    result = match(body, reference, order=1, stored=stored, x=draw(7))
    assert ("Gelu" in kit.op_types(result)) == (form is not None)


def test_recompute_compares_a_maximum_with_the_very_values_that_it_came_from():
    layers = " ".join(f"h{i + 1} = Tanh(h{i})" for i in range(12))
    model = kit.parse(
        f"""g (float[9, 9] x) => (float[] top, float[] h12) {{
        a = Sin(x) b = Sin(a) top = ReduceMax(b) h0 = Add(a, top) {layers} }}"""
    )
    graph = acdc.rewrite(model, grad=["top", "h12"], wrt="x", recompute=True).model.graph
    assert any("again" in node.name for node in graph if node.name)
    (equal,) = (node for node in graph if node.op_type == "Equal")
    assert [value.name for value in equal.inputs] == ["b", "top"]


def test_another_runtime_gets_the_plain_form_of_a_convolutions_gradient():
    model = kit.parse("g (float[2, 64, 16, 16] x, float[64, 64, 3, 3] w) => (y) { y = Conv(x, w) }")
    flags = {"grad": "y", "wrt": ["x", "w"], "seed": "ones"}
    tuned, plain = (acdc.rewrite(model, target=name, **flags) for name in ("cpu", "tensorrt"))
    assert len(kit.op_types(plain)) < len(kit.op_types(tuned))
    feeds = {"x": np.float32(draw(2, 64, 16, 16)), "w": np.float32(draw(64, 64, 3, 3))}
    np.testing.assert_allclose(*(kit.run(r, **feeds)["w_grad"] for r in (tuned, plain)), atol=1e-2)
