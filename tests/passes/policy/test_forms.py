import kit
import numpy as np
import onnx
import pytest
from equivalence import rewritten, with_weights

import acdc
from acdc.passes.targets import shipped

MODEL = with_weights(
    kit.parse(
        """g (float[1, 2, 8, 8] x) => (float[] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w) b = Conv<pads = [0, 0, 1, 1]>(a, w, bias)
        s = Softmax(b) y = Softmax<axis = 1>(s) }"""
    ),
    w=(2, 2, 3, 3),
    bias=2,
)


@pytest.mark.parametrize(
    ("form", "replaced"),
    [
        ("Conv:uneven-pads", {"Conv": 1}),
        ("Conv:pads", {"Conv": 2}),
        ("Conv:with=B:rank=4", {"Conv": 1}),
        ("Conv:with=B:rank=3", {}),
        ("Conv:computed=W", {}),
        ("Softmax:axis=1", {"Softmax": 1}),
        ("ai.onnx::Soft*:negative-axis:float32", {"Softmax": 1}),
    ],
)
def test_a_form_denies_the_nodes_that_have_all_its_traits(form, replaced):
    assert rewritten(MODEL, deny=form).report.decomposed == replaced


@pytest.mark.parametrize(
    ("form", "hint"),
    [("Conv:dilation", "'dilations'"), ("Equal:boool", "'bool'"), ("Conv:with=bias", "'B'")],
)
def test_a_misspelt_trait_is_named(form, hint):
    with pytest.raises(acdc.Error, match=hint):
        acdc.rewrite(MODEL, deny=form)


@pytest.mark.parametrize("target", shipped())
def test_each_shipped_target_takes_a_small_network(target):
    rewritten(MODEL, target=target)


@pytest.mark.parametrize("target", ["tensorrt", "coreml", "qnn"])
def test_a_list_that_was_not_measured_says_so(target):
    model = kit.parse("g (float[4] x) => (float[] y) { y = Unique(x) }")
    with pytest.raises(acdc.PolicyError, match="not measured"):
        acdc.rewrite(model, target=target)


@pytest.mark.parametrize("form", ["Mul:rank=1", "Mul:broadcast", "Mul:scalar=B"])
def test_an_elementwise_op_stays_on_plainer_shapes(form):
    model = kit.parse(
        """g (float[3] x, float[2, 1] z) => (float[] y) <float c = {2}> {
        a = Mul(x, c) y = Mul(a, z) }"""
    )
    result = rewritten(model, deny=form)
    assert result.report.decomposed == {"Mul": 1}
    assert kit.op_types(result).count("Mul") == 2


def test_a_body_keeps_its_types():
    model = kit.parse(
        """g (int64 n, int64[2] x) => (int64[] y) { y = Loop(n, "", x) <body = b (
        int64 i, bool c, int64[2] a) => (bool d, int64[2] z) { d = Identity(c) z = Add(a, a) }> }"""
    )
    with pytest.raises(acdc.PolicyError, match="trip count"):
        acdc.rewrite(model, deny="Loop:int64")


def test_a_scalar_gains_the_axes_of_the_other_operand():
    model = kit.parse("g (float[2, 3] x, float s) => (float[] y) { y = Max(x, s) }")
    assert kit.op_types(rewritten(model, deny="Max:scalar=data_0")) == ["Reshape", "Max"]


def test_arithmetic_on_constants_needs_no_decomposition():
    model = kit.parse("g (float[4, 100] x) => (float[] y) { y = GatherND(x, places) }")
    places = np.stack([np.arange(400) % 4, np.arange(400) % 7 - 3], axis=1)
    model.graph.initializer.append(onnx.numpy_helper.from_array(places, "places"))
    result = rewritten(model, allow=["Gather", "Reshape"])
    assert set(kit.op_types(result)) == {"Gather", "Reshape"}


def test_what_a_runtime_avoids_goes_where_it_can_and_else_stays(tmp_path):
    (target := tmp_path / "board.toml").write_text(
        '[runtime]\nname = "board"\navoid = ["Softsign", "Erf", "NonZero"]'
    )
    model = kit.parse("g (float[4] x) => (int64[] y) { a = Softsign(x) b = Erf(a) y = NonZero(b) }")
    left = kit.op_types(acdc.rewrite(model, target=str(target), approximate=True))
    assert "Softsign" not in left and "Erf" in left


def test_many_copies_take_few_small_concats():
    model = kit.parse("g (float[2] x) => (float[] y) <int64[1] n = {5377}> { y = Tile(x, n) }")
    nodes = rewritten(model, deny=["Tile", "Expand"]).to_proto().graph.node
    assert sum(len(node.input) for node in nodes) < 40
