"""Gradients of the ops that pick, move and pad elements."""

import math
import random

import kit
import numpy as np
import pytest
import torch
from autograd import ints
from derivatives import draw, match
from torch.nn import functional

SIZES = ["fixed", "open", "unranked"]
DTYPES = [np.float32, np.float16, np.float64]


def settings(seed, **integers):
    """The integers as constants or as feeds, with some kind of sizes and some float type."""
    form = {"sizes": SIZES[seed % 3], "dtype": DTYPES[seed // 3 % 3]}
    if seed % 2:
        return form | integers
    return form | {"stored": ", ".join(ints(*pair) for pair in integers.items())}


def moved(x, move):
    """`move` applied to a tensor, where it only works on numpy arrays."""
    origins = move(np.arange(x.numel()).reshape(x.shape))
    return x.flatten()[torch.tensor(origins.copy())]


@pytest.mark.parametrize("seed", range(24))
def test_slice(seed):
    pick = random.Random(seed)
    axes, steps = pick.sample([0, -2, 2], 2), [pick.choice([1, 1, 2, 3, -1, -2]) for _ in "ab"]
    starts = [pick.choice([0, 1, 4, -2, 99]) if step < 0 else pick.randint(-8, 3) for step in steps]
    ends = [pick.choice([-1, 4, 99]) if step > 0 else pick.choice([0, -99]) for step in steps]
    where = [slice(None)] * 3
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        where[axis] = slice(*bounds)
    form = settings(seed, s=starts, e=ends, p=steps)
    form["stored"] = ", ".join(filter(None, [form.get("stored"), ints("a", axes)]))
    result = match(
        "y = Slice(x, s, e, a, p)",
        lambda x, **_: moved(x, lambda at: at[tuple(where)]),
        **form,
        x=draw(5, 6, 7),
    )
    assert "Size" not in kit.op_types(result)  # no element is numbered


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_pad_with_copies(mode, seed):
    pick = random.Random(seed)
    top = 2 if mode == "reflect" else 7
    pads = [pick.choice([-1, 0, 0, 1, top]) for _ in range(6)]

    def padded(at):
        cuts = [slice(max(-pads[a], 0), n + min(pads[a + 3], 0)) for a, n in enumerate(at.shape)]
        return np.pad(at[tuple(cuts)], np.maximum(pads, 0).reshape(2, 3).T, mode)

    body, form = f'y = Pad<mode = "{mode}">(x, p)', settings(seed, p=pads)
    match(body, lambda x, **_: moved(x, padded), opset=19, **form, x=draw(4, 5, 4))


@pytest.mark.parametrize("seed", range(4))
def test_pad_of_some_axes(seed):
    form = settings(seed, p=[2, -1], a=[-1])
    match(
        "y = Pad(x, p, v, a)",
        lambda x, v, **_: torch.cat([v.expand(2, 2), x[:, :-1]], 1),
        **form,
        x=draw(2, 4),
        v=0.5,
    )
    body = 'y = Pad<mode = "edge">(x, p, "", a)'
    match(body, lambda x, **_: x[:, [0, 0, 0, 1, 2]], **form, x=draw(2, 4))


MOVES = [
    ("y = Tile(x, i)", [2, 1, 1, 3], lambda x: x.repeat(2, 1, 1, 3)),
    (
        "y = CenterCropPad<axes = [-1, 1]>(x, i)",
        [5, 1],
        lambda x: functional.pad(x[:, 1:2], (1, 2)),
    ),
    ("c = Cast<to = 9>(i)  y = Compress<axis = -3>(x, c)", [0, 1, 1], lambda x: x[:, 1:3]),
    ("c = Cast<to = 9>(i)  y = Compress(x, c)", [1, 0, 1], lambda x: x.flatten()[[0, 2]]),
    ("c = Cast<to = 9>(i)  y = Compress<axis = 0>(x, c)", [0, 0], lambda x: x[:0]),
    ("y, at = TopK<axis = 1>(x, i)", [2], lambda x: x.topk(2, 1).values),
    ("y = GatherND(x, i)", [[0, 1], [-1, 2], [0, 1]], lambda x: x[[0, 1, 0], [1, 2, 1]]),
    ("y = GatherND<batch_dims = 1>(x, i)", [[3], [-4]], lambda x: x[[0, 1], [3, 0]]),
    ('y = DepthToSpace<blocksize = 2, mode = "CRD">(x)', [0], lambda x: torch.pixel_shuffle(x, 2)),
    (
        "y = SpaceToDepth<blocksize = 2>(x)",
        [0],
        lambda x: x.permute(0, 2, 3, 1).reshape(2, 16, 1, 1),
    ),
    (
        "y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, i)",
        [3, 0],
        lambda x: torch.stack([x[0, [2, 1, 0, 3]], x[1]]),
    ),
]


@pytest.mark.parametrize("seed", [0, 1, 2, 5, 7])
@pytest.mark.parametrize(("body", "integers", "reference"), MOVES, ids=[m[0] for m in MOVES])
def test_moves(body, integers, reference, seed):
    match(body, lambda x, **_: reference(x), **settings(seed, i=integers), x=draw(2, 4, 2, 2))


@pytest.mark.parametrize("sizes", ["fixed", "open"])
@pytest.mark.parametrize("opset", [11, 18])
def test_picking_nothing(opset, sizes):
    form, nothing = {"order": 1, "opset": opset, "sizes": sizes}, np.zeros((0, 1), np.int64)
    for x in (draw(3, 2), draw(600, 2)):
        match("y = Gather(x, i)", lambda x, i: x[i], **form, x=x, i=nothing)
    match("y = GatherND(x, i)", lambda x, i: x[:0], **form, x=draw(3, 2), i=nothing)
    arrays = {"x": draw(3, 2), "i": nothing, "u": draw(0, 2)}
    match("y = ScatterND(x, i, u)", lambda x, i, u: x + u.sum(), **form, **arrays)
    arrays = {"x": draw(0, 2), "c": np.zeros(0, bool)}
    match("y = Compress<axis = 0>(x, c)", lambda x, c: x[c], **form, **arrays)


OLD_FORMS = [
    (7, "y = Slice<starts = [1], ends = [99], axes = [1]>(x)", lambda x: x[:, 1:]),
    (7, "y, i = TopK<k = 2, axis = 1>(x)", lambda x: x.topk(2, 1).values),
    (7, "y = ReduceProd<axes = [0], keepdims = 0>(x)", lambda x: x[0] * x[1]),
    (7, "z, y = Split<axis = 1, split = [1, 3]>(x)", lambda x: x[:, 1:]),
    (
        9,
        'y = Pad<mode = "reflect", pads = [0, 0, 2, 0, -1, 0]>(x)',
        lambda x: x[:, :3, [2, 1, 0, 1, 2]],
    ),
    (
        10,
        "y = Pad<pads = [0, 0, 1, 0, 0, -1], value = 2.0>(x)",
        lambda x: functional.pad(x, (1, -1), value=2),
    ),
    (11, "y = Softmax(x)", lambda x: x.flatten(1).softmax(1).view_as(x)),
    (12, "z = Unsqueeze<axes = [0, 2]>(x)  y = Squeeze<axes = [0]>(z)", lambda x: x[:, None]),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("opset", "body", "reference"), OLD_FORMS, ids=[f[1] for f in OLD_FORMS])
def test_old_signatures(opset, body, reference, dtype):
    match(body, reference, order=1, opset=opset, dtype=dtype, x=draw(2, 4, 3))


def test_the_first_of_equal_elements_takes_the_gradient_of_unique():
    match("y = Unique(x)", lambda x: x.flatten()[[1, 0]], x=[[3.0, 1.0], [3.0, 1.0]])


def test_one_hot():
    match(
        "y = OneHot(i, n, v)",
        lambda v, i, n: v[torch.tensor([[0, 1, 0], [0, 0, 1], [0, 0, 0]])],
        v=[0.1, 0.7],
        i=[1, -1, 5],
        n=3,
    )


def test_range():
    def reference(a, b, d):
        return a + torch.arange(4) * d

    match("y = Range(a, b, d)", reference, a=0.5, b=3.0, d=0.7)


def scattered(x, places, updates, reduction):
    """One update at a time, so that derivatives of every order are plain."""
    terms = [[element] for element in x.flatten()]
    for place, update in zip(places.flat, updates.flatten(), strict=True):
        terms[place].append(update)
    combine = {
        "none": lambda listed: listed[-1],
        "add": sum,
        "mul": math.prod,
        "max": lambda listed: torch.stack(listed).amax(),
        "min": lambda listed: torch.stack(listed).amin(),
    }[reduction]
    return torch.stack([combine(listed) for listed in terms]).reshape(x.shape)


@pytest.mark.parametrize("seed", [0, 1, 2, 7])
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters_with_repeated_indices_ties_and_zeros(reduction, seed):
    numbers, pick = np.arange(12).reshape(3, 4), np.random.default_rng(seed)
    elements, rows = pick.integers(-4, 4, (2, 7)), pick.integers(-3, 3, (5, 1))
    for call, indices, places in (
        ("ScatterElements<axis = -1, ", elements, np.take_along_axis(numbers[:2], elements, 1)),
        ("ScatterND<", rows, numbers[rows[:, 0]]),
    ):
        match(
            f'y = {call}reduction = "{reduction}">(x, i, u)',
            lambda x, u, places=places, **_: scattered(x, places, u, reduction),
            **settings(seed, i=indices),
            x=pick.integers(-1, 3, (3, 4)) * 1.5,
            u=pick.integers(-1, 3, places.shape) * 1.5,
        )
