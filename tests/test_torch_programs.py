"""Random PyTorch programs, exported and rewritten with random flags, against autograd.

`python tests/support/torch_programs.py 0 2000` runs the full set.
"""

import pytest
from torch_programs import AGREED, FAULT, judge

pytestmark = pytest.mark.slow

COUNT = 80
GROUP = 40


@pytest.mark.parametrize("first", range(0, COUNT, GROUP))
def test_derivatives_match_pytorch(first):
    verdicts = [judge(seed) for seed in range(first, first + GROUP)]
    faults = [account for outcome, _, account in verdicts if outcome == FAULT]
    assert not faults, "\n\n".join(faults)
    # Exports that fail and requests that are refused must not leave the test with little to check.
    outcomes = [outcome for outcome, _, _ in verdicts]
    assert outcomes.count(AGREED) > GROUP / 2, outcomes
