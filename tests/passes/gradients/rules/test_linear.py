"""Gradients of Einsum, determinants, Fourier transforms and the losses."""

import random

import kit
import numpy as np
import pytest
import torch
from autograd import ints
from derivatives import draw, match, model_of
from differences import Differences
from torch.nn import functional

import acdc

DTYPES = [np.float32, np.float16, np.float64]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 5, 3), (3,)),
        ((5, 3), (3, 4)),
        ((2, 1, 5, 3), (4, 3, 2)),
    ],
)
def test_matmul_of_unknown_ranks(a, b):
    match("y = MatMul(a, b)", lambda a, b: a @ b, sizes="unranked", a=draw(*a), b=draw(*b))


def check_einsum(equation, shapes, **form):
    arrays = {
        name: draw(*shape, seed=ord(name)) for name, shape in zip("pqr", shapes, strict=False)
    }
    body = f'y = Einsum<equation = "{equation}">({", ".join(arrays)})'
    match(body, lambda **tensors: torch.einsum(equation, *tensors.values()), **form, **arrays)


@pytest.mark.parametrize("sizes", ["fixed", "open"])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ii", [(3, 3)]),
        ("iij -> ji", [(3, 3, 2)]),
        ("cb,ba", [(2, 3), (3, 4)]),
        (",i->i", [(), (3,)]),
        ("bhIe,bhJe->bhIJ", [(2, 2, 3, 4), (2, 2, 5, 4)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("i...j,jk->...k", [(2, 3, 4), (4, 2)]),
    ],
)
def test_einsum(equation, shapes, sizes):
    check_einsum(equation, shapes, sizes=sizes)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("...ij,...j,k->...k", [(2, 3, 4), (4,), (2,)]),
        ("...iij->...i", [(2, 3, 3, 4)]),
    ],
)
def test_einsum_with_batch_axes_of_unknown_number(equation, shapes):
    check_einsum(equation, shapes, sizes="unranked")


