"""The quantizer's mathematics, each part against a plain computation."""

from itertools import combinations

import kit
import numpy as np
import pytest
from narrowing import cnn, layered, mlp, normal

from acdc.ir.files import load, save
from acdc.passes.quantize import layers, outputs, rounding
from acdc.passes.quantize.cut import Labelling
from acdc.passes.quantize.equalization import equalize
from acdc.passes.quantize.ranges import Histogram
from acdc.passes.quantize.sensitivity import Sensitivity


@pytest.mark.parametrize("seed", range(8))
def test_the_cut_is_the_cheapest_labelling(seed):
    random, labelling, units = np.random.default_rng(seed), Labelling(), range(7)
    charges = [
        (set(random.choice(7, random.integers(1, 4)).tolist()), n % 2, random.random())
        for n in range(24)
    ]
    for some, if_narrow, cost in charges:
        charge = labelling.charge_if_any_is_narrow if if_narrow else labelling.charge_if_any_is_wide
        charge([(unit,) for unit in some], cost)

    def total(narrow):
        return sum(x for some, kind, x in charges if (some & narrow if kind else some - narrow))

    least = min(total(set(some)) for count in range(8) for some in combinations(units, count))
    found = labelling.narrow()
    assert total({unit for unit in units if (unit,) in found}) == pytest.approx(least)


@pytest.mark.parametrize("form", [rounding.PAIRED_BYTES, rounding.Format(0, 15, 32)])
def test_compensation_lowers_the_error_of_a_product_to_what_was_expected(form):
    x = normal(2000, 12) @ normal(12, 80) + 0.3 * normal(2000, 80)
    matrix, factors = normal(200, 80), [rounding.Factor.of((x.T @ x)[None], 0)]

    def error(factors):
        codes, scales, zeros = rounding.rounded(matrix, form, factors, 0)
        assert form.low <= codes.min() and codes.max() <= form.high
        blocks = np.arange(80) // (form.block or 80)
        back = (codes.astype(float) - zeros[:, blocks]) * scales[:, blocks]
        return np.square(x @ (back - matrix).T).sum()

    assert error(factors) < 0.4 * error([])
    expected = rounding.expected_errors(matrix, form, rounding.pivots(factors)).sum()
    assert 0.7 < error(factors) / expected < 1.6


@pytest.mark.parametrize(
    "attributes",
    [
        "pads = [2, 0, 1, 1], strides = [2, 1]",
        'auto_pad = "SAME_LOWER", strides = [2, 2]',
        "dilations = [2, 1], group = 2",
    ],
)
def test_the_moments_of_a_convolution_give_the_size_of_its_results(attributes):
    text = f"g (float[1, 4, 9, 8] x) => (float[] y) {{ y = Conv<{attributes}>(x, w) }}"
    model = layered(text, w=(6, 2 if "group" in attributes else 4, 3, 2))
    x = normal(1, 4, 9, 8).cumsum(2)
    y = kit.run(model, x=x)["y"]
    (weight,) = layers.weights(load.load(model))
    one = Sensitivity(weight, is_thorough=True, rounds_inputs=False)
    one.add({"x": x}, {"y": np.ones_like(y)})
    (moments,) = one._moments
    filters = weight.matrix.reshape(len(moments), -1, moments.shape[1])
    found = np.einsum("gri,gij,grj->gr", filters, moments, filters) / filters.shape[1]
    np.testing.assert_allclose(found.ravel(), np.square(y).sum((0, 2, 3)), 1e-4)


def test_a_range_leaves_out_a_far_value_only_if_nothing_depends_on_it():
    x = np.append(np.linspace(0, 1, 100_000, dtype=np.float32), np.float32(30))

    def top(slope):
        histogram = Histogram("x")
        histogram.add({"x": x}, {"x": np.append(np.ones_like(x[1:]), np.float32(slope))})
        return histogram.grid(is_symmetric=False).scale * 255

    assert top(0) < 27 and top(10) > 29.9


@pytest.mark.parametrize(("make", "shape"), [(mlp, (8, 128)), (cnn, (2, 3, 16, 16))])
def test_equalizing_changes_weights_and_no_result(make, shape):
    proto, x = make(), normal(*shape)
    model = load.load(proto)
    found = [Sensitivity(one, False, False) for one in layers.weights(model)]
    for one in found:
        columns, (layer,) = one.weight.matrix.shape[1], one.weight.layers
        is_conv = layer.kind == layers.Kind.CONVOLUTION
        one.peaks = np.exp(2 * normal(columns // 9 if is_conv else columns))
        one.rows += 1
        one.squares += np.repeat(one.peaks**2, 9 if is_conv else 1)
    equalize(model, found, worthwhile=0)
    assert sum("/equalized" in name for name in model.graph.initializers) >= 3
    after = kit.run(save.whole_proto(model), x=x)["features"]
    np.testing.assert_allclose(after, kit.run(proto, x=x)["features"], atol=2e-5)


@pytest.mark.parametrize(
    ("declared", "nodes", "meanings"),
    [
        ("float[n, 8] logits", "logits = Add(a, a)", {"logits": "probabilities"}),
        (
            "float[n, 16] y",
            "s = Sigmoid(a) b = Exp(a) y = Concat<axis = 1>(b, s)",
            {"b": "values", "s": "scores"},
        ),
        ("int64[n, 1] y", "b = Relu(a) y = ArgMax<axis = 1>(b)", {"b": "probabilities"}),
    ],
)
def test_the_error_follows_what_an_output_means(declared, nodes, meanings):
    model = layered(f"g (float[n, 8] x) => ({declared}) {{ a = MatMul(x, w) {nodes} }}", w=(8, 8))
    found = {part.name: part.meaning.value for part in outputs.parts(load.load(model))}
    assert found == meanings
