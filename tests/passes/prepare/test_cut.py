import kit
import numpy as np
import pytest

import acdc

MODEL = kit.parse(
    """g (float[n, 2] x, float limit) => (int64[] y) {
    a = Exp(x) b = Neg(a) p = Less(b, limit) y = NonZero(p) }"""
)
X = kit.floats([1, 2])


def test_outputs_drop_what_follows_and_the_inputs_that_only_it_needed():
    result = acdc.rewrite(MODEL, outputs="b,a", verify=True)
    kit.check_model(result)
    found = kit.run(result, x=X)
    assert list(found) == ["b", "a"]
    np.testing.assert_allclose(found["b"], -np.exp(X), 1e-6)
    assert result.report.unused_inputs == ["limit"]


def test_the_two_sides_of_a_cut_give_the_whole():
    head, tail = acdc.rewrite(MODEL, outputs="a"), acdc.rewrite(MODEL, cut="a", verify=True)
    limit = np.array(-3, np.float32)
    found = kit.run(tail, limit=limit, **kit.run(head, x=X))
    np.testing.assert_equal(found, kit.run(MODEL, x=X, limit=limit))


def test_the_new_input_takes_a_shape_and_a_gradient():
    flags = {"shape": "a=3,2", "static_shapes": True, "grad": "b", "wrt": "a", "seed": "ones"}
    result = acdc.rewrite(MODEL, cut="a", outputs="b", verify=True, **flags)
    np.testing.assert_equal(kit.run(result, a=np.ones((3, 2), np.float32))["a_grad"], -1)


def test_mistakes_are_named():
    with pytest.raises(acdc.Error, match="limit"):
        acdc.rewrite(MODEL, outputs="limt")
    with pytest.raises(acdc.Error, match="--cut 'b' leads to no output"):
        acdc.rewrite(MODEL, cut="b", outputs="a")


def test_a_cut_after_a_function_call():
    text = "g (float[n] x) => (float[n] y) { h = local.double(x)  a = Abs(h)  y = Neg(a) }"
    model = kit.parse(text + kit.function("double (p) => (q) { q = Add(p, p) }"))
    x = kit.floats(1, -2)
    for name in ("h", "a"):
        head, tail = acdc.rewrite(model, outputs=name), acdc.rewrite(model, cut=name)
        np.testing.assert_equal(kit.run(tail, **kit.run(head, x=x))["y"], [-2, -4])
