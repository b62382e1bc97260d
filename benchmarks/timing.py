"""Timing contenders side by side."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import onnxruntime as ort


def open_session(model, threads, memory_pattern=True):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = options.enable_mem_reuse = memory_pattern
    options.log_severity_level = 3
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


def median_seconds(contenders, rounds, pause=0.3):
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    contenders = list(contenders)
    samples = [[] for _ in contenders]
    for _ in range(rounds):
        for run, times in zip(contenders, samples, strict=True):
            time.sleep(pause)  # lets the last contender's threads stop spinning
            run()
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < 0.2:
                run()
                calls += 1
            times.append(elapsed / calls)
    return [statistics.median(times) for times in samples]


def share_of_products(model, threads, feeds):
    """Of the kernels' time in a third run, that of matrix products and convolutions."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
        for _ in range(3):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
    start = max(event["ts"] for event in events if event["name"] == "model_run")
    kernels = [e for e in events if e["ts"] >= start and e["name"].endswith("kernel_time")]
    products = (
        e for e in kernels if any(n in e["args"]["op_name"] for n in ("MatMul", "Gemm", "Conv"))
    )
    return sum(e["dur"] for e in products) / sum(e["dur"] for e in kernels)
