import kit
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
