"""The graph that acdc emits does no work twice, and holds no value longer than it must."""

import json
from collections import Counter

import kit
import numpy as np
import onnxruntime as ort

import acdc

LAYERS = 6


def tower():
    layers = "".join(f"m{i} = MatMul(h{i}, w{i})  h{i + 1} = Tanh(m{i}) " for i in range(LAYERS))
    weights = ", ".join(f"float[2, 2] w{i} = {{1, 0, {i}, 1}}" for i in range(LAYERS))
    return kit.parse(f"g (float[n, 2] h0) => (float[n, 2] h{LAYERS}) <{weights}> {{ {layers} }}")


def kernel_order(result, feeds, folder):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    session = ort.InferenceSession(result.to_proto().SerializeToString(), options)
    session.run(None, feeds)
    events = json.loads((folder / session.end_profiling()).read_text(encoding="utf-8"))
    return [e["name"].removesuffix("_kernel_time") for e in events if e["cat"] == "Node"]


def test_each_weights_gradient_is_computed_before_the_backward_pass_goes_on(tmp_path):
    result = acdc.rewrite(tower(), grad=f"h{LAYERS}", seed="ones")
    order = kernel_order(result, {"h0": np.ones((3, 2), np.float32)}, tmp_path)
    makers = {value.name: value.producer().name for value in result.model.graph.outputs}
    for layer in range(2, LAYERS):
        below = [i for i, name in enumerate(order) if name.startswith(f"h{layer - 1}/grad/")]
        assert order.index(makers[f"w{layer}_grad"]) < below[-1]


def setting(attribute):
    value = attribute.value
    return (value.dtype, str(value.shape), value.tobytes()) if hasattr(value, "dtype") else value


def test_no_node_is_a_duplicate_and_none_is_dead():
    graph = acdc.rewrite(tower(), grad=f"h{LAYERS}", loss="mse", optimizer="adamw").model.graph
    calls = Counter(
        (node.op_type, *node.inputs, *map(setting, node.attributes.values()))
        for node in graph
        if not any(value.is_graph_output() for value in node.outputs)
    )
    assert max(calls.values()) == 1
    assert all(any(v.uses() or v.is_graph_output() for v in node.outputs) for node in graph)


def test_what_two_rules_both_need_is_computed_once():
    model = kit.parse("g (float[n] x) => (float[n] y) { a = Sin(x)  b = Cos(x)  y = Mul(a, b) }")
    counts = Counter(kit.op_types(acdc.rewrite(model, grad="y", wrt="x")))
    assert (counts["Sin"], counts["Cos"]) == (1, 1)


def test_fixed_sizes_leave_no_arithmetic_on_shapes():
    result = acdc.rewrite(tower(), grad=f"h{LAYERS}", loss="mse", shape="h0=3,2")
    assert not {"Shape", "Size", "Gather", "Concat"} & set(kit.op_types(result))


def test_a_layer_costs_two_products_in_the_backward_pass_and_the_first_one_only():
    counts = Counter(kit.op_types(acdc.rewrite(tower(), grad=f"h{LAYERS}")))
    assert counts["MatMul"] + counts["Gemm"] == 3 * LAYERS - 1
