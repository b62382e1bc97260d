"""Brings ONNX's node tests to other opsets. As a script, it counts the outcomes for all of them."""

import sys
from collections import Counter

import kit
import node_cases
import numpy as np
import onnx

import acdc

RIGHT, REFUSED, WARNED = "right", "refused", "warned of a missing kernel"


def outcome(case, opset):
    """One of the three names above, or else what went wrong."""
    try:
        result = acdc.rewrite(case.model, opset=opset)
    except acdc.Error as error:
        is_named = f"opset {opset} cannot express" in str(error) or "acdc can raise" in str(error)
        return REFUSED if is_named else str(error)
    try:
        proto = result.to_proto()
        assert {entry.domain: entry.version for entry in proto.opset_import}[""] == opset
        onnx.checker.check_model(proto, full_check=True)
        if result.report.warnings and not node_cases.loads(proto):
            return WARNED
        for got, wanted in zip(kit.session(proto).run(None, case.feeds), case.outputs, strict=True):
            assert_same(got, wanted, 5e-3 if case.op_type in node_cases.ROUGH else 1e-5)
    except Exception as error:
        return f"{case.name}: {error!r:.300}"
    return RIGHT


def assert_same(got, wanted, atol):
    if not isinstance(wanted, np.ndarray) or wanted.dtype.kind != "f":
        return np.testing.assert_equal(got, wanted)
    # Attention's kernel shows a hidden score as the lowest number, and its body as minus infinity.
    got, wanted = (np.maximum(x, np.finfo(x.dtype).min) for x in (got, wanted))
    rtol, atol = (1e-2, 1e-2) if wanted.dtype == np.float16 else (1e-4, atol)
    return np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol, strict=True)


def as_exported(case):
    """With its axes, pads and sizes as constants, where it still loads so."""
    constant = node_cases.with_constant_settings(case)
    return constant if node_cases.loads(constant.model) else case


if __name__ == "__main__":
    cases = list(map(as_exported, node_cases.runnable()))
    for opset in map(int, sys.argv[1:]):
        print(f"opset {opset}: {dict(Counter(outcome(case, opset) for case in cases))}", flush=True)
