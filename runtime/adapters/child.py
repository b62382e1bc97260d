"""Runs one adapter on model after model: python child.py FILE FUNCTION.

Each line of its input names a model, a file of inputs, a file for the outputs, and those outputs.
It answers each with a line that holds the error, or null.
"""

import json
import os
import runpy
import sys
from pathlib import Path

import numpy as np


def serve(file: str, function: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # runtimes print, also from C++
    try:
        run = runpy.run_path(file)[function]
    except Exception as error:
        print(json.dumps(f"{type(error).__name__}: {error}"), file=answers)
        return
    print("null", file=answers)
    for line in sys.stdin:
        model, inputs, results, outputs = json.loads(line)
        try:
            with np.load(inputs) as arrays:
                np.savez(results, *run(Path(model), dict(arrays), outputs))
            print("null", file=answers)
        except Exception as error:
            print(json.dumps(f"{type(error).__name__}: {error}"), file=answers)


if __name__ == "__main__":
    serve(*sys.argv[1:])
