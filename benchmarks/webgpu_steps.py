"""Five AdamW steps on WebGPU beside the CPU, and the nodes that WebGPU leaves to the CPU.

python benchmarks/webgpu_steps.py [NAME ...]
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnxruntime as ort

import acdc
from acdc.ir import walk
from acdc.ir.shapes import Shapes
from acdc.runtime import providers


def losses(step, inputs, provider):
    session = acdc.Session(step, provider=provider)
    return [float(session.run(inputs, ["loss"])["loss"]) for _ in range(5)]


def fallbacks(step, provider):
    """The ops that take or give floats, and run on the CPU."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with tempfile.TemporaryDirectory() as folder:
        step.save(path := Path(folder, "step.onnx"))
        session = providers.start(provider, path, options)
    parts = session.get_provider_graph_assignment_info()
    left = [n for part in parts if part.ep_name == providers.NAMES["cpu"] for n in part.get_nodes()]
    shapes = Shapes(step.model)
    without_floats = {
        node.name
        for node in walk.nodes(step.model.graph)
        if not any(
            (dtype := shapes[value].dtype) and dtype.is_floating_point()
            for value in (*walk.inputs(node), *node.outputs)
        )
    }
    return Counter(node.op_type for node in left if node.name not in without_floats)


def main(*names):
    import steps

    print(
        "| step | first loss | fifth | largest difference from the CPU's | float nodes on the CPU |"
    )
    for name in names or steps.STEPS:
        with tempfile.TemporaryDirectory() as folder:
            step, inputs = steps.build(name, Path(folder), "webgpu")
            found = losses(step, inputs, "webgpu")
            wanted = losses(*steps.build(name, Path(folder)), "cpu")
            left = ", ".join(f"{n} {op}" for op, n in fallbacks(step, "webgpu").items())
        error = max(abs(a / b - 1) for a, b in zip(found, wanted, strict=True))
        print(f"| {name} | {found[0]:.4f} | {found[-1]:.4f} | {error:.0e} | {left} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
