"""Ops that read an image at computed places, and the rarer convolutions, against PyTorch."""

import itertools
import math
import random

import kit
import numpy as np
import pytest
import torch
from derivatives import draw, match, model_of
from differences import Differences
from torch.nn import functional

import acdc

PADDINGS = ["zeros", "border", "reflection"]
SAMPLERS = [
    (rank, mode, padding, align)
    for rank, mode, padding, align in itertools.product(
        (2, 3), ("nearest", "linear", "cubic"), PADDINGS, (0, 1)
    )
    if (rank, mode) != (3, "cubic")
]


def attribute_text(**attributes):
    return ", ".join(f"{name} = {value!r}".replace("'", '"') for name, value in attributes.items())


def between(pick, low, high, count):
    return [pick.randint(low, high) for _ in range(count)]


def assert_unchanged(body, result, opset, **feeds):
    """The op is replaced by its decomposition, which must give what onnxruntime's kernel does."""
    feeds = {n: x.astype(np.float32) if x.dtype.kind == "f" else x for n, x in feeds.items()}
    expected = kit.run(model_of(body, feeds, opset), **feeds)["y"]
    seeds = dict.fromkeys(result.report.seeds.values(), expected)
    found = kit.run(result, **feeds, **seeds)["y"]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, strict=True)


def sampler(mode, padding, align):
    name = mode if mode == "nearest" else f"bi{mode}"
    return lambda x, grid: functional.grid_sample(x, grid, name, padding, bool(align))


@pytest.mark.parametrize(("rank", "mode", "padding", "align"), SAMPLERS)
def test_grid_sample(rank, mode, padding, align):
    pick = random.Random(f"{rank} {mode} {padding} {align}")
    opset = pick.choice([16, 20]) if rank == 2 else 20
    name = f"bi{mode}" if opset == 16 and mode != "nearest" else mode
    attributes = attribute_text(mode=name, padding_mode=padding, align_corners=align)
    body = f"y = GridSample<{attributes}>(x, grid)"
    x, grid = draw(2, 3, *between(pick, 2, 6, rank)), draw(2, *between(pick, 2, 4, rank), rank) * 2
    settings = {"order": 1, "opset": opset, "sizes": pick.choice(["open", "fixed"])}
    result = match(body, sampler(mode, padding, align), x=x, grid=grid, **settings)
    assert_unchanged(body, result, opset, x=x, grid=grid)


@pytest.mark.parametrize("align", [0, 1])
@pytest.mark.parametrize("padding", PADDINGS)
def test_grid_sample_on_pixels_and_borders_follows_pytorch(padding, align):
    body = f"y = GridSample<{attribute_text(padding_mode=padding, align_corners=align)}>(x, grid)"
    steps = np.arange(-14, 15) / 4
    grid = np.stack(np.meshgrid(steps, steps), -1)[None].repeat(2, 0)
    for shape in [(4 + align, 4 + align), (1, 4 + align)]:
        reference = sampler("linear", padding, align)
        match(body, reference, order=1, opset=20, x=draw(2, 1, *shape), grid=grid)


def test_points_far_outside_read_zeros_even_past_an_infinite_border():
    feeds = {"x": kit.floats([[[np.inf, 1]]]), "grid": kit.floats([[[-9, 0], [np.inf, 0]]])}
    model = model_of("y = GridSample(x, grid)", feeds, 20)
    outputs = kit.run(acdc.rewrite(model, grad="y", wrt=list(feeds), seed="ones"), **feeds)
    assert not any(output.any() for output in outputs.values())


