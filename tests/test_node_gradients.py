"""Every node test of the ONNX standard that has a float path, against finite differences.

Each is differentiated with its axes, pads and scales fed, with those constant, and with open sizes.
"""

from collections import defaultdict

import kit
import node_cases
import numpy as np
import pytest
from differences import Differences, flat, leaves, map_leaves, shaped_like
from node_cases import has_float_path, settings_of, sources_of, targets_of

import acdc

# Ops that cannot be differenced near zero: Acosh ends at 1, and Mod by a small number is all jumps.
OFFSETS = {"Acosh": 0.5, "Mod": 0.5}


def families():
    """The cases of each op. Those that expand it into other ops are a family of their own."""
    cases = [case for case in node_cases.runnable() if has_float_path(case)]
    op_types = {case.name: case.op_type for case in cases if case.op_type}
    found = defaultdict(list)
    for case in cases:
        name, is_expanded, _ = case.name.partition("_expanded")
        op_type = op_types.get(name, "programs")
        found[f"{op_type} expanded" if is_expanded else op_type].append(case)
    return dict(sorted(found.items()))


FAMILIES = families()


def off_the_kinks(case, random):
    """Cases like to sit on ties and bounds. Moving towards zero keeps inputs in their domain."""

    def nudged(x):
        shifted = x * random.uniform(0.8, 0.95, x.shape) + random.uniform(0.01, 0.04, x.shape)
        return np.asarray(shifted + OFFSETS.get(case.op_type, 0), x.dtype)

    return case.feeds | {name: map_leaves(nudged, case.feeds[name]) for name in sources_of(case)}


def check(case):
    random = np.random.default_rng(0)
    sources, targets, feeds = sources_of(case), targets_of(case), off_the_kinks(case, random)
    result = acdc.rewrite(case.model, grad=targets, wrt=sources, allow_unused=True)
    kit.check_model(result)
    copies = {name: map_leaves(np.copy, x) for name, x in feeds.items()}
    expected, seeds = kit.outputs(kit.session(case.model), copies), {}
    for name in targets:
        y = flat(expected[name])
        weights = random.standard_normal(y.size) if name in result.report.seeds else np.ones(y.size)
        seeds[name] = shaped_like(expected[name], np.where(np.abs(y) < 1e30, weights, 0))
    fed_seeds = {seed: seeds[name] for name, seed in result.report.seeds.items()}
    outputs = kit.outputs(kit.session(result, threads=2), feeds | fed_seeds)
    for name in targets:
        slack = 2e-2 if leaves(expected[name])[0].dtype == np.float16 else 1e-3
        np.testing.assert_allclose(flat(outputs[name]), flat(expected[name]), slack, slack)
    differences = Differences(case.model, feeds, seeds)
    for name in sources:
        gradient = outputs[result.report.gradients[name]]
        assert leaves(gradient)[0].dtype == leaves(feeds[name])[0].dtype
        differences.assert_gradient(name, gradient)


def forms(case):
    found = node_cases.forms(case, settings_of(case))
    return [variant._replace(name=f"{case.name}, {form}") for form, variant in found.items()]


@pytest.mark.parametrize(
    "family", [f if "expanded" not in f else kit.thorough(f) for f in FAMILIES]
)
@pytest.mark.parametrize("share", ["one form", kit.thorough("other forms")])
def test_gradients_agree_with_finite_differences(family, share):
    cases = []
    for index, found in enumerate(map(forms, FAMILIES[family])):
        one = found.pop(index % len(found))  # the forms take turns
        cases += [one] if share == "one form" else found
    assert node_cases.failing(check, cases) == {}


def test_the_cases_were_found():
    assert sum(map(len, FAMILIES.values())) > 750
