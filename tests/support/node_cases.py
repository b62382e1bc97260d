"""The node tests of the installed onnx package that onnxruntime runs."""

import copy
import warnings
from functools import cache
from typing import NamedTuple

import kit
import numpy as np
import onnx
from differences import flat, is_float
from onnx.backend.test.case.node import collect_testcases

from acdc.ir import walk
from acdc.ir.files import load
from acdc.ir.runtime_facts import RUNTIME_ERRORS

RANDOM = ("Bernoulli", "RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
ROUGH = ("DFT", "STFT")
"""Their kernels are less exact than their replacements, which other tests hold against NumPy."""

# Float inputs that say what to do, or how large the result is. They stay as the case gives them.
SETTINGS = {
    "Dropout": {1},
    "MelWeightMatrix": {3, 4},
    "NonMaxSuppression": {3, 4},
    "OneHot": {0, 1},
    "Range": {0, 1, 2},
    "Resize": {1, 2},
    "Upsample": {1},
}


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: dict
    outputs: list
    """As onnxruntime computes them."""

    @property
    def op_type(self):
        nodes = self.model.graph.node
        return nodes[0].op_type if len(nodes) == 1 else None


def as_feed(x):
    if isinstance(x, onnx.TensorProto):
        return onnx.numpy_helper.to_array(x)
    return np.asarray(x) if isinstance(x, np.generic) else x


@cache
def every():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


@cache
def runnable():
    found = []
    for case in every():
        if any(node.op_type in RANDOM for node in case.model.graph.node):
            continue
        arrays = map(as_feed, case.data_sets[0][0])
        feeds = dict(zip(kit.names(case.model.graph.input), arrays, strict=True))
        try:
            outputs = kit.session(case.model).run(None, copy.deepcopy(feeds))
        except RUNTIME_ERRORS:
            continue
        found.append(Case(case.name, case.model, feeds, outputs))
    return found


def forms(case, settings=()):
    """The case as it is, and as exporters would write it."""
    constant = with_constant_settings(case, settings)
    found = {"fed": case, "constant": constant, "open sizes": with_open_sizes(constant)}
    if constant.feeds.keys() == case.feeds.keys():
        del found["constant"]
    return {name: form for name, form in found.items() if form is case or loads(form.model)}


def loads(model):
    """Constants let ONNX's inference reject a few cases, and some function bodies need sizes."""
    try:
        kit.session(model)
    except RUNTIME_ERRORS:
        return False
    return True


def with_constant_settings(case, settings=()):
    """The case with its integer inputs and `settings` as initializers, as exporters write them."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    fixed = {
        name: x
        for name, x in case.feeds.items()
        if isinstance(x, np.ndarray) and (x.dtype.kind == "i" or name in settings)
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in fixed.items())
    kept = [info for info in model.graph.input if info.name not in fixed]
    del model.graph.input[:]
    model.graph.input.extend(kept)
    model.ir_version = max(model.ir_version, 4)
    feeds = {name: x for name, x in case.feeds.items() if name not in fixed}
    return case._replace(model=model, feeds=feeds)


def with_open_sizes(case):
    """The case with a different name for each size of its float inputs."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for info in model.graph.input:
        if is_float(case.feeds[info.name]) and info.type.HasField("tensor_type"):
            for axis, dim in enumerate(info.type.tensor_type.shape.dim):
                dim.dim_param = f"{info.name}{axis}"
    # onnxruntime believes a declared size, also where its own kernel makes another.
    for info, y in zip(model.graph.output, case.outputs, strict=True):
        sizes = y.shape if isinstance(y, np.ndarray) else ()
        for dim, size in zip(info.type.tensor_type.shape.dim, sizes, strict=False):
            if dim.HasField("dim_value") and dim.dim_value != size:
                dim.ClearField("dim_value")
    return case._replace(model=model)


def failing(check, cases):
    found = {}
    for case in cases:
        try:
            check(case)
        except Exception as error:
            found[case.name] = repr(error)[:300]
    return found


def assert_outputs(model, case, **tolerance):
    actual = kit.session(model).run(None, case.feeds)
    for got, wanted in zip(actual, case.outputs, strict=True):
        if tolerance and isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
            slack = {"rtol": 1e-2, "atol": 1e-2} if wanted.dtype == np.float16 else tolerance
            np.testing.assert_allclose(got, wanted, strict=True, **slack)
        else:
            np.testing.assert_equal(got, wanted)


def settings_of(case):
    return {
        node.input[index]
        for node in case.model.graph.node
        for index in SETTINGS.get(node.op_type, ())
        if index < len(node.input)
    }


def sources_of(case):
    settings = settings_of(case)
    return [n for n, x in case.feeds.items() if is_float(x) and flat(x).size and n not in settings]


def targets_of(case):
    names = kit.names(case.model.graph.output)
    return [name for name, y in zip(names, case.outputs, strict=True) if is_float(y)]


def has_float_path(case):
    reached = set(sources_of(case))
    for node in load.load(case.model).graph:
        if reached.intersection(kit.names(walk.operands(node))):
            reached.update(kit.names(node.outputs))
    return not reached.isdisjoint(targets_of(case))
