"""Loads models on onnxruntime, which may crash: python load_attempt.py. It needs no acdc.

Each line of its input names a model. It answers each with a line that holds the error, or null.
"""

import json
import os
import sys
from pathlib import Path

import onnxruntime as ort

_FATAL = 4  # the log level
_FOLDED_BYTES = 1 << 20


def refusal(model: bytes) -> str | None:
    """The error on loading a model, if any. The optimizer is on, since some fail only there."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL, 1
    options.enable_cpu_mem_arena = False
    limit = "optimization.constant_folding_max_output_size_in_bytes"
    options.add_session_config_entry(limit, str(_FOLDED_BYTES))
    try:
        ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # onnxruntime's have no base class of their own
        return str(error)
    return None


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    print("null", file=answers)
    for line in sys.stdin:
        print(json.dumps(refusal(Path(json.loads(line)).read_bytes())), file=answers)
