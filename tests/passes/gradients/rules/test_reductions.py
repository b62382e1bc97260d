"""Gradients of reductions and norms."""

import io
import math
import random

import kit
import numpy as np
import onnx
import pytest
import torch
from autograd import ints
from derivatives import draw, match, model_of
from torch.nn import functional

import acdc

DTYPES = [np.float32, np.float16, np.float64]


def product(x, axes, keepdim):
    for axis in axes:
        x = math.prod(x.split(1, axis))
    return x if keepdim else x.squeeze(axes)


REDUCTIONS = {
    "Sum": torch.sum,
    "Mean": torch.mean,
    "Max": torch.amax,
    "Prod": product,
    "L1": lambda x, axes, keepdim: x.abs().sum(axes, keepdim),
    "L2": lambda x, axes, keepdim: x.square().sum(axes, keepdim).sqrt(),
    "SumSquare": lambda x, axes, keepdim: x.square().sum(axes, keepdim),
    "LogSumExp": torch.logsumexp,
}


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(
    ("axes", "keepdims", "noop", "fed", "sizes", "dtype"),
    [
        ([-1, 0], 0, 0, False, "fixed", np.float16),
        ([1], 1, 0, False, "unranked", np.float64),
        ([2, -3], 0, 0, True, "open", np.float32),
        ([], 0, 0, True, "fixed", np.float64),
        ([], 0, 0, False, "open", np.float32),
        ([], 0, 1, True, "open", np.float32),
    ],
)
def test_reductions(name, axes, keepdims, noop, fed, sizes, dtype):
    def reference(x, **_):
        if noop:
            return REDUCTIONS[name](x[None], [0], False)
        return REDUCTIONS[name](x, axes or [0, 1, 2], bool(keepdims))

    body = f"y = Reduce{name}<keepdims = {keepdims}, noop_with_empty_axes = {noop}>(x, a)"
    given = {"a": np.array(axes, np.int64)} if fed else {"stored": ints("a", axes)}
    match(body, reference, sizes=sizes, dtype=dtype, **given, x=draw(2, 3, 3))


WITH_ZEROS = [[2, 3, 0.5, -1, 4], [2, 0, 0.5, -1, 4], [0, 3, 0, -1, 4], [0, 0, 1, 0, 4]]


@pytest.mark.parametrize("sizes", ["fixed", "open"])
def test_a_product_with_zeros(sizes):
    body, stored = "y = ReduceProd(x, a)", ints("a", [1])
    match(
        body,
        lambda x: product(x, [1], True),
        order=3 if sizes == "fixed" else 2,
        sizes=sizes,
        stored=stored,
        x=WITH_ZEROS,
    )


@pytest.mark.parametrize("sizes", ["fixed", "open"])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_running_product_with_zeros(exclusive, reverse, sizes):
    def reference(x):
        columns = (x.flip(1) if reverse else x).unbind(1)
        ones = torch.ones(len(x))
        y = torch.stack([math.prod(columns[: n + 1 - exclusive], start=ones) for n in range(5)], 1)
        return y.flip(1) if reverse else y

    body = f"y = CumProd<exclusive = {exclusive}, reverse = {reverse}>(x, a)"
    match(body, reference, opset=26, sizes=sizes, stored=ints("a", -1), x=WITH_ZEROS)


def gradient_of_sum(body, x):
    x = np.array(x, np.float32)
    model = model_of(body, {"x": x}, opset=13)
    return kit.run(acdc.rewrite(model, grad="y", wrt="x", seed="ones"), x=x)["x_grad"]


def test_a_product_that_underflows_keeps_its_gradient():
    gradient = gradient_of_sum("y = ReduceProd(x)", [1e-30, 1e-25])
    np.testing.assert_allclose(gradient, [1e-25, 1e-30], 1e-6)