@pytest.mark.parametrize("seed", range(30))
def test_random_einsum(seed):
    pick = random.Random(seed)
    terms = ["".join(pick.choices("ijkl", k=pick.randint(1, 3))) for _ in range(pick.randint(1, 3))]
    letters = sorted(set("".join(terms)))
    result = "".join(pick.sample(letters, pick.randint(0, len(letters))))
    shapes = []
    for term in terms:
        sizes = {letter: pick.choice([n, n, n, 1]) for n, letter in enumerate("ijkl", 2)}
        shapes.append([sizes[letter] for letter in term])
    form = {"sizes": ["fixed", "open", "unranked"][seed % 3], "dtype": DTYPES[seed // 3 % 3]}
    check_einsum(f"{','.join(terms)}->{result}", shapes, **form)


@pytest.mark.parametrize("sizes", ["fixed", "open", "unranked"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (2, 1, 3, 3), (2, 9, 9)])
def test_det(shape, sizes):
    match("y = Det(x)", lambda x: x.det(), sizes=sizes, x=draw(*shape))


def expanded_determinant(x):
    if x.shape[-1] == 1:
        return x[..., 0, 0]
    return sum(
        (-1) ** n * x[..., 0, n] * expanded_determinant(x[..., 1:, np.arange(x.shape[-1]) != n])
        for n in range(x.shape[-1])
    )


@pytest.mark.parametrize("sizes", ["fixed", "open"])
def test_det_of_singular_matrices(sizes):
    x = np.stack([draw(4, 4) * (np.arange(4) >= lost) for lost in range(5)])
    match("y = Det(x)", expanded_determinant, order=1, sizes=sizes, x=x)
    match("y = Det(x)", expanded_determinant, sizes=sizes, x=x if sizes == "fixed" else x[:2])


def test_the_second_derivative_that_elimination_loses_is_nan():
    feeds = {"x": np.diag(kit.floats(2, 3, 0, 0))}
    first = acdc.rewrite(model_of("y = Det(x)", feeds), grad="y", wrt="x").to_proto()
    second = acdc.rewrite(first, grad="x_grad", wrt="x", seed="ones")
    assert np.isnan(kit.run(second, **feeds)[second.report.gradients["x"]][2:, 2:]).all()


def as_complex(x):
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


def as_pairs(z):
    return torch.stack([z.real, z.imag], -1) if z.is_complex() else z[..., None]


@pytest.mark.parametrize("seed", range(24))
def test_dft(seed):
    pick = random.Random(seed)
    inverse, onesided = seed % 2, seed // 2 % 2
    axis, n = pick.choice([None, 0, 1, -2]), pick.choice([None, 3, 4, 7])
    opset, components = pick.choice([17, 20]), 1 + inverse if onesided else pick.randint(1, 2)
    along = {None: 1 if opset == 17 else 2, -2: 2}.get(axis, axis)
    shape = [3, 4, 5, components]
    if inverse and onesided and n:
        shape[along] = n // 2 + 1
    transform = [torch.fft.fft, torch.fft.ifft, torch.fft.rfft, torch.fft.irfft][seed % 4]
    integers = {"n": n, "a": axis if opset == 20 else None}
    inputs = ", ".join('""' if value is None else name for name, value in integers.items())
    integers = {name: value for name, value in integers.items() if value is not None}
    stored = {"stored": ", ".join(ints(*pair) for pair in integers.items())}
    old_axis = f", axis = {axis}" if opset == 17 and axis is not None else ""
    call = f"DFT<inverse = {inverse}, onesided = {onesided}{old_axis}>"
    match(
        f"y = {call}(x, {inputs})".replace(', "")', ")"),
        lambda x, **_: as_pairs(transform(as_complex(x), n, along)),
        opset=opset,
        sizes=pick.choice(["fixed", "open", "unranked"]),
        dtype=pick.choice(DTYPES),
        **pick.choice([integers, stored]),
        x=draw(*shape),
    )


def assert_differences(body, x, opset=18, stored=""):
    feeds = {"x": x.astype(np.float32)}
    model = model_of(body, feeds, opset, stored)
    seed = draw(*kit.run(model, **feeds)["y"].shape).astype(np.float32)
    outputs = kit.run(acdc.rewrite(model, grad="y", wrt="x"), **feeds, y_grad=seed)
    Differences(model, feeds, {"y": seed}).assert_gradient("x", outputs["x_grad"])


@pytest.mark.parametrize(("bins", "n"), [(3, 8), (3, 9), (5, 4), (3, 3), (5, 6), (6, 6), (1, 4)])
def test_inverse_dft_of_too_few_or_too_many_bins(bins, n):
    body = "y = DFT<inverse = 1, onesided = 1>(x, n)"
    assert_differences(body, draw(1, bins, 2), 20, ints("n", n))


def test_inverse_dft_of_more_bins_than_onnxruntime_can_mirror_is_refused():
    feeds, body = {"x": np.zeros((1, 9, 2), np.float32)}, "y = DFT<inverse = 1, onesided = 1>(x, n)"
    with pytest.raises(acdc.Error, match=r"DFT.*9 bins for 4 samples"):
        acdc.rewrite(model_of(body, feeds, 20, ints("n", 4), "fixed"), grad="y", wrt="x")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "n", "step", "onesided"),
    [((2, 30, 1), 8, 3, 1), ((1, 23), 5, 7, 1), ((2, 17, 2), 6, 2, 0)],
)
def test_stft(shape, n, step, onesided, dtype):
    def reference(x, w=1, **_):
        frames = (x if x.ndim == 2 else as_complex(x)).unfold(1, n, step) * w
        return as_pairs(torch.fft.rfft(frames) if onesided else torch.fft.fft(frames))

    call, form = f"y = STFT<onesided = {onesided}>", {"dtype": dtype, "x": draw(*shape)}
    match(f"{call}(x, s, w)", reference, stored=ints("s", step), w=draw(n), **form)
    match(f'{call}(x, s, "", n)', reference, sizes="fixed", s=step, n=n, **form)


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.parametrize("op_type", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_losses(op_type, seed):
    pick, reduction = random.Random(seed), ["none", "sum", "mean"][seed % 3]
    rest, ignored = pick.choice([(), (3,), (2, 2)]), pick.choice([None, 1, -100])
    labels = np.random.default_rng(seed).integers(0, 4, (5, *rest))
    labels[0] = ignored or 0

    def reference(x, t, w=None):
        counts = t != (ignored or -1)
        logarithms = x.log_softmax(1) if "Softmax" in op_type else x
        weight = counts * (1 if w is None else w[t * counts])
        each = functional.nll_loss(logarithms, t * counts, reduction="none") * weight
        return {"none": each, "sum": each.sum(), "mean": each.sum() / weight.sum()}[reduction]

    feeds = {"x": draw(5, 4, *rest), "t": labels} | ({"w": np.exp(draw(4))} if seed % 2 else {})
    settings = f'reduction = "{reduction}"' + (f", ignore_index = {ignored}" if ignored else "")
    form = {"sizes": pick.choice(["fixed", "open"]), "dtype": pick.choice(DTYPES)}
    match(f"y = {op_type}<{settings}>({', '.join(feeds)})", reference, opset=13, **form, **feeds)


def test_a_batch_of_ignored_labels_has_a_zero_gradient():
    feeds = {"x": draw(2, 3).astype(np.float32), "t": np.array([-100, -100])}
    model = model_of("y = SoftmaxCrossEntropyLoss<ignore_index = -100>(x, t)", feeds)
    np.testing.assert_equal(kit.run(acdc.rewrite(model, grad="y", wrt="x"), **feeds)["x_grad"], 0)


ROW, MATRIX = "coefficients = [0.5, -1.0, 2.0]", "coefficients = [0.5, -1.0, 2.0, 1.0, 0.3, -0.2]"
SVM = (
    "coefficients = [0.5, -1.0], support_vectors = [0.5, -1.0, 2.0, 1.0, 0.3, -0.2], "
    "n_supports = 2, rho = [0.1], kernel_params = [0.3, 0.2, 3.0]"
)
TRANSFORMS = [f'post_transform = "{t}"' for t in ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")]
CLASSIFIER = "label, y = LinearClassifier<classlabels_ints = [0, 1]"

SVC = "label, y = SVMClassifier<kernel_params = [0.3, 0.2, 3.0], rho = [0.1, -0.2, 0.3]"
TWO_CLASSES = (
    "classlabels_ints = [0, 1], vectors_per_class = [1, 1], coefficients = [0.5, -1.0], "
    "support_vectors = [0.5, -1.0, 2.0, 1.0, 0.3, -0.2]"
)
THREE_CLASSES = (
    "classlabels_ints = [0, 1, 2], vectors_per_class = [1, 2, 1], "
    f"coefficients = {draw(8).tolist()}, support_vectors = {draw(12).tolist()}"
)


@pytest.mark.parametrize("shape", [(4, 3), (3,)])
@pytest.mark.parametrize(
    "call",
    [
        "y = ArrayFeatureExtractor(x, i)",
        "y = FeatureVectorizer<inputdimensions = [2, 5]>(x, x)",
        "y = Imputer<imputed_value_floats = [1.0], replaced_value_float = 9.0>(x)",
        "y = Scaler<scale = [1.0, 2.0, 3.0], offset = [1.0, 0.0, 1.0]>(x)",
        *(f'y = Normalizer<norm = "{norm}">(x)' for norm in ("MAX", "L1", "L2")),
        *(f"y = LinearRegressor<{ROW}, {t}>(x)" for t in TRANSFORMS[:2]),
        *(f"y = LinearRegressor<{MATRIX}, targets = 2, {t}>(x)" for t in TRANSFORMS),
        *(f"{CLASSIFIER}, {ROW}, intercepts = [0.1], {t}>(x)" for t in TRANSFORMS),
        *(f"{CLASSIFIER}, {MATRIX}, intercepts = [0.1, 0.2], {t}>(x)" for t in TRANSFORMS),
        f"y = SVMRegressor<{ROW}, n_supports = 0, rho = [0.1], kernel_params = [0.0, 0.0, 0.0]>(x)",
        *(
            f'y = SVMRegressor<{SVM}, kernel_type = "{kernel}">(x)'
            for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")
        ),
        *(
            f'{SVC}, {classes}, kernel_type = "RBF", {t}>(x)'
            for classes in (TWO_CLASSES, THREE_CLASSES, f"classlabels_ints = [0, 1], {MATRIX}")
            for t in TRANSFORMS
        ),
    ],
)
def test_classical_models(call, shape):
    assert_differences(
        call.replace("y = ", "y = ai.onnx.ml."), draw(*shape), stored=ints("i", [2, 2])
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (f'y = LinearRegressor<{ROW}, post_transform = "PROBIT">(x)', "LinearRegressor.*PROBIT"),
        (f"{SVC}, {TWO_CLASSES}, prob_a = [1.0], prob_b = [0.0]>(x)", "SVMClassifier.*raw scores"),
    ],
)
def test_approximated_probabilities_are_refused(call, message):
    model = model_of(call.replace("y = ", "y = ai.onnx.ml."), {"x": np.ones((2, 3), np.float32)})
    with pytest.raises(acdc.Error, match=message):
        acdc.rewrite(model, grad="y", wrt="x")
