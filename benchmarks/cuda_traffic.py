"""What one AdamW step makes a GPU copy, wait for and launch. It needs none.

python scripts/cuda_stand_in FOLDER python benchmarks/cuda_traffic.py [NAME ...]

Launches are those of onnxruntime's own kernels, without cuBLAS's and cuDNN's.
"""

import ctypes
import sys
import tempfile
from pathlib import Path

import acdc

COUNTERS = ("uploads", "uploaded bytes", "downloads", "downloaded bytes", "waits", "launches")


def counted():
    counters = ctypes.c_long * len(COUNTERS)
    return list(counters.in_dll(ctypes.CDLL("libcudart.so.13"), "traffic"))


def traffic(step, inputs):
    """Of the second step, since the first also uploads constants."""
    session = acdc.Session(step, provider="cuda")
    session.run(inputs, ["loss"])
    before = counted()
    session.run(inputs, ["loss"])
    return {name: n - m for name, n, m in zip(COUNTERS, counted(), before, strict=True)}


def main(*names):
    import steps

    print("| step |", " | ".join(COUNTERS), "|")
    for name in names or steps.STEPS:
        with tempfile.TemporaryDirectory() as folder:
            counts = traffic(*steps.build(name, Path(folder), "cuda"))
        print(f"| {name} |", " | ".join(f"{n:,}" for n in counts.values()), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
