"""Rules against PyTorch's autograd, on seeded random shapes and attributes."""

import random

import kit
import numpy as np
import pytest
import torch
from autograd import agree, ints, normal
from torch.nn import functional


@pytest.mark.parametrize("seed", range(30))
def test_broadcasts(seed):
    pick = random.Random(seed)
    full = [pick.randint(2, 4) for _ in range(3)]
    a, b = ([pick.choice([n, 1]) for n in full[pick.randint(0, 3) :]] for _ in "ab")
    op_type, reference = pick.choice(
        [
            ("Add", torch.add),
            ("Sub", torch.sub),
            ("Mul", torch.mul),
            ("Div", torch.div),
            ("Max", torch.maximum),
        ]
    )
    arrays = {"a": normal(*a), "b": np.asarray(np.abs(normal(*b)) + 0.5)}
    agree(f"y = {op_type}(a, b)", lambda a, b: reference(a, b), seed % 2, **arrays)


@pytest.mark.parametrize("open_sizes", [True, False])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3,), (3,)),
        ((3,), (3, 4)),
        ((2, 3), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 5, 3), (3, 4)),
        ((2, 5, 4), (4, 3)),
        ((5, 3), (2, 3, 4)),
        ((2, 1, 5, 3), (4, 3, 2)),
    ],
)
def test_matmul(a, b, open_sizes):
    agree("y = MatMul(a, b)", lambda a, b: a @ b, open_sizes, a=normal(*a), b=normal(*b))


@pytest.mark.parametrize("seed", range(40))
def test_conv(seed):
    pick = random.Random(seed)
    rank, group = pick.randint(1, 3), pick.choice([1, 1, 2, 3])
    kernel, strides, dilations = ([pick.randint(1, top) for _ in range(rank)] for top in (3, 3, 2))
    pads = [pick.randint(0, 2) for _ in range(2 * rank)]
    convolve = [functional.conv1d, functional.conv2d, functional.conv3d][rank - 1]

    def reference(x, w, b):
        padded = functional.pad(x, [p for i in reversed(range(rank)) for p in pads[i::rank]])
        return convolve(padded, w, b, strides, 0, dilations, group)

    settings = (
        f"kernel_shape = {kernel}, strides = {strides}, dilations = {dilations}, pads = {pads}"
    )
    x = normal(2, 2 * group, *(pick.randint(5, 8) for _ in range(rank)))
    w, b = normal(3 * group, 2, *kernel), normal(3 * group)
    agree(f"y = Conv<{settings}, group = {group}>(x, w, b)", reference, seed % 2, x=x, w=w, b=b)


@pytest.mark.parametrize("seed", range(24))
def test_pooling(seed):
    pick = random.Random(seed)
    k, s, p, ceil = pick.randint(2, 3), pick.randint(1, 3), pick.randint(0, 1), pick.randint(0, 1)
    settings = (
        f"kernel_shape = {[k] * 2}, strides = {[s] * 2}, pads = {[p] * 4}, ceil_mode = {ceil}"
    )
    x, count = normal(2, 3, pick.randint(5, 9), 7), pick.randint(0, 1)
    agree(
        f"y = MaxPool<{settings}>(x)",
        lambda x: functional.max_pool2d(x, k, s, p, ceil_mode=bool(ceil)),
        seed % 2,
        opset=22,
        x=x,
    )
    agree(
        f"y = AveragePool<{settings}, count_include_pad = {count}>(x)",
        lambda x: functional.avg_pool2d(x, k, s, p, bool(ceil), bool(count)),
        seed % 2,
        opset=22,
        x=x,
    )


@pytest.mark.parametrize("open_sizes", [True, False])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("indices", [2, [1, 1, -1], [[0, 2], [2, -3]]])
def test_gather(indices, axis, open_sizes):
    where = (slice(None),) * (axis % 3) + (torch.tensor(indices),)
    body = f"y = Gather<axis = {axis}>(x, i)"
    agree(body, lambda x: x[where], open_sizes, ints("i", indices), x=normal(3, 4, 5))


def test_an_embedding_loses_no_repeated_token_on_several_threads():
    ids = [7] * 3000 + [1, 599]
    agree("y = Gather(x, i)", lambda x: x[ids], False, ints("i", ids), x=normal(600, 64))


@pytest.mark.parametrize("seed", range(24))
def test_slice(seed):
    pick = random.Random(seed)
    start, end, step = pick.randint(-8, 3), pick.choice([-1, 4, 99]), pick.choice([1, 1, 2])
    stored = ", ".join(
        ints(*pair) for pair in zip("seap", ([start], [end], [-1], [step]), strict=True)
    )
    agree(
        "y = Slice(x, s, e, a, p)", lambda x: x[:, start:end:step], seed % 2, stored, x=normal(2, 6)
    )


@pytest.mark.parametrize(
    ("body", "reference"),
    [
        ("y = Relu(x)", torch.relu),
        ("y = Abs(x)", torch.abs),
        ("y = LeakyRelu(x)", functional.leaky_relu),
        ("y = Elu(x)", functional.elu),
        ("y = Softplus(x)", functional.softplus),
        ("y = Clip(x, zero, one)", lambda x: x.clamp(0, 1)),
        ("y = Max(x, zero)", lambda x: torch.maximum(x, torch.tensor(0.0))),
        ("y = ReduceMax(x)", lambda x: x.amax(0, keepdim=True)),
        ("r = Relu(x)  y = Sqrt(r)", lambda x: x.relu().sqrt()),
        ("z = Mul(x, zero)  y = ReduceL2(z)", lambda x: (x * 0).norm(dim=0, keepdim=True)),
    ],
)
def test_kinks_and_ties_follow_pytorch(body, reference):
    stored = "float zero = {0}, float one = {1}"
    agree(body, lambda x: reference(x), stored=stored, x=kit.floats(-1, 0, 0.5, 1, 2, 2))


def test_a_fully_masked_attention_row_has_a_zero_gradient():
    mask = torch.tensor([[0, -torch.inf], [-torch.inf, -torch.inf]])
    agree(
        "m = Add(x, mask)  s = Softmax(m)  n = IsNaN(s)  y = Where(n, zero, s)",
        lambda x: torch.ops.aten._safe_softmax(x + mask, -1),
        stored="float[2, 2] mask = {0, -inf, -inf, -inf}, float zero = {0}",
        x=normal(2, 2),
    )


DECOMPOSED_NORM = """
    m = ReduceMean<axes = [AXIS]>(x)  c = Sub(x, m)  p = Pow(c, two)
    v = ReduceMean<axes = [AXIS]>(p)  e = Add(v, eps)  d = Sqrt(e)  u = Div(c, d)
    s = Mul(u, w)  y = Add(s, b)"""


@pytest.mark.parametrize("axis", [-1, 1])
def test_a_expanded_layer_norm_is_fused_only_over_the_last_axis(axis):
    def reference(x, w, b):
        centered = x - x.mean(axis, keepdim=True)
        return centered / (centered.square().mean(axis, keepdim=True) + 0.01).sqrt() * w + b

    body, stored = (
        DECOMPOSED_NORM.replace("AXIS", str(axis)),
        "float two = {2}, float eps = {0.01}",
    )
    arrays = {"x": normal(2, 3, 130), "w": normal(130), "b": normal(130) + 1}
    result = agree(body, reference, False, stored, opset=11, **arrays)
    assert ("LayerNormalization" in kit.op_types(result)) == (axis == -1)
