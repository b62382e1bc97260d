"""The inputs that only tell a model which way to take, such as a sampling rate."""

import math

import onnx_ir as ir

from acdc.ir import walk


def advice(condition: ir.Value) -> str:
    """A clause that advises `--pin`, if one-element inputs alone decide a condition."""
    found, seen, pending = [], {condition}, [condition]
    for value in pending:
        if (node := value.producer()) is not None:
            pending += (operand for operand in walk.operands(node) if operand not in seen)
            seen.update(walk.operands(node))
        elif value.is_graph_input():
            shape = value.shape
            if shape is None or not shape.is_static() or math.prod(shape.numpy()) != 1:
                return ""
            found.append(f"--pin {value.name}=VALUE")
    return f", which {' '.join(found)} would settle" * bool(found)
