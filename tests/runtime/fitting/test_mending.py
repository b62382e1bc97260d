"""Which remedies of patterns join a table."""

from types import SimpleNamespace

import pytest

from acdc.runtime.fitting import op_tests, patterns
from acdc.runtime.fitting.runners import REFUSES, Fault


def mended(remedy, refuses, avoid):
    """By a runtime that also needs the types of the outputs."""

    def fault(model, *_):
        is_untyped = any(value.type is None for value in model.graph.outputs)
        return (
            Fault(REFUSES, "") if is_untyped or refuses([n.op_type for n in model.graph]) else None
        )

    pattern = next(one for one in op_tests.usual() if one.remedy == remedy)
    table = {"policy": {}, "runtime": {"name": "npu", "deny": [], "avoid": avoid}}
    return patterns.mended_for(pattern, table, SimpleNamespace(fault=fault))["runtime"]["deny"]


@pytest.mark.parametrize("avoid", [[], ["com.microsoft::Gelu"]])
def test_an_op_that_fails_in_a_pattern_is_denied_even_if_it_is_avoided(avoid):
    remedy = "com.microsoft::Gelu"
    assert mended(remedy, lambda ops: "Gelu" in ops, avoid) == [remedy]
    assert mended(remedy, lambda _: False, avoid) == []
    assert mended(remedy, lambda _: True, avoid) == []


def test_a_pattern_counts_that_comes_only_of_avoiding_a_form():
    remedy = "AveragePool:after=Pad:count_include_pad=0"

    def refuses(ops):
        return ops[:2] == ["Pad", "AveragePool"]

    assert mended(remedy, refuses, []) == []
    assert mended(remedy, refuses, ["AveragePool:pads"]) == [remedy]