def bilinear(x, rows, columns):
    """x[channel, row, column] between its pixels, with zeros outside. It has second derivatives."""
    down = (1 - (rows[..., None] - torch.arange(x.shape[1])).abs()).relu()
    across = (1 - (columns[..., None] - torch.arange(x.shape[2])).abs()).relu()
    return torch.einsum("chw,...h,...w->c...", x, down, across)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_spatial_transformer_in_every_type(dtype):
    def reference(x, theta):
        grid = functional.affine_grid(theta, [2, 2, 3, 4], align_corners=True)
        return torch.vmap(bilinear)(x, (grid[..., 1] + 1) * 1.5, grid[..., 0] + 1)

    body = """grid = AffineGrid<align_corners = 1>(theta, size)
              y = GridSample<align_corners = 1>(x, grid)"""
    settings = {"opset": 20, "stored": "int64[4] size = {2, 2, 3, 4}", "dtype": dtype}
    order = 1 if dtype == np.float16 else 2
    match(body, reference, x=draw(2, 2, 4, 3), theta=draw(2, 2, 3) / 2, order=order, **settings)


@pytest.mark.parametrize("align", [0, 1])
@pytest.mark.parametrize("size", [[2, 3, 4, 5], [3, 1, 2, 4, 3]])
def test_affine_grid_of_a_fed_size(size, align):
    match(
        f"y = AffineGrid<align_corners = {align}>(theta, size)",
        lambda theta, size: functional.affine_grid(theta, size.tolist(), bool(align)),
        opset=20,
        theta=draw(size[0], len(size) - 2, len(size) - 1),
        size=size,
    )


@pytest.mark.parametrize("seed", range(8))
def test_deform_conv(seed):
    pick = random.Random(seed)
    group, offset_group, outputs = between(pick, 1, 2, 3)
    kernel, strides, dilations = (between(pick, 1, top, 2) for top in (3, 2, 2))
    sizes, pads = between(pick, 5, 7, 2), between(pick, 0, 2, 4)
    starts = [
        torch.arange(-pads[i], sizes[i] + pads[i + 2] - (kernel[i] - 1) * dilations[i], strides[i])
        for i in range(2)
    ]
    places, count = list(map(len, starts)), math.prod(kernel)

    def reference(x, w, offset, b=None, mask=None):
        shifts = offset.unflatten(1, (offset_group, *kernel, 2))
        rows = shifts[:, :, :, :, 0] + starts[0][:, None]
        rows = rows + torch.arange(kernel[0]).view(-1, 1, 1, 1) * dilations[0]
        columns = shifts[:, :, :, :, 1] + starts[1]
        columns = columns + torch.arange(kernel[1]).view(-1, 1, 1) * dilations[1]
        read = torch.vmap(torch.vmap(bilinear))(x.unflatten(1, (offset_group, -1)), rows, columns)
        if mask is not None:
            read = read * mask.unflatten(1, (offset_group, 1, *kernel))
        filters = w.view(len(w), -1, 1, 1)
        return functional.conv2d(read.flatten(1, 4), filters, b, groups=group)

    feeds = {"x": draw(2, 4, *sizes), "w": draw(outputs * group, 4 // group, *kernel)}
    feeds["offset"] = draw(2, offset_group * count * 2, *places)
    if seed % 3:
        feeds |= {"b": draw(outputs * group), "mask": draw(2, offset_group * count, *places)}
    groups = attribute_text(group=group, offset_group=offset_group)
    steps = attribute_text(strides=strides, dilations=dilations, pads=pads)
    body = f"y = DeformConv<{groups}, {steps}>({', '.join(feeds)})"
    result = match(body, reference, order=1, opset=19, sizes=["open", "fixed"][seed % 2], **feeds)
    assert_unchanged(body, result, 19, **feeds)


@pytest.mark.parametrize("seed", range(12))
def test_causal_conv_with_state(seed):
    pick = random.Random(seed)
    width, length, gap = pick.choice([1, 4, 17]), pick.choice([2, 9]), pick.randint(1, 2)
    activation, last = pick.choice(["none", "silu"]), pick.randint(0, 1)

    def reference(x, w, b=None, past=None):
        if last:
            x, past = (t if t is None else t.flatten(2).mT for t in (x, past))
        history = (
            functional.pad(x, ((width - 1) * gap, 0)) if past is None else torch.cat([past, x], 2)
        )
        y = functional.conv1d(history, w, b, dilation=gap, groups=6)
        both = torch.cat(
            [functional.silu(y) if activation == "silu" else y, history[..., length:]], 2
        )
        return both.mT.unflatten(2, (2, 3)) if last else both

    def signal(count):
        return draw(2, count, 2, 3) if last else draw(2, 6, count)

    feeds = {"x": signal(length), "w": draw(6, 1, width)}
    if width > 1 and seed % 3:
        feeds |= {"b": draw(6), "past": signal((width - 1) * gap)}
    settings = attribute_text(activation=activation, dilation=gap, channels_last=last)
    body = f"""out, state = com.microsoft.CausalConvWithState<{settings}>({", ".join(feeds)})
               y = Concat<axis = {2 - last}>(out, state)"""
    result = match(body, reference, order=1, sizes=["open", "fixed"][seed % 2], **feeds)
    assert_unchanged(body, result, 18, **feeds)


def test_causal_conv_with_a_window_of_states_is_refused():
    body = "y, state = com.microsoft.CausalConvWithState<state_window = 2>(x, w)"
    model = model_of(body, {"x": draw(1, 2, 5).astype("f"), "w": draw(2, 1, 3).astype("f")})
    with pytest.raises(acdc.Error, match="CausalConvWithState"):
        acdc.rewrite(model, grad="y", wrt="x")


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ({}, lambda t: t),
        ({"activation": "Relu"}, torch.relu),
        ({"activation": "Tanh"}, torch.tanh),
        ({"activation": "Sigmoid"}, torch.sigmoid),
        ({"activation": "LeakyRelu", "activation_params": [0.25]}, lambda t: t.max(t / 4)),
        ({"activation": "Clip", "activation_params": [-1.0, 2.0]}, lambda t: t.clamp(-1, 2)),
        (
            {"activation": "HardSigmoid", "activation_params": [0.25, 0.5]},
            lambda t: (t / 4 + 0.5).clamp(0, 1),
        ),
    ],
)
def test_fused_conv(activation, function):
    settings = attribute_text(group=2, strides=[2, 1], pads=[1, 0, 1, 0], **activation)
    body = f"y = com.microsoft.FusedConv<{settings}>(x, w, b, z)"
    feeds = {"x": draw(2, 4, 5, 4), "w": draw(6, 2, 3, 2), "b": draw(6), "z": draw(2, 6, 3, 3)}

    def reference(x, w, b, z):
        return function(functional.conv2d(x, w, b, (2, 1), (1, 0), groups=2) + z)

    assert_unchanged(body, match(body, reference, order=1, **feeds), 18, **feeds)


