"""onnxruntime with planted faults, as an adapter or as a command.

python faulty_runtime.py MODEL [INPUTS OUTPUTS]

FAULTS holds entries such as `crash:Erf`, `wrong:Exp>Neg` for one op that feeds another, and
`refuse:Conv.dilations` for an op with that attribute.
"""

import os
import signal
import sys
import time

import numpy as np
import onnx
import onnxruntime as ort

BENDS = {"wrong": ["Atan"], "off": ["Mul", 1.005], "capped": ["Min", 50]}
ON_CPU = []


def victims(graph, where):
    first, _, second = where.partition(">")
    op_type, _, attribute = first.partition(".")
    found = [node for node in graph.node if node.op_type == op_type]
    found = [n for n in found if not attribute or any(a.name == attribute for a in n.attribute)]
    made = {name for node in found for name in node.output}
    return (
        [n for n in graph.node if n.op_type == second and made & set(n.input)] if second else found
    )


def bend(graph, node, op_type, *operands):
    right, node.output[0] = node.output[0], f"{node.output[0]}_unbent"
    stored = [onnx.numpy_helper.from_array(np.float32(x), f"{right}_by") for x in operands]
    graph.initializer.extend(stored)
    inputs = [node.output[0], *(tensor.name for tensor in stored)]
    graph.node.append(onnx.helper.make_node(op_type, inputs, [right]))


def session_of(path):
    model = onnx.load(path)
    ON_CPU.clear()
    for kind, _, where in (entry.partition(":") for entry in os.environ["FAULTS"].split()):
        for node in victims(model.graph, where):
            if kind == "cpu":
                ON_CPU.append((node.op_type, node.name))
                continue
            if kind == "slow":
                time.sleep(1)
                continue
            if kind == "refuse":
                raise RuntimeError("unsupported layer")
            if kind == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            if kind == "hang":
                time.sleep(600)
            bend(model.graph, node, *BENDS[kind])
    return ort.InferenceSession(model.SerializeToString())


def run(model, inputs, outputs):
    return session_of(model).run(outputs, inputs)


def left_to_the_cpu():
    return ON_CPU


def run_in_float16(model, inputs, outputs):
    return [y.astype(np.float16).astype(y.dtype) for y in run(model, inputs, outputs)]


def run_from_float16(model, inputs, outputs):
    rounded = {name: x.astype(np.float16).astype(x.dtype) for name, x in inputs.items()}
    return run_in_float16(model, rounded, outputs)


if __name__ == "__main__":
    session = session_of(sys.argv[1])
    if sys.argv[2:]:
        names = [output.name for output in session.get_outputs()]
        results = session.run(names, dict(np.load(sys.argv[2])))
        np.savez(sys.argv[3], **dict(zip(names, results, strict=True)))
