"""Convolution, pooling and resampling, with seeded random attributes and sizes.

Most of these ops are linear in each input, so onnxruntime's own kernel gives their exact Jacobian.
"""

import math
import random

import kit
import numpy as np
import onnx
import pytest
from autograd import agree, normal
from differences import Differences
from onnx.reference import ReferenceEvaluator
from torch.nn import functional

import acdc
from acdc.ir.files import load
from acdc.ir.shapes import Shapes

AUTO_PADS = ["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def one_node(op_type, inputs, open_sizes, stored=(), opset=19, **attributes):
    """`inputs` has an array, or None, for each of the op's. Those in `stored` are constant."""

    def declared(name, x):
        is_open = open_sizes and x.ndim > 1
        shape = [f"{name}{axis}" if is_open else n for axis, n in enumerate(x.shape)]
        dtype = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        return onnx.helper.make_tensor_value_info(name, dtype, shape)

    domain, _, op_type = op_type.rpartition("::")
    names = ["" if x is None else name for name, x in inputs.items()]
    feeds = {name: x for name, x in inputs.items() if x is not None and name not in stored}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, names, ["y"], domain=domain, **attributes)],
        "g",
        [declared(name, x) for name, x in feeds.items()],
        [onnx.ValueInfoProto(name="y")],
        [onnx.numpy_helper.from_array(inputs[n], n) for n in stored if inputs[n] is not None],
    )
    opsets = [onnx.helper.make_opsetid(*pair) for pair in ({domain: 1} | {"": opset}).items()]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def backward(model, feeds, wrt):
    """The seed and the gradients. The result, and its proven shape, must be as before."""
    y = kit.run(model, **feeds)["y"]
    loaded = load.load(model)
    proven = Shapes(loaded)[loaded.graph.outputs[0]].shape or y.shape
    assert all(m == n for m, n in zip(proven, y.shape, strict=True) if isinstance(m, int))
    seed = normal(*y.shape).astype(y.dtype)
    result = acdc.rewrite(model, grad="y", wrt=list(wrt))
    outputs = kit.outputs(kit.session(result, threads=2), feeds | {"y_grad": seed})
    slack = 2e-2 if y.dtype == np.float16 else 1e-4
    np.testing.assert_allclose(outputs["y"], y, slack, slack, strict=True)
    gradients = {name: outputs[f"{name}_grad"] for name in wrt}
    assert all((g.shape, g.dtype) == (feeds[n].shape, feeds[n].dtype) for n, g in gradients.items())
    return seed, gradients


def assert_transposes(model, feeds, wrt="x"):
    """<seed, f(v) - f(0)> = <gradient, v>, for the inputs in which the op is linear."""
    seed, gradients = backward(model, feeds, wrt)
    session, draw = kit.session(model), np.random.default_rng(0)
    for name, gradient in gradients.items():
        (origin,) = session.run(None, feeds | {name: np.zeros_like(gradient)})
        for v in draw.standard_normal((3, *gradient.shape), np.float32):
            terms = seed * (session.run(None, feeds | {name: v})[0] - origin).astype(float)
            slack = 1e-4 * (np.linalg.norm(terms) + 1)
            assert np.sum(gradient * v, dtype=float) == pytest.approx(terms.sum(), abs=slack), name


def assert_differences(model, feeds, wrt="x"):
    seed, gradients = backward(model, feeds, wrt)
    differences = Differences(model, feeds, {"y": seed})
    for name, gradient in gradients.items():
        differences.assert_gradient(name, gradient)


def between(pick, low, high, count):
    return [pick.randint(low, high) for _ in range(count)]


def window(pick, rank):
    kernel, auto_pad = between(pick, 1, 3, rank), pick.choice(AUTO_PADS)
    strides = pick.choice(
        [[1] * rank, kernel, between(pick, 1, 3, rank), between(pick, 1, 7, rank)]
    )
    pads = [pick.randrange(k) for k in kernel * 2] if auto_pad == "NOTSET" else None
    dilations = between(pick, 1, pick.randint(1, 2), rank)
    if auto_pad.startswith("SAME") and max(dilations) > 1:
        strides = list(map(min, strides, kernel))
    return kernel, {"auto_pad": auto_pad, "strides": strides, "pads": pads, "dilations": dilations}


@pytest.mark.parametrize("seed", range(40))
def test_conv(seed):
    pick = random.Random(seed)
    rank, group, inputs, outputs = between(pick, 1, 3, 4)
    kernel, settings = window(pick, rank)
    if settings["auto_pad"].startswith("SAME"):
        del settings["dilations"]  # onnxruntime has no kernel for that
    elif settings["pads"]:
        settings["pads"] = between(pick, 0, 3, 2 * rank)
    x = normal(2, inputs * group, *between(pick, 5, 12, rank))
    arrays = {"x": x, "w": normal(outputs * group, inputs, *kernel), "b": normal(outputs * group)}
    stored = pick.choice(["", "wb"])
    model, feeds = one_node("Conv", arrays, seed % 2, stored, group=group, **settings)
    assert_transposes(model, feeds, feeds)