@pytest.mark.parametrize("size", [1, 3, 7])
def test_local_response_norm(size):
    body = f"y = LRN<size = {size}, alpha = 0.5, beta = 0.6, bias = 2.0>(x)"
    x = draw(2, 5, 3, 2)

    def reference(x):
        return functional.local_response_norm(x, size, 0.5, 0.6, 2)

    match(body, reference, x=x)
    assert_unchanged(body, match(body, reference, order=1, sizes="fixed", x=x), 18, x=x)


def boxes(seed, count):
    """Some reach outside a 7 x 9 image, some are small, and the last is inside out."""
    numbers = np.random.default_rng(seed)
    corners = numbers.uniform(-3, 7, (count, 2))
    sizes = numbers.uniform(0.5, 3, (count, 2)) ** 2
    sizes[-1:] *= -1
    return np.concatenate([corners, corners + sizes], 1), numbers.integers(0, 2, count)


@pytest.mark.parametrize("seed", range(16))
def test_roi_align(seed):
    """PyTorch itself has no such op, so onnxruntime's kernel is differenced."""
    pick = random.Random(seed)
    opset, (height, width) = pick.choice([10, 13, 16, 19]), between(pick, 1, 3, 2)
    settings = {"mode": ["avg", "max"][seed % 2], "sampling_ratio": pick.choice([0, 0, 1, 2])}
    settings |= {"output_height": height, "output_width": width, "spatial_scale": 0.75}
    if opset == 19:
        settings["coordinate_transformation_mode"] = "output_half_pixel"
    rois, images = boxes(seed, 5)
    feeds = {"x": draw(2, 3, 7, 9).astype("f"), "rois": rois.astype("f"), "images": images}
    body = f"y = RoiAlign<{attribute_text(**settings)}>(x, rois, images)"
    model = model_of(body, feeds, opset, sizes=pick.choice(["open", "fixed"]))
    result = acdc.rewrite(model, grad="y", wrt=["x", "rois"])
    assert_unchanged(body, result, opset, **feeds)
    weights = draw(5, 3, height, width).astype("f")
    outputs = kit.run(result, y_grad=weights, **feeds)
    for name in ("x", "rois"):
        Differences(model, feeds, {"y": weights}).assert_gradient(name, outputs[f"{name}_grad"])


