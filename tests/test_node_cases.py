"""Every pass against the ONNX standard's node tests."""

import node_cases
import numpy as np
from node_cases import assert_outputs, failing

import acdc
from acdc.ir import names, opsets, verifier
from acdc.ir.files import load, save
from acdc.ir.shapes import Shapes


def test_a_model_that_needs_no_change_keeps_results_and_interface():
    def check(case):
        once = acdc.rewrite(case.model).to_proto()
        assert_outputs(once, case)
        assert once.graph.input == case.model.graph.input
        assert once.graph.output == case.model.graph.output
        assert once.opset_import == case.model.opset_import
        assert not once.metadata_props
        assert acdc.rewrite(once).to_proto().SerializeToString() == once.SerializeToString()

    assert len(node_cases.runnable()) > 1000
    assert failing(check, node_cases.runnable()) == {}


def test_proven_shapes_hold_on_onnxruntime():
    def check(case):
        model, sizes = load.load(case.model), {}
        shapes = Shapes(model)
        actual = [*case.feeds.values(), *case.outputs]
        for value, array in zip([*model.graph.inputs, *model.graph.outputs], actual, strict=True):
            fact = shapes[value]
            if fact.shape is not None and isinstance(array, np.ndarray):
                for size, length in zip(fact.shape, array.shape, strict=True):
                    assert length == (
                        size if isinstance(size, int) else sizes.setdefault(size, length)
                    )
                if fact.constant is not None:
                    np.testing.assert_equal(fact.constant, array)

    cases = [form for case in node_cases.runnable() for form in node_cases.forms(case).values()]
    assert failing(check, cases) == {}


def test_raising_the_opset_keeps_results():
    def check(case):
        model = load.load(case.model)
        opsets.require(model, 21)
        names.settle(model)
        verifier.verify(model)
        assert_outputs(save.whole_proto(model), case, rtol=1e-5, atol=1e-6)

    old = [
        c for c in node_cases.runnable() if 7 <= load.load(c.model).opset_imports.get("", 0) < 21
    ]
    assert len(old) > 300
    assert failing(check, [case for case in old if case.name != "test_scan_sum"]) == {}