def test_log_sum_exp_of_masked_rows():
    rows = [[-np.inf, -np.inf], [-np.inf, 3], [-1e9, -1e9]]
    gradient = gradient_of_sum("y = ReduceLogSumExp<axes = [1]>(x)", rows)
    np.testing.assert_allclose(gradient, [[0, 0], [0, 1], [0.5, 0.5]], atol=1e-7)


@pytest.mark.parametrize(
    "call",
    [
        "LpNormalization<p = 1>",
        "LpNormalization",
        "ReduceL2",
        "MeanVarianceNormalization<axes=[1]>",
    ],
)
def test_the_zero_vector_has_a_zero_gradient(call):
    np.testing.assert_equal(gradient_of_sum(f"y = {call}(x)", [[0, 0]]), 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "norm",
    [
        lambda x: x.norm(3, 1),
        lambda x: torch.linalg.vector_norm(x, 1.5, 1),
        lambda x: torch.linalg.matrix_norm(x[:1]) + x.norm(),
        lambda x: torch.cdist(x, x),
        lambda x: x.std(1),
        lambda x: functional.cosine_similarity(x, x + 3**-0.5),  # the export clamps otherwise
    ],
)
def test_exported_norms_have_no_nan_at_the_zero_vector(norm):
    class Module(torch.nn.Module):
        def forward(self, x):
            return norm(x)

    x, file = torch.tensor([[0.0, 0, 0], [1, 2, 4]], requires_grad=True), io.BytesIO()
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": [0, 1]}}
    torch.onnx.export(Module(), (x,), file, dynamo=False, **names)
    result = acdc.rewrite(onnx.load_from_string(file.getvalue()), grad="y", wrt="x", seed="ones")
    (expected,) = torch.autograd.grad(norm(x).sum(), x)
    np.testing.assert_allclose(
        kit.run(result, x=x.detach().numpy())["x_grad"], expected, 1e-4, 1e-6
    )


@pytest.mark.parametrize(
    "root", ["y = Sqrt(m)", "h = Constant<value = float {0.5}>()  y = Pow(m, h)"]
)
def test_a_root_is_flat_at_zero_whatever_leads_to_it(root):
    clamp = "c = Constant<value = int64 {0}>()  z = Cast<to = 1>(c)  m = Max(x, z)"
    np.testing.assert_equal(gradient_of_sum(f"{clamp}  {root}", [0, 4]), [0, 0.25])


