"""Ops whose form changed, before and after raising, on onnxruntime."""

import kit
import numpy as np
import onnx
import pytest

import acdc
from acdc.ir import names, opsets
from acdc.ir.files import load, save

X = np.random.default_rng(0).standard_normal((1, 2, 5, 5), np.float32)


def model_of(body, opset, stored=""):
    text = f"g (float[1, 2, 5, 5] x) => (y) {f'<{stored}>' if stored else ''} {{ {body} }}"
    return kit.parse(text, opset, ir_version=4)


@pytest.mark.parametrize("target", [13, 21])
@pytest.mark.parametrize(
    ("opset", "body", "stored"),
    [
        (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)", ""),
        (9, 'y = Upsample<mode = "linear">(x, s)', "float[4] s = {1, 1, 2, 1.5}"),
        (10, "y = Resize(x, s)", "float[4] s = {1, 1, 1.7, 0.6}"),
        (10, 'y = Resize<mode = "linear">(x, s)', "float[4] s = {1, 1, 1.7, 0.6}"),
        (11, "y = Resize(x, e, e, s)", "float[0] e = {}, int64[4] s = {1, 2, 3, 9}"),
        (9, "y = Slice<starts = [1], ends = [-1], axes = [2]>(x)", ""),
        (9, "y, i = TopK<k = 2>(x)", ""),
        (9, "y = Clip<max = 0.5>(x)", ""),
        (9, "y = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0>(x)", ""),
        (7, "y, m = Dropout<ratio = 0.3>(x)", ""),
        (9, "y = Scatter(x, i, u)", "int64[1, 1, 1, 1] i = {0}, float[1, 1, 1, 1] u = {9}"),
        (7, "y = BatchNormalization<spatial = 1>(x, p, p, p, p)", "float[2] p = {1, 2}"),
        (11, "y = Softmax(x)", ""),
        (11, "y = LogSoftmax<axis = 2>(x)", ""),
        (11, "s = Squeeze<axes = [0]>(x)  y = Unsqueeze<axes = [1]>(s)", ""),
        (11, "a, y = Split<axis = 2, split = [2, 3]>(x)", ""),
        (11, "a, y = Split<axis = 1>(x)", ""),
        (11, "s = ReduceSum<axes = [1]>(x)  y = ReduceMax<axes = [2]>(s)", ""),
        (
            10,
            "y = RoiAlign<output_height = 2>(x, r, b)",
            "float[1, 4] r = {0.5, 1, 3, 4}, int64[1] b = {0}",
        ),
        (16, 'y = GridSample<mode = "bicubic">(x, p)', "float[1, 1, 1, 2] p = {0.3, -0.2}"),
        (17, "r = Reshape(x, s)  y = DFT(r)", "int64[4] s = {2, 5, 5, 1}"),
    ],
)
def test_raising_keeps_the_result(opset, body, stored, target):
    before = model_of(body, opset, stored)
    model = load.load(before)
    opsets.require(model, target)
    names.settle(model)
    after = save.whole_proto(model)
    onnx.shape_inference.infer_shapes(after, check_type=True, strict_mode=True)
    assert after.opset_import[0].version == max(opset, target)
    np.testing.assert_allclose(kit.run(after, x=X)["y"], kit.run(before, x=X)["y"], atol=1e-6)


def test_a_form_that_later_opsets_lack_is_refused():
    model = load.load(model_of("d, y = Dropout(x)", 7))
    with pytest.raises(acdc.Error, match="returns a float mask"):
        opsets.require(model, 13)
