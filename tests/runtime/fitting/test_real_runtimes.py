"""`--on` for real. These run with `-m runtimes`, and need the extras of those runtimes."""

import kit
import numpy as np
import pytest
from equivalence import assert_same, with_weights
from huggingface_hub import hf_hub_download

import acdc
from acdc.runtime.fitting import probing, runners

pytestmark = pytest.mark.runtimes
each_runtime = pytest.mark.parametrize("runtime", ["mnn", "opencv", "openvino", "tract"])
FLAGS = {"approximate": True, "assume_finite": True}

AWKWARD = """g (float[1, 2, 8, 8] x) => (float[] y) <float zero = {0}, float one = {1}> {
    c = Conv<pads = [1, 1, 1, 1]>(x, w) p = Greater(c, zero) q = Less(c, one) same = Equal(p, q)
    chosen = Where(same, c, one) n = MeanVarianceNormalization(chosen)
    g = com.microsoft.QuickGelu(n) y = LpPool<kernel_shape = [2, 2], p = 2>(g) }"""


@each_runtime
def test_ops_that_the_runtime_lacks_are_replaced(runtime):
    model = with_weights(kit.parse(AWKWARD), w=(3, 2, 3, 3))
    result = acdc.rewrite(model, on=runtime)
    assert result.report.decomposed and result.report.fit.error < 2e-3
    assert_same(model, result, tolerance=1e-4)


@each_runtime
def test_a_published_transformer(runtime):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    result = acdc.rewrite(path, on=runtime, shape="input_ids=1,16", **FLAGS)
    again = acdc.rewrite(path, shape="input_ids=1,16", **FLAGS, **result.report.fit.policy)
    assert result.to_proto() == again.to_proto()


@each_runtime
def test_the_gradients_of_a_small_network(runtime):
    model = kit.parse(
        """g (float[2, 2, 8, 8] x) => (float[] y) { c = Conv(x, w) r = Relu(c)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r) f = Flatten(p)
        m = MatMul(f, v) y = Softmax(m) }"""
    )
    dense = np.random.default_rng(0).normal(0, 0.1, (27, 4)).astype(np.float32)
    result = acdc.rewrite(
        with_weights(model, w=(3, 2, 3, 3), v=dense), grad="y", on=runtime, **FLAGS
    )
    assert set(result.report.gradients) == {"w", "v"} and result.report.fit.error < 2e-3


def test_probe_finds_what_the_shipped_table_says():
    with runners.chosen("tract", None) as runner:
        assert "Equal:bool" in probing.probe(runner, ["Equal"]).document["runtime"]["deny"]


def test_probe_finds_a_phrase_that_is_fused_into_an_approximation():
    with runners.chosen("mnn", None) as runner:
        assert probing.probe(runner, ["Erf"]).document["runtime"]["deny"] == ["Erf"]


def test_probe_keeps_only_the_remedy_that_a_phrase_needs():
    with runners.chosen("opencv", None) as runner:
        denied = probing.probe(runner, ["Tanh", "Mul"]).document["runtime"]["deny"]
    assert "Tanh:after=Mul" in denied and "Mul:leading-ones" not in denied
