"""Jobs under mpiexec, on this machine."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import acdc

MPIEXEC = shutil.which(
    "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
)
pytestmark = pytest.mark.skipif(MPIEXEC is None, reason="needs the extra `mpi`")

MODEL = Path(__file__).parents[3] / "samples" / "xor.onnxtxt"
SETTINGS = {"loss": "cross-entropy", "optimizer": "adam", "lr": 0.05, "batch_size": 5}
SETTINGS |= {"clip_norm": 0.1, "validation": "data.npz"}
TRAIN = ["-m", "acdc.cli", "train", MODEL, "--data", "data.npz", "--format", "json"]
TRAIN += [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]

FAILING = """
import sys
import numpy as np
from acdc.cli.common import reports_errors
from acdc.ir.errors import Error
from acdc.runtime.replicas.world import join

@reports_errors
def command(output_format):
    world = join()
    with world.failing_together():
        world.add_up(np.ones(3))
        {}
        world.add_up(np.ones(3))

command(output_format="text")
"""


def launch(ranks, *words):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, words)]
    # mpiexec's own limit ends the ranks too.
    environment = os.environ | {"MPIEXEC_TIMEOUT": "200"}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Batches of 5, 5 and 1 rows: the slices are uneven, and one of the last batch is empty."""
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).standard_normal((11, 2), np.float32)
    np.savez("data.npz", x=x, target=np.where(np.arange(11) % 4 == 0, -100, x.prod(1) > 0))


def weights(path):
    return [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]


def test_two_replicas_resume_a_run_and_give_the_result_of_one(data):
    whole = acdc.train(MODEL, "data.npz", "one.onnx", epochs=5, **SETTINGS)
    acdc.train(MODEL, "data.npz", "start.onnx", epochs=1, checkpoint="saved", **SETTINGS)
    job = launch(2, *TRAIN, "-o", "two.onnx", "--epochs=5", "--checkpoint=saved", "--resume")
    assert job.returncode == 0, job.stderr
    history = json.loads(job.stdout)  # which two reports would spoil
    assert history["resumed_at"] == 3
    np.testing.assert_allclose(history["losses"], whole.losses, rtol=1e-5)
    validated = history["epochs"][-1]["validation_loss"]
    assert validated == pytest.approx(whole.epochs[-1].validation_loss, rel=1e-5)
    for two, one in zip(weights("two.onnx"), weights("one.onnx"), strict=True):
        np.testing.assert_allclose(two, one, atol=1e-5)


def test_the_strategy_has_one_replica_in_each_process():
    code = """
import os, acdc
replicas = acdc.Replicas()
with replicas.scope():
    v = acdc.Variable(10.0 + int(os.environ["PMI_RANK"]))
results = replicas.run(lambda: v.assign_add(replicas.rank + 1.0))
assert (replicas.size, len(results), float(replicas.sum(results))) == (2, 1, 11 + 12)
"""
    job = launch(2, "-m", "mpi4py", "-c", code)
    assert job.returncode == 0, job.stderr


def test_one_replicas_bad_data_ends_the_run(data):
    Path("bad.npz").write_text("no archive")
    words = [*TRAIN, "-o", "out.onnx"]
    job = launch(1, *words, ":", "-n", 1, sys.executable, *words, "--data=bad.npz")
    assert job.returncode == 2
    assert job.stderr.startswith("error: replica 1: bad.npz: ")
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize(
    ("ranks", "fault", "message"),
    [
        (3, "if world.rank: raise Error('bad row.')", "error: replica 1: bad row."),
        (2, "raise Error('bad row.')", "error: bad row."),
        (2, "if world.rank == 1: 1 / 0", "unexpected ZeroDivisionError"),
        (2, "if world.rank == 0: sys.exit(0)", "error: replica 0: it called sys.exit(0)"),
        (2, "world.require_same({'data': world.rank})", "0 and 1 differ in 'data'"),
    ],
    ids=["two of three", "all", "exception", "exit", "disagreement"],
)
def test_a_failure_ends_the_job_with_one_error(ranks, fault, message):
    job = launch(ranks, "-c", FAILING.format(fault))
    assert message in job.stderr
    assert job.stderr.count("error:") + job.stderr.count("Traceback") == 1, job.stderr
    # After an abort, MPICH's launcher may report the signal with which it ended another rank.
    assert job.returncode in ((2, signal.SIGKILL) if "MPI_Abort" in job.stderr else (2,))


def test_one_replicas_wrong_flag_ends_the_job():
    job = launch(1, "-c", FAILING.format("pass"), ":", "-n", 1, sys.executable, *TRAIN, "--nope")
    assert (job.returncode, job.stderr.count("No such option")) == (2, 1)


def test_local_ranks_share_the_cores():
    code = "from acdc.runtime.replicas.world import join, _cores; w = join()\n"
    job = launch(2, "-c", code + "assert w.threads() == max(1, len(_cores()) // 2)")
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize(
    ("prelude", "message"),
    [("sys.modules['mpi4py'] = None", "mpi4py cannot be loaded"), ("", "but MPI sees 1")],
    ids=["no mpi4py", "another library's launcher"],
)
def test_a_launcher_never_makes_silent_copies(prelude, message):
    code = f"import sys\n{prelude}\nfrom acdc.runtime.replicas.world import join\njoin()"
    environment = os.environ | {"OMPI_COMM_WORLD_SIZE": "2"}
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, env=environment)
    assert message in ended.stderr.decode()


def test_replicas_say_that_they_see_fewer_negatives(data):
    np.savez("pairs.npz", x=np.load("data.npz")["x"][:8], target=np.arange(8) // 2)
    words = ["-m", "acdc.cli", "train", MODEL, "--data", "pairs.npz", "-o", "out.onnx"]
    finished = launch(2, *words, "--loss", "contrastive", "--optimizer", "sgd")
    assert "compares only the rows of its own slice" in finished.stdout, finished.stderr
