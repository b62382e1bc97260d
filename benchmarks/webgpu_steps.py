"""Five AdamW steps on WebGPU beside the CPU, and the nodes that WebGPU leaves to the CPU.

python benchmarks/webgpu_steps.py [NAME ...]
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnxruntime as ort

import acdc
from acdc.runtime import providers


def losses(step, inputs, provider):
    session = acdc.Session(step, provider=provider)
    return [float(session.run(inputs, ["loss"])["loss"]) for _ in range(5)]


def fallbacks(step, inputs, provider):
    """The ops that take or give floats and run on the CPU, by onnxruntime's profile of one run."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.log_severity_level, options.enable_profiling = 3, True
        options.profile_file_prefix = str(Path(folder, "profile"))
        step.save(path := Path(folder, "step.onnx"))
        session = providers.start(provider, path, options)
        session.run(None, acdc.Session(step).get_state() | inputs)
        events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
    nodes = (event["args"] for event in events if "provider" in event.get("args", ()))
    return Counter(
        node["op_name"]
        for node in nodes
        if node["provider"] == providers.NAMES["cpu"]
        if any("float" in one for one in (*node["input_type_shape"], *node["output_type_shape"]))
    )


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
            left = ", ".join(f"{n} {op}" for op, n in fallbacks(step, inputs, "webgpu").items())
        error = max(abs(a / b - 1) for a, b in zip(found, wanted, strict=True))
        print(f"| {name} | {found[0]:.4f} | {found[-1]:.4f} | {error:.0e} | {left} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
