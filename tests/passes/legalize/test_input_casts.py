import kit
import numpy as np
import pytest

import acdc

MASKED = """g (int64[1, 4] ids, int64[1, 4] mask) => (float[] y)
    <float[3] table = {1, 2, 3}, int64[1] one = {1}> {
    rows = Unsqueeze(mask, one) share = Cast<to = 1>(rows) e = Gather(table, ids)
    y = Mul(e, share) }"""


@pytest.mark.parametrize("types", [None, "float,int32"])
def test_a_mask_is_fed_as_floats_and_ids_stay_integers(types):
    result = acdc.rewrite(kit.parse(MASKED), deny="Cast", types=types, verify=True)
    assert result.report.retyped["mask"] == ("int64", "float")
    assert "Cast" not in kit.op_types(result)
    y = acdc.Session(result).run({"ids": [[2, 0, 1, 1]], "mask": [[1, 1, 1, 0]]})["y"]
    np.testing.assert_array_equal(y, [[[3, 1, 2, 0]]])


def test_an_input_that_is_also_an_index_keeps_its_type():
    with pytest.raises(acdc.PolicyError, match="Cast"):
        acdc.rewrite(kit.parse(MASKED.replace("table, ids", "table, mask")), deny="Cast")


def test_other_denials_leave_the_interface_alone():
    assert not acdc.rewrite(kit.parse(MASKED), deny="Unsqueeze").report.retyped