@pytest.mark.parametrize("seed", range(6))
def test_max_roi_pool(seed):
    shape = between(random.Random(seed), 1, 4, 2)
    rois, images = boxes(seed, 6)
    rois = np.column_stack([images, rois.round()])  # scaled, some corners are halves
    x = np.random.default_rng(seed).permutation(2 * 3 * 7 * 9).reshape(2, 3, 7, 9) / 4 - 60.1
    feeds = {"x": x.astype("f"), "rois": rois.astype("f")}
    settings = attribute_text(pooled_shape=shape, spatial_scale=[0.5, 1.0][seed % 2])
    body = f"y = MaxRoiPool<{settings}>(x, rois)"
    model, weights = model_of(body, feeds), draw(6, 3, *shape).astype("f")
    outputs = kit.run(acdc.rewrite(model, grad="y", wrt=list(feeds)), y_grad=weights, **feeds)
    # All pixels differ, so each output tells which of them it is.
    wins = outputs["y"][..., None] == feeds["x"].ravel()
    np.testing.assert_allclose(outputs["x_grad"].ravel(), np.tensordot(weights, wins, 4), atol=1e-5)
    assert not outputs["rois_grad"].any()


@pytest.mark.parametrize(
    "body",
    [
        "y = RoiAlign(x, rois, images)",
        'y = RoiAlign<mode = "max">(x, rois, images)',
        """column = Cast<to = 1>(images)
           axes = Constant<value_ints = [1]>()
           first = Unsqueeze(column, axes)
           table = Concat<axis = 1>(first, rois)
           y = MaxRoiPool<pooled_shape = [2, 2]>(x, table)""",
    ],
    ids=["mean", "largest", "pool"],
)
def test_no_boxes_give_a_gradient_of_zeros(body):
    feeds = {"x": draw(2, 3, 7, 9).astype("f"), "rois": np.zeros((0, 4), "f")}
    feeds["images"] = np.zeros(0, np.int64)
    result = acdc.rewrite(model_of(body, feeds), grad="y", wrt="x", seed="ones")
    np.testing.assert_array_equal(kit.run(result, **feeds)["x_grad"], 0 * feeds["x"], strict=True)


@pytest.mark.parametrize(
    ("op_type", "opset", "feeds"),
    [
        ("GridSample", 16, {"x": draw(1, 2, 3, 4), "grid": draw(1, 2, 2, 2)}),
        ("RoiAlign", 10, {"x": draw(2, 1, 7, 9), "rois": boxes(0, 3)[0], "i": np.array([1, 0, 1])}),
        ("DeformConv", 19, {"x": draw(1, 1, 3, 3), "w": draw(2, 1, 2, 2), "o": draw(1, 8, 2, 2)}),
    ],
)
def test_denied_samplers_are_expanded(op_type, opset, feeds):
    feeds = {n: x.astype("f") if x.dtype.kind == "f" else x for n, x in feeds.items()}
    body = f"y = {op_type}({', '.join(feeds)})"
    result = acdc.rewrite(model_of(body, feeds, opset), deny=[op_type])
    assert op_type not in kit.op_types(result)
    assert_unchanged(body, result, opset, **feeds)
