import os
import signal
import sys

import numpy as np
import pytest

# Tests run side by side, one on each core, where PyTorch's own threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")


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
