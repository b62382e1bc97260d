import math

import kit
import pytest
from equivalence import rewritten

import acdc

GELU = acdc.Pattern(
    lambda op, x: 0.5 * x * (1 + op.Erf(x / math.sqrt(2))), lambda op, x: op.Gelu(x)
)


def applied(pattern, body, outputs="float[] y", root=1.4142):
    numbers = f"<float half = {{0.5}}, float one = {{1}}, float root = {{{root}}}>"
    model = kit.parse(f"g (float[n, 4] x, float[n, 4] z) => ({outputs}) {numbers} {{ {body} }}", 20)
    pipeline = acdc.default_pipeline().insert_before("gradients", pattern)
    return rewritten(model, tolerance=1e-4, pipeline=pipeline)


@pytest.mark.parametrize(
    "ending",
    [
        "p = Add(e, one) h = Mul(x, p) y = Mul(h, half)",
        "p = Add(one, e) h = Mul(half, x) y = Mul(p, h)",
        "p = Add(e, one) h = Mul(half, p) y = Mul(x, h)",
    ],
)
def test_a_pattern_matches_in_any_order_and_grouping(ending):
    result = applied(GELU, f"d = Div(x, root) e = Erf(d) {ending}")
    assert kit.op_types(result) == ["Gelu"]
    assert result.report.matched == {"pattern": 1}


@pytest.mark.parametrize(
    ("source", "changes"),
    [("z", {}), ("x", {"root": 1.42}), ("x", {"outputs": "float[] y, float[] e"})],
)
def test_another_value_another_number_or_a_use_from_outside_is_no_match(source, changes):
    body = f"d = Div({source}, root) e = Erf(d) p = Add(e, one) h = Mul(x, p) y = Mul(h, half)"
    assert applied(GELU, body, **changes).report.matched == {"pattern": 0}


def test_keyword_parameters_stand_for_attributes():
    pattern = acdc.Pattern(
        lambda op, x, *, axis: op.Log(op.Softmax(x, axis=axis)),
        lambda op, x, *, axis: op.LogSoftmax(x, axis=axis),
    )
    assert kit.op_types(applied(pattern, "p = Softmax<axis = 0>(x) y = Log(p)")) == ["LogSoftmax"]


def test_a_replacement_of_another_shape_is_refused():
    pattern = acdc.Pattern(lambda op, x: op.Relu(x), lambda op, x: op.ReduceMax(x, keepdims=0))
    with pytest.raises(acdc.Error, match="another type or shape"):
        applied(pattern, "y = Relu(x)")


def test_what_a_users_pass_left_dead_is_removed():
    def bypass(model, context):
        *_, last = model.graph
        last.replace_input_with(0, model.graph.inputs[0])

    assert kit.op_types(applied(bypass, "a = Relu(x) y = Relu(a)")) == ["Relu"]


def test_attributes_that_are_handed_on_have_one_order_in_every_process():
    model = kit.parse(
        """g (float[1, 1, 4] x) => (float[1, 1, 4] y) <float[1, 1, 1] w = {2}, float[1] s = {3}> {
        h = Conv<strides = [1], pads = [0, 0], kernel_shape = [1], group = 1, dilations = [1]>(x, w)
        y = BatchNormalization(h, s, s, s, s) }"""
    )
    (conv,) = acdc.rewrite(model, simplify=True).model.graph
    assert list(conv.attributes) == ["dilations", "group", "kernel_shape", "pads", "strides"]
