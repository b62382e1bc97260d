import gc
import os
import signal
import sys

import numpy as np
import pytest

# Tests run side by side, one on each core, where PyTorch's own threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime  # it reads that setting now


class _SessionThatYields(onnxruntime.InferenceSession):
    """Its threads sleep when idle, and leave the core to the other worker."""

    def __init__(self, model, sess_options=None, *others, **keywords):
        options = sess_options or onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        super().__init__(model, options, *others, **keywords)


onnxruntime.InferenceSession = _SessionThatYields


def pytest_collection_finish():
    """The collector would walk all that PyTorch and its like have imported, again and again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A test draws the same numbers, whichever tests its worker ran before it."""
    if random := getattr(item.module, "RANDOM", None):
        random.bit_generator.state = np.random.PCG64(1).state
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A job that a shell starts in the background inherits Ctrl-C as ignored, and SIGHUP too."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