NORMS = {
    "inference": (
        "v = Exp(w)  y = BatchNormalization(x, w, b, b, v)",
        13,
        lambda x, w, b: (x - b[:, None]) * (w / (w.exp() + 1e-5).sqrt())[:, None] + b[:, None],
    ),
    "training": (
        "y, m, v = BatchNormalization<training_mode = 1>(x, w, b, w, b)",
        15,
        lambda x, w, b: functional.batch_norm(x, None, None, w, b, True),
    ),
    "old training": (
        "y, m, v, s, t = BatchNormalization(x, w, b, w, b)",
        9,
        lambda x, w, b: functional.batch_norm(x, None, None, w, b, True),
    ),
    "saved deviation": (
        "z, m, v, s, y = BatchNormalization(x, w, b, w, b)",
        9,
        lambda x, w, b: (x.var((0, 2), correction=0) + 1e-5).rsqrt(),
    ),
    "saved mean": (
        "z, m, v, y, t = BatchNormalization(x, w, b, w, b)",
        7,
        lambda x, w, b: x.mean((0, 2)),
    ),
    "not spatial": (
        "t = Transpose(x)  m = ReduceMean<axes = [0], keepdims = 0>(t)  v = Exp(m)"
        "  y = BatchNormalization<spatial = 0, epsilon = 0.5>(t, m, v, m, v)",
        7,
        lambda x, w, b: (
            (x.permute(2, 1, 0) - (m := x.mean(2).T)) * m / (m.exp() + 0.5).sqrt() + m.exp()
        ),
    ),
    "running variance": (
        "z, m, y = BatchNormalization<training_mode = 1>(x, w, b, w, b)",
        15,
        lambda x, w, b: b.lerp(x.var((0, 2), correction=0), 1 - float(np.float32(0.9))),
    ),
    "instance": (
        "y = InstanceNormalization(x, w, b)",
        7,
        lambda x, w, b: functional.instance_norm(x, weight=w, bias=b),
    ),
    "group": (
        "y = GroupNormalization<num_groups = 2>(x, w, b)",
        21,
        lambda x, w, b: functional.group_norm(x, 2, w, b),
    ),
    "old group": (
        "z = Concat<axis = 1>(x, x)  y = GroupNormalization<num_groups = 4>(z, w, b)",
        18,
        lambda x, w, b: functional.group_norm(
            x.repeat(1, 2, 1), 4, w.repeat_interleave(2), b.repeat_interleave(2)
        ),
    ),
    "layer": (
        "t = Transpose<perm = [0, 2, 1]>(x)  y = LayerNormalization(t, w, b)",
        17,
        lambda x, w, b: functional.layer_norm(x.mT, [4], w, b),
    ),
    "rms": (
        "t = Transpose<perm = [0, 2, 1]>(x)  y = RMSNormalization<axis = -2>(t, w)",
        23,
        lambda x, w, b: functional.rms_norm(x.mT, [3, 4], eps=1e-5) * w,
    ),
    "l1": (
        "y = LpNormalization<p = 1, axis = 1>(x)",
        7,
        lambda x, w, b: functional.normalize(x, 1),
    ),
    "l2": ("y = LpNormalization<axis = 1>(x)", 22, lambda x, w, b: functional.normalize(x)),
    "mean and variance": (
        "y = MeanVarianceNormalization<axes = [0, 2]>(x)",
        9,
        lambda x, w, b: functional.batch_norm(x, None, None, training=True, eps=1e-30),
    ),
}


@pytest.mark.parametrize(
    ("sizes", "dtype"), list(zip(["open", "fixed", "unranked"], DTYPES, strict=True))
)
@pytest.mark.parametrize("name", NORMS)
def test_norms(name, sizes, dtype):
    body, opset, reference = NORMS[name]
    arrays = {"x": draw(2, 4, 3), "w": draw(4), "b": draw(4, seed=1)}
    match(body, reference, opset=opset, sizes=sizes, dtype=dtype, **arrays)


@pytest.mark.parametrize("seed", range(20))
def test_norms_of_random_shapes(seed):
    pick = random.Random(seed)
    groups, epsilon = pick.randint(1, 3), pick.choice([2**-10, 0.5])
    shape = [pick.randint(1, 3), 2 * groups, *pick.choices([3, 4], k=pick.randint(1, 3))]
    axis = pick.randrange(-len(shape), len(shape))
    block = shape[axis:]
    call, reference = [
        (
            f"y = LayerNormalization<axis = {axis}, ",
            lambda x, w, b: functional.layer_norm(x, block, eps=epsilon) * w + b,
        ),
        (
            f"y = GroupNormalization<num_groups = {groups}, ",
            lambda x, w, b: functional.group_norm(x, groups, w, b, epsilon),
        ),
        (
            "y = InstanceNormalization<",
            lambda x, w, b: functional.instance_norm(x, weight=w, bias=b, eps=epsilon),
        ),
        (
            "y, m, v = BatchNormalization<training_mode = 1, ",
            lambda x, w, b: functional.batch_norm(x, None, None, w, b, True, eps=epsilon),
        ),
    ][seed % 4]
    w, b = (
        draw(*([pick.choice([n, 1]) for n in block] if "Layer" in call else shape[1:2]), seed=k)
        for k in range(2)
    )
    body = f"{call}epsilon = {epsilon}>(x, w, b{', w, b' * ('Batch' in call)})"
    sizes = pick.choice(["fixed", "open"])
    match(body, reference, order=1, opset=21, sizes=sizes, x=draw(*shape), w=w, b=b)