@pytest.mark.parametrize("open_sizes", [True, False])
def test_conv_with_dilations_and_auto_pad_follows_the_standard(open_sizes):
    arrays = {"x": normal(1, 2, 9), "w": normal(3, 2, 4)}
    model, feeds = one_node("Conv", arrays, open_sizes, auto_pad="SAME_LOWER", dilations=[3])
    explicit, _ = one_node("Conv", arrays, open_sizes, pads=[5, 4], dilations=[3])
    seed, expected = backward(explicit, feeds, "xw")
    result = acdc.rewrite(model, grad="y", wrt=["x", "w"]).to_proto()
    found = ReferenceEvaluator(result).run(["x_grad", "w_grad"], feeds | {"y_grad": seed})
    for actual, wanted in zip(found, expected.values(), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_conv_transpose(seed):
    pick = random.Random(seed)
    rank, group, inputs, outputs = between(pick, 1, 3, 4)
    kernel, settings = window(pick, rank)
    sizes = between(pick, 3, 5, rank)
    settings["output_padding"] = [pick.randrange(stride) for stride in settings["strides"]]
    if pick.random() < 0.3:
        steps = zip(sizes, settings["strides"], kernel, settings["dilations"], strict=True)
        full = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in steps]
        settings["output_shape"] = [
            pick.randint(max(m, n - 3), n) for m, n in zip(sizes, full, strict=True)
        ]
    x, w = normal(2, inputs * group, *sizes), normal(inputs * group, outputs, *kernel)
    arrays = {"x": x, "w": w, "b": normal(outputs * group)}
    model, feeds = one_node("ConvTranspose", arrays, seed % 2, group=group, **settings)
    assert_transposes(model, feeds, "xwb")


@pytest.mark.parametrize("seed", range(10))
def test_col2im(seed):
    pick = random.Random(seed)
    rank = pick.randint(1, 3)
    block, strides, dilations = (between(pick, 1, top, rank) for top in (3, 3, 2 - rank % 2))
    image, pads = between(pick, 5, 8, rank), between(pick, 0, 2, 2 * rank)
    count = math.prod(
        (image[i] + sum(pads[i::rank]) - (block[i] - 1) * dilations[i] - 1) // strides[i] + 1
        for i in range(rank)
    )
    x = normal(2, 2 * math.prod(block), count)
    arrays = {"x": x, "i": np.array(image), "b": np.array(block)}
    settings = {"pads": pads, "strides": strides, "dilations": dilations}
    assert_transposes(*one_node("Col2Im", arrays, seed % 2, pick.choice(["", "ib"]), **settings))


@pytest.mark.parametrize("seed", range(60))
def test_average_pool(seed):
    pick = random.Random(seed)
    rank = pick.randint(1, 3)
    kernel, settings = window(pick, rank)
    settings |= {"ceil_mode": pick.randint(0, 1), "count_include_pad": pick.randint(0, 1)}
    x = normal(2, 3, *between(pick, 5, 12, rank))
    assert_transposes(*one_node("AveragePool", {"x": x}, seed % 2, kernel_shape=kernel, **settings))


