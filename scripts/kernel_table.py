"""Writes a provider's kernel table from the onnxruntime that is installed.

    python scripts/kernel_table.py cpu
    python scripts/cuda_stand_in FOLDER python scripts/kernel_table.py cuda

onnxruntime lists a provider's kernels only once it has started that provider.
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

import onnx
import onnxruntime as ort

from acdc.ir import ops
from acdc.ir.runtime_facts import RUNTIME_ERRORS, runtime_kernels

FOLDER = Path(__file__).parents[1] / "passes" / "targets"
OPEN_END = 2**31 - 1


def table(provider: str) -> str:
    rows = defaultdict(list)
    for kernel in runtime_kernels():
        if kernel.provider.lower() == f"{provider}executionprovider":
            first, last = kernel.version_range
            types = {
                name: sorted({re.sub(r"\btensor\((\w+)\)", r"\1", type) for type in listed})
                for name, listed in sorted(kernel.type_constraints.items())
            }
            rows[ops.display_name((kernel.domain, kernel.op_name))].append((first, last, types))
    if not rows:
        raise SystemExit(f"this onnxruntime has no {provider} kernels.")
    lines = [f"{json.dumps(op)}: {json.dumps(joined(rows[op]))}" for op in sorted(rows)]
    head = f'"onnxruntime": "{ort.__version__}", "max_opset": {max_opset()}'
    return "{" + head + ', "kernels": {\n' + ",\n".join(lines) + "\n}}\n"


def joined(rows: list) -> list:
    """Kernels of the same opsets that differ in one constraint make one row."""
    kept = []
    for first, last, types in sorted(rows, key=lambda row: (*row[:2], str(row[2]))):
        for other in (row[2] for row in kept if row[:2] == (first, last)):
            differing = [name for name in types if types[name] != other.get(name)]
            if other.keys() == types.keys() and len(differing) <= 1:
                other.update({name: sorted({*other[name], *types[name]}) for name in differing})
                break
        else:
            kept.append((first, last, types))
    return [
        (first, None if last == OPEN_END else last, {k: " ".join(v) for k, v in types.items()})
        for first, last, types in kept
    ]


def max_opset() -> int:
    for opset in range(onnx.defs.onnx_opset_version(), 0, -1):
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": {opset}]> g (float x) => (float y) {{y = Neg(x)}}'
        )
        try:
            ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        except RUNTIME_ERRORS:
            continue
        return opset
    raise SystemExit("this onnxruntime loads no model.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("provider", help="cpu, cuda, dml...")
    arguments = parser.parse_args()
    text = table(arguments.provider)
    (FOLDER / f"{arguments.provider}.json").write_text(text, encoding="utf-8")
