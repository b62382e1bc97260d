"""`--on` for real. These run with `-m runtimes`, and need the extras of those runtimes."""

from collections import Counter

import kit
import narrowing
import numpy as np
import onnx
import pytest
from equivalence import assert_same, with_weights
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

import acdc
from acdc.runtime.fitting import probing, runners

pytestmark = pytest.mark.runtimes
each_runtime = pytest.mark.parametrize("runtime", ["mnn", "opencv", "openvino", "tract"])
each_chip = pytest.mark.parametrize("runtime", ["qnn", "tensorrt"])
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


@each_chip
def test_a_chip_takes_an_int8_network_as_it_was_quantized(runtime):
    images = {"x": narrowing.normal(32, 3, 16, 16)}
    result = acdc.rewrite(narrowing.cnn(), quantize="int8", data=images, on=runtime, shape="n=1")
    layers = [node for node in result.model.graph if node.op_type == "Conv"]
    assert [x.producer().op_type for n in layers for x in n.inputs[:2]] == ["DequantizeLinear"] * 6
    assert result.report.fit.runtime.startswith(runtime) and not result.report.approximated


def test_probe_finds_what_the_shipped_table_says():
    with runners.chosen("tract", None) as runner:
        assert "Equal:bool" in probing.probe(runner, ["Equal"]).document["runtime"]["deny"]


def test_probe_finds_a_pattern_that_is_fused_into_an_approximation():
    with runners.chosen("mnn", None) as runner:
        assert probing.probe(runner, ["Erf"]).document["runtime"]["deny"] == ["Erf"]


def test_probe_keeps_only_the_remedy_that_a_pattern_needs():
    with runners.chosen("opencv", None) as runner:
        denied = probing.probe(runner, ["Tanh", "Mul"]).document["runtime"]["deny"]
    assert "Tanh:after=Mul" in denied and "Mul:leading-ones" not in denied


@each_chip
def test_a_chip_gets_a_published_transformer_and_says_what_ran(runtime):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    fit = acdc.rewrite(path, on=runtime, shape="input_ids=1,8").report.fit
    assert fit.policy == {"target": runtime}
    assert (fit.error is None, "emulator" in fit.manner) == (
        runtime == "tensorrt",
        runtime == "qnn",
    )


@each_chip
def test_what_a_chip_lacks_is_replaced_and_not_left_to_the_cpu(runtime, tmp_path):
    model = with_weights(kit.parse(AWKWARD), w=(3, 2, 3, 3))
    with runners.chosen(runtime, None) as runner, runner.folder() as folder:
        onnx.save(model, folder / "m.onnx")
        with pytest.raises(runners.Fault, match="to the CPU" * (runtime == "qnn") or "QuickGelu"):
            runner.run(folder / "m.onnx", {"x": np.ones((1, 2, 8, 8), np.float32)}, ["y"], 60)
    assert_same(model, acdc.rewrite(model, on=runtime), tolerance=1e-4)


@each_chip
@pytest.mark.parametrize("form", list(quantization.QuantFormat))
def test_a_quantized_model_stays_quantized_on_a_chip(runtime, form, tmp_path):
    model = kit.parse(
        """g (float[1, 4, 16, 16] x) => (float[1, 8] y) { c = Conv(x, w, b) r = Relu(c)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r) f = Flatten(p)
        y = Gemm(f, v, b) }"""
    )
    onnx.save(with_weights(model, w=(8, 4, 3, 3), b=(8,), v=(392, 8)), tmp_path / "float.onnx")
    rows = np.random.default_rng(0).normal(size=(8, 4, 16, 16)).astype(np.float32)

    class Rows(quantization.CalibrationDataReader):
        def get_next(self, left=iter(rows)):  # noqa: B008
            return next(({"x": row[None]} for row in left), None)

    files = tmp_path / "float.onnx", tmp_path / "codes.onnx"
    # With the full range, onnxruntime's own sums saturate on some CPUs.
    settings = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(*files, Rows(), form, per_channel=True, **settings)
    result = acdc.rewrite(files[1], on=runtime, data={"x": rows}, approximate=True)
    counts = Counter(kit.op_types(result))
    assert counts["QuantizeLinear"] and not counts["Round"] and not counts["Cast"]


def test_squares_that_overflow_float16_are_right_on_qnn():
    model = kit.parse(
        """g (float[1, 4, 64] x) => (float[] y) <float two = {2}, float e = {1e-6},
        float big = {400}, int64[1] last = {-1}> { h = Mul(x, big) p = Pow(h, two)
        m = ReduceMean(p, last) a = Add(m, e) s = Sqrt(a)
        r = Reciprocal(s) n = Mul(h, r) y = Mul(scale, n) }"""
    )
    result = acdc.rewrite(with_weights(model, scale=(64,)), on="qnn")
    assert kit.op_types(result) == ["Mul", "RMSNormalization"] and result.report.fit.error < 1e-2


@each_chip
def test_a_chip_that_does_not_exist_is_refused(runtime):
    model = kit.parse("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    with pytest.raises(acdc.Error, match="--chip"):
        acdc.rewrite(model, on=runtime, chip="zz9")


def test_open_sizes_end_the_search_on_qnn_at_once():
    with pytest.raises(acdc.FitError, match=r"takes no open sizes.* --shape x=\?"):
        acdc.rewrite(kit.parse("g (float[N] x) => (float[N] y) { y = Relu(x) }"), on="qnn")


@each_chip
def test_probe_measures_quantizers_in_groups(runtime):
    with runners.chosen(runtime, None) as runner:
        denied = probing.probe(runner, ["*izeLinear"]).document["runtime"]["deny"]
    assert ("DequantizeLinear:asymmetric" in denied) == (runtime == "tensorrt")
    assert ("DequantizeLinear:per-channel:ungrouped" in denied) == (runtime == "qnn")


@pytest.mark.parametrize("channels", [9, 128, 129])
def test_the_table_of_webgpu_mends_just_the_convs_that_are_wrong(channels):
    model = kit.parse(f"g (float[1, {channels}, 6] x) => (float[] y) {{ y = Conv(x, w) }}")
    result = acdc.rewrite(with_weights(model, w=(8, channels, 3)), on="webgpu")
    assert result.report.fit.policy == {"target": "webgpu"} and not result.report.on_cpu
    assert kit.op_types(result) == ["Pad"] * (channels != 128) + ["Conv"]
