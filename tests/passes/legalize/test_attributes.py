"""Limits on attributes are met by rewriting the op, on random calls."""

import random

import kit
import numpy as np
import onnx
import pytest
from single_ops import call, normal, run

import acdc

LIMITS = {
    "Conv": {
        "group": "{ max = 1 }",
        "dilations": "{ max = 1 }",
        "strides": "{ max = 1 }",
        "kernel_shape": "{ max = 3 }",
        "pads": "{ max = 0 }",
    },
    "MaxPool": {"ceil_mode": "[0]", "pads": "{ max = 0 }"},
    "AveragePool": {"ceil_mode": "[0]", "pads": "{ max = 0 }"},
}
LARGEST = {"group": 1, "dilations": 1, "strides": 1, "kernel_shape": 3, "pads": 0, "ceil_mode": 0}


def random_call(op_type, chance):
    rank = chance.choice([1, 2, 2])
    kernel = [chance.randint(1, 5) for _ in range(rank)]
    settings = {"kernel_shape": kernel, "strides": [chance.randint(1, 4) for _ in kernel]}
    if chance.random() < 0.25 and op_type == "Conv":
        settings["auto_pad"] = chance.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        settings["pads"] = [chance.randrange(k) for k in kernel * 2]
        settings["dilations"] = [chance.randint(1, 1 + 2 * (op_type == "Conv")) for _ in kernel]
    arrays = [normal(2, 6, *(chance.randint(13, 17) for _ in kernel))]
    if op_type == "Conv":
        settings["group"] = group = chance.choice([1, 2, 3, 6])
        arrays += normal(6, 6 // group, *kernel), normal(6)
    else:
        settings["ceil_mode"] = chance.randint(0, 1)
    if op_type == "AveragePool":
        settings["count_include_pad"] = chance.randint(0, 1)
    return call(op_type, arrays, settings, stored=(1, 2), open_sizes=chance.random() < 0.4)


def limited(model, folder, op_type, limits, **flags):
    lines = (f"{name} = {limit}" for name, limit in limits.items())
    (config := folder / "acdc.toml").write_text(
        "\n".join([f"[policy.attributes.{op_type}]", *lines])
    )
    return acdc.rewrite(model, config=config, **flags)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("op_type", LIMITS)
def test_sliding_ops_stay_and_keep_to_their_limits(op_type, seed, tmp_path):
    chance = random.Random(seed)
    model, feeds = random_call(op_type, chance)
    names = chance.sample(list(LIMITS[op_type]), chance.randint(1, len(LIMITS[op_type])))
    result = limited(model, tmp_path, op_type, {name: LIMITS[op_type][name] for name in names})
    kept = [node for node in result.to_proto().graph.node if node.op_type == op_type]
    assert kept
    for setting in (a for node in kept for a in node.attribute if a.name in names):
        assert np.max(onnx.helper.get_attribute_value(setting)) <= LARGEST[setting.name]
    np.testing.assert_allclose(run(result, feeds), run(model, feeds), 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_resize_of_a_forbidden_mode_is_decomposed_within_the_other_limits(mode, tmp_path):
    arrays = [normal(1, 2, 4, 5), None, kit.floats(1, 1, 2, 1.6)]
    model, feeds = call("Resize", arrays, {"mode": mode}, stored=[2])
    flags = {"max_rank": 4, "types": "float,int32", "static_shapes": True}
    result = limited(model, tmp_path, "Resize", {"mode": '["nearest"]'}, **flags)
    assert "Resize" not in kit.op_types(result)
    np.testing.assert_allclose(run(result, feeds), run(model, feeds), 1e-4, 1e-5, strict=True)
