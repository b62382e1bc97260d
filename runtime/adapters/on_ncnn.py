"""ncnn, through its converter pnnx."""

import re
import subprocess
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

_TYPES = {"float32": "f32", "int64": "i64", "int32": "i32", "uint8": "u8", "int8": "i8"}


def run(model: Path, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    # Importing pnnx would import PyTorch, which its program does not need.
    program = Path(find_spec("pnnx").origin).with_name("pnnx")  # type: ignore[arg-type, union-attr]
    shapes = (f"{list(x.shape)}{_TYPES.get(x.dtype.name, x.dtype.name)}" for x in inputs.values())
    settings = ["fp16=0", "inputshape=" + ",".join(shapes).replace(" ", "")]
    subprocess.run([program, model.name, *settings], cwd=model.parent, check=True)
    # ncnn keeps the batch apart, and only this script says which axis of each tensor that is.
    script = model.with_name(f"{model.stem}_ncnn.py").read_text(encoding="utf-8")
    found = re.findall(r"\b(in\d+|out\d+)\.numpy\((?:\), )?batch_index=(\d+)", script)
    batch = defaultdict(dict, {name: {"batch_index": int(axis)} for name, axis in found})
    with ncnn.Net() as network:
        for kind in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
            setattr(network.opt, f"use_{kind}", False)
        if network.load_param(str(model.with_suffix(".ncnn.param"))):
            raise RuntimeError("it cannot load the converted model")
        if network.load_model(str(model.with_suffix(".ncnn.bin"))):
            raise RuntimeError("it cannot load the converted weights")
        with network.create_extractor() as extractor:
            for index, x in enumerate(inputs.values()):
                x = np.ascontiguousarray(x, np.float32 if x.dtype.kind == "f" else np.int32)
                extractor.input(f"in{index}", ncnn.Mat(x, **batch[f"in{index}"]).clone())
            results = [extractor.extract(f"out{index}") for index in range(len(outputs))]
            if any(status for status, _ in results):
                raise RuntimeError("a layer failed")
            return [y.numpy(**batch[f"out{i}"]).copy() for i, (_, y) in enumerate(results)]
