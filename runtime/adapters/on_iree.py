"""IREE, compiled for this CPU."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from iree import compiler, runtime


def run(model: Path, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    imported = model.with_suffix(".mlir")
    importer = [sys.executable, "-m", "iree.compiler.tools.import_onnx"]
    subprocess.run([*importer, model, "-o", imported], check=True)
    compiled = compiler.compile_file(
        str(imported), target_backends=["llvm-cpu"], extra_args=["--iree-llvmcpu-target-cpu=host"]
    )
    module = runtime.load_vm_flatbuffer(compiled, driver="local-task")
    name = next(n for n in module.vm_module.function_names if "$" not in n and n != "__init")
    results = module[name](*inputs.values())
    return [np.array(y.to_host()) for y in (results if len(outputs) > 1 else [results])]
