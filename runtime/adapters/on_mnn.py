"""MNN, on the CPU. Its converter is called directly, since the script around it reports usage."""

from pathlib import Path
from typing import Any

import _tools
import MNN
import numpy as np

_TYPES = {"float32": MNN.expr.float, "uint8": MNN.expr.uint8, "int8": MNN.expr.int8}


def run(model: Path, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    converted = model.with_suffix(".mnn")
    _tools.mnnconvert(["", "-f", "ONNX", "--modelFile", str(model), "--MNNModel", str(converted)])
    if not converted.exists():
        raise RuntimeError("the converter wrote no model")
    network = MNN.nn.load_module_from_file(str(converted), list(inputs), outputs)
    results = network.forward([_variable(x) for x in inputs.values()])
    return [np.array(MNN.expr.convert(y, MNN.expr.NCHW).read()) for y in results]


def _variable(x: Any) -> Any:
    if x.dtype.name not in _TYPES:
        x = x.astype(np.float32 if x.dtype.kind == "f" else np.int32)
    dtype = _TYPES.get(x.dtype.name, MNN.expr.int)
    variable = MNN.expr.placeholder(list(x.shape), MNN.expr.NCHW, dtype)
    variable.write(np.ascontiguousarray(x))
    return variable