@pytest.mark.parametrize("seed", range(20))
def test_lp_pool_and_max_pool(seed):
    pick = random.Random(seed)
    rank = pick.randint(1, 3)
    kernel, settings = window(pick, rank)
    settings |= {"kernel_shape": kernel, "ceil_mode": pick.randint(0, 1)}
    shape = (2, 2, *between(pick, 5, 8, rank))
    distinct = np.random.default_rng(seed).permutation(math.prod(shape)).reshape(shape)
    x = ((distinct - distinct.size // 2 + 0.5) * 0.1).astype(np.float32)
    p = pick.randint(1, 4)
    assert_differences(*one_node("LpPool", {"x": x}, seed % 2, p=p, **settings))
    assert_differences(*one_node("GlobalLpPool", {"x": normal(2, 3, 4, 2)}, seed % 2, p=p))
    settings |= {
        "strides": between(pick, 1, 1 + min(kernel) // 2, rank),
        "storage_order": seed % 3 // 2,
    }
    assert_differences(*one_node("MaxPool", {"x": x}, seed % 2, **settings))


@pytest.mark.parametrize(
    ("body", "reference"),
    [
        ("y = MaxPool<kernel_shape = [2]>(x)", lambda x: functional.max_pool1d(x, 2, 1)),
        ("y = GlobalMaxPool(x)", lambda x: functional.adaptive_max_pool1d(x, 1)),
        ("y = LpPool<kernel_shape = [2]>(x)", lambda x: x.unfold(2, 2, 1).norm(dim=-1)),
        ("y = GlobalLpPool<p = 3>(x)", lambda x: x.norm(3, dim=-1, keepdim=True)),
    ],
)
def test_ties_and_zero_norms_follow_pytorch(body, reference):
    agree(body, reference, x=kit.floats([[0, 0, 2, 2, 1], [0, 0, 0, 0, 0]]))


def test_unpooling_counts_a_place_that_is_written_twice_once():
    arrays = {"x": normal(1, 1, 3), "i": np.array([[[1, 1, 3]]])}
    assert_transposes(*one_node("MaxUnpool", arrays, True, kernel_shape=[2], strides=[1]))


TRANSFORMS = [
    *("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"),
    *("asymmetric", "align_corners", "tf_crop_and_resize"),
]


@pytest.mark.parametrize("seed", range(120))
def test_resize(seed):
    pick = random.Random(seed)
    mode, transform = pick.choice(["nearest", "linear", "cubic"]), pick.choice(TRANSFORMS)
    layouts = [(2, [0, 1]), (4, [2, 3]), (4, [3, 2]), (4, [-1])]
    if mode != "cubic":
        layouts += [(3, [2]), (3, [0, 1, 2]), (4, [1, 2]), (5, [2, 3, 4])]
    rank, axes = pick.choice(layouts)
    x = normal(*between(pick, 2, 7, rank))
    settings = {"mode": mode, "coordinate_transformation_mode": transform}
    if mode == "nearest":
        roundings = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
        settings["nearest_mode"] = pick.choice(roundings)
    else:
        settings |= {"antialias": pick.randint(0, 1), "cubic_coeff_a": pick.choice([-0.5, -0.75])}
        if mode == "cubic" or settings["antialias"]:
            settings["exclude_outside"] = pick.randint(0, 1)
    scales, sizes = np.ones(rank, np.float32), np.array(x.shape)
    roi = np.array([[0] * rank, [1] * rank], np.float32)
    for axis in axes:
        scales[axis], sizes[axis] = pick.choice([0.5, 0.6, 1, 1.1, 1.7, 2, 3]), pick.randint(1, 12)
        roi[:, axis] = pick.sample([pick.uniform(-0.3, 0.4), pick.uniform(0.6, 1.3)], 2)
    by_size = pick.randint(0, 1)
    if pick.randint(0, 1):
        scales, sizes, roi, settings["axes"] = scales[axes], sizes[axes], roi[:, axes], axes
        if by_size and min(axes) >= 0 and min(sizes) > 3:
            policies = ["stretch", "not_larger", "not_smaller"]
            settings["keep_aspect_ratio_policy"] = pick.choice(policies)
    arrays = {
        "x": x,
        "r": roi.ravel() if transform == "tf_crop_and_resize" else None,
        "s": None if by_size else scales,
        "n": sizes if by_size else None,
    }
    stored = pick.choice(["", "rsn"])
    assert_transposes(*one_node("Resize", arrays, seed % 2, stored, **settings))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("length", "scale"), [(100_000, 1.7), (120_000, 1 / 300), (400, 300)])
def test_resize_of_a_long_signal(length, scale, mode):
    arrays = {"x": normal(1, 2, length), "r": None, "s": kit.floats(1, 1, scale)}
    assert_transposes(*one_node("Resize", arrays, True, "s", mode=mode))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_the_older_forms_of_resize(op_type, opset, mode):
    arrays = {"x": normal(1, 2, 3, 5), "s": kit.floats(1, 1, 2, 1.5 if opset == 9 else 0.7)}
    assert_transposes(*one_node(op_type, arrays, True, "s", opset, mode=mode))


def test_repeating_pixels_has_one_pooling_for_its_gradient():
    arrays = {"x": normal(1, 2, 3, 5), "r": None, "s": kit.floats(1, 1, 2, 3)}
    model, feeds = one_node("Resize", arrays, True, "s", opset=13)
    assert_transposes(model, feeds)
    result = acdc.rewrite(model, grad="y", wrt="x")
    assert "AveragePool" in kit.op_types(result)
    assert result.model.opset_imports[""] == 13


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("height", [1, 2, 3])
@pytest.mark.parametrize(
    "pool",
    [
        "AveragePool<kernel_shape = [2, 2], strides = [2, 2]>",
        "AveragePool<kernel_shape = [3, 3], strides = [2, 2]>",
        "AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>",
        "AveragePool<kernel_shape = [2, 3]>",
        "LpPool<kernel_shape = [2, 3]>",
    ],
)
def test_a_pool_of_an_image_that_is_smaller_than_its_window(pool, height, is_open):
    sizes = "N, C, H, W" if is_open else f"1, 2, {height}, 4"
    model = kit.parse(f"g (float[{sizes}] x) => (y) {{ y = {pool}(x) }}")
    x = np.random.default_rng(0).uniform(1, 2, (1, 2, height, 4)).astype(np.float32)
    found = kit.run(acdc.rewrite(model, grad="y", wrt="x", seed="ones"), x=x)
    assert found["x_grad"].shape == x.shape
    # A pool is homogeneous, so by Euler's theorem this product is its sum.
    np.testing.assert_allclose((found["x_grad"] * x).sum(), found["y"].sum(), 1e-5)
