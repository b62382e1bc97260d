import kit
import numpy as np
import pytest
from equivalence import with_weights

import acdc


def refusal(model, **flags):
    with pytest.raises(acdc.PolicyError) as raised:
        acdc.rewrite(model, **flags)
    return str(raised.value)


def test_a_refusal_names_all_the_flags_that_it_takes():
    model = kit.parse("g (double[3] x) => (double[3] y) { p = IsNaN(x) y = Where(p, x, x) }")
    flags = {"types": "float", "deny": "ThresholdedRelu"}
    message = refusal(model, **flags)
    assert message.endswith("succeeds with --approximate --assume-finite.")
    acdc.rewrite(model, approximate=True, assume_finite=True, **flags)


def test_a_refusal_names_the_unpacking_of_weights():
    model = kit.parse("g (float[64, 64] x) => (float[] y) { f = Cast<to = 1>(w) y = Mul(x, f) }")
    with_weights(model, w=np.ones((64, 64), np.int8))
    assert refusal(model, deny="Cast").endswith("succeeds with --unpack-weights.")


def test_no_flag_is_named_where_none_would_do():
    model = kit.parse("g (float[3] x) => (int32[3] y) { y = Cast<to = 6>(x) }")
    assert "succeeds" not in refusal(model, deny="Cast")
