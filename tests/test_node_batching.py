"""The standard's node tests, on a batch: beside onnxruntime on each row alone."""

import kit
import node_cases
import numpy as np
import onnx_ir as ir
import pytest

import acdc
from acdc.ir import edits, functions, names, opsets
from acdc.ir.build.builder import Builder
from acdc.ir.files import load, save
from acdc.ir.runtime_facts import RUNTIME_ERRORS
from acdc.passes.batching import Batch, Transform

ROWS = 3


def rows_like(x, random):
    """Integers are shuffled, which keeps an index valid."""
    if x.dtype.kind == "f":
        return [
            x,
            *((x * random.uniform(0.5, 1, x.shape)).astype(x.dtype) for _ in range(ROWS - 1)),
        ]
    return [x, x, np.asarray(random.permutation(x.ravel())).reshape(x.shape)]


def batched(proto, axes):
    """`axes` says how each input holds the rows. The outputs stack them."""
    functions.inline(model := load.load(proto))
    graph, op, nodes = model.graph, Builder(model), list(model.graph)
    batched_inputs = {}
    for value in (value for value in graph.inputs if value.name in axes):
        rank = len(value.shape) + (axes[value.name] is None)
        batched_inputs[value] = ir.val(f"{value.name}.rows", value.dtype, [None] * rank)
    count = ir.val("count", ir.DataType.INT64, [1])
    graph.inputs.extend([*batched_inputs.values(), count])
    b = Batch(op, op(count))
    given = {
        v: b.rows(op(batched_input), axes[v.name], op(v).fact)
        for v, batched_input in batched_inputs.items()
    }
    (transform := Transform(b, given)).run(nodes)
    results = [op.Identity(b.stacked(transform[value])) for value in graph.outputs]
    op.append(graph, *results)
    for y in results:
        y.value.type = y.fact.type
    graph.outputs[:] = [y.value for y in results]
    edits.remove(nodes)
    graph.inputs[:] = [value for value in graph.inputs if value not in batched_inputs]
    opsets.harmonize(model)
    names.settle(model)
    return save.whole_proto(model), transform.looped


def check(case, choose, looped):
    random = np.random.default_rng(0)
    numeric = [
        n for n, x in case.feeds.items() if isinstance(x, np.ndarray) and x.dtype.kind in "biuf"
    ]
    if not (axes := choose({name: case.feeds[name] for name in numeric})):
        return
    rows = {name: rows_like(case.feeds[name], random) for name in axes}
    session = kit.session(case.model)
    try:
        alone = [session.run(None, case.feeds | {n: rows[n][r] for n in axes}) for r in range(ROWS)]
        wanted = [np.stack(outputs) for outputs in zip(*alone, strict=True)]
    except (*RUNTIME_ERRORS, ValueError):  # the other rows are not valid, or are ragged
        return
    try:
        model, loops = batched(case.model, axes)
    except acdc.Error as error:
        assert "may differ from row to row" in str(error)
        return
    looped[case.name] = bool(loops)
    feeds = {name: x for name, x in case.feeds.items() if name not in axes}
    for name, axis in axes.items():
        feeds[f"{name}.rows"] = (
            np.stack(rows[name]) if axis is None else np.concatenate(rows[name], axis)
        )
    tolerance = 3e-3 if case.op_type in node_cases.ROUGH else 1e-5
    joined = case._replace(feeds=feeds | {"count": np.array([ROWS])}, outputs=wanted)
    node_cases.assert_outputs(model, joined, rtol=1e-4, atol=tolerance)


LAYOUTS = {
    "all stacked": lambda feeds: dict.fromkeys(feeds),
    "the first on its first axis": lambda feeds: {n: 0 for n in list(feeds)[:1] if feeds[n].ndim},
    "the last on its last axis": lambda feeds: {
        n: feeds[n].ndim - 1 for n in list(feeds)[-1:] if feeds[n].ndim
    },
}


@pytest.mark.parametrize("layout", [n if "last on" not in n else kit.thorough(n) for n in LAYOUTS])
def test_each_row_is_what_it_is_alone(layout):
    cases = (
        case
        for case in node_cases.runnable()
        if "expanded" not in case.name and "training_dropout" not in case.name
    )
    forms = [
        node_cases.with_constant_settings(case) if "first on" in layout else case for case in cases
    ]
    looped = {}
    failing = node_cases.failing(lambda case: check(case, LAYOUTS[layout], looped), forms)
    assert failing == {}
    assert len(looped) > 900 and sum(looped.values()) < 0.15 * len(looped)
