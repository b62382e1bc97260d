"""Denying each op that has a decomposition, in the ONNX standard's node tests."""

import kit
import node_cases
import pytest
from node_cases import ROUGH, assert_outputs, failing

import acdc
from acdc.ir import schemas
from acdc.passes.decompositions import registry

REFUSED = {
    "no other op compares strings": ["equal_string", "equal_string_broadcast"],
    "integers of up to 32 bits": ["div_uint64"],
    "for an integer base and exponent": ["pow_types_int32_float32", "pow_types_int64_float32"],
    "some node must make the graph's output": ["identity_sequence", "identity_opt"],
    "something other than tensors": ["if_seq", "if_opt"],
    "is not known before the run": ["sequence_insert_at_back", "sequence_insert_at_front"],
    "its length must be constant": ["split_to_sequence_1"],
    "no other random op in this opset": [
        f"training_dropout{ratio}{mask}"
        for ratio in ("", "_default", "_zero_ratio")
        for mask in ("", "_mask")
    ],
    "its trip count must be constant": ["loop11", "loop13_seq", "loop16_seq_none"],
}
REASONS = {f"test_{name}": reason for reason, names in REFUSED.items() for name in names}
NEED_SIZES = {"ConvTranspose", "Det", "DFT", "SplitToSequence", "STFT"}


def rules(op_type):
    return [r for r in registry.DECOMPOSITIONS.get(("", op_type), ()) if not r.approximate]


def has_body(op_type):
    standard = [schema.standard for schema in schemas.history(("", op_type))]
    return any(schema and schema.all_function_opset_versions for schema in standard)


def decomposable():
    cases = [case for case in node_cases.runnable() if case.op_type]
    return [case for case in cases if rules(case.op_type) or has_body(case.op_type)]


def check(case):
    result = acdc.rewrite(case.model, deny=case.op_type)
    assert case.op_type not in kit.op_types(result)
    assert_outputs(result, case, rtol=1e-4, atol=5e-3 if case.op_type in ROUGH else 1e-5)


def test_a_denied_op_is_gone_and_the_results_stay():
    cases = [case for case in decomposable() if case.name not in REASONS]
    excepted = {case.op_type for case in decomposable() if case.name in REASONS}
    assert len({case.op_type for case in cases} - excepted) >= 150
    assert failing(check, cases) == {}


def test_the_other_cases_are_refused_with_their_reason():
    cases = [case for case in decomposable() if case.name in REASONS]
    assert len(cases) == len(REASONS)
    for case in cases:
        with pytest.raises(acdc.Error, match=REASONS[case.name]):
            check(case)


def test_control_flow_goes_once_its_conditions_are_constant():
    names = ("test_if", "test_if_seq", "test_loop11", "test_loop13_seq")
    cases = [
        node_cases.with_constant_settings(c, ["cond"]) for c in decomposable() if c.name in names
    ]
    assert len(cases) == len(names)
    assert failing(check, cases) == {}


def test_constant_settings_and_open_sizes():
    cases = [case for case in decomposable() if case.name not in REASONS]
    forms = [
        form._replace(name=f"{case.name}, {name}")
        for case in cases[::7]
        for name, form in node_cases.forms(case).items()
        if name == "constant" or (name == "open sizes" and case.op_type not in NEED_SIZES)
    ]
    assert failing(check, forms) == {}


def test_each_alternative_is_right_on_its_own(monkeypatch):
    """The search reaches one only when all before it are blocked."""
    by_op = {}
    for case in decomposable():
        if len(rules(case.op_type)) > 1 and case.name not in REASONS:
            by_op.setdefault(case.op_type, []).append(case)
    for op_type, cases in by_op.items():
        constant = [node_cases.with_constant_settings(case) for case in cases]
        for rule in rules(op_type)[1:]:
            monkeypatch.setitem(registry.DECOMPOSITIONS, ("", op_type), [rule])
            failures = failing(check, constant)
            wrong = {name: why for name, why in failures.items() if "PolicyError" not in why}
            assert wrong == {}, rule.function.__name__
