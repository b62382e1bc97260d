"""TVM's Relax, compiled for this CPU."""

from pathlib import Path
from typing import Any

import onnx
import tvm
from tvm.relax.frontend.onnx import from_onnx


def run(model: Path, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    module = from_onnx(onnx.load(model), {name: list(x.shape) for name, x in inputs.items()})
    machine = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    results = machine["main"](*map(tvm.runtime.tensor, inputs.values()))
    return [y.numpy() for y in (results if len(outputs) > 1 else [results])]
