"""`--verify` with made-up data, on faults that change a real export's outputs on real data."""

import exports
import kit
import pytest
from planted_faults import outcomes
from real_inputs import REAL

QUICK = ("minilm",)


@pytest.mark.parametrize("name", [n if n in QUICK else kit.thorough(n) for n in REAL])
@pytest.mark.slow
def test_every_fault_is_caught(name, tmp_path):
    found = list(outcomes(exports.path_of(name, tmp_path), REAL[name](), seeds=[0]))
    assert len(found) >= 5
    assert [outcome for outcome in found if not outcome.is_caught] == []
