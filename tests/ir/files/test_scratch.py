"""However acdc ends, no process and no temporary file stays. The signals are real."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import kit
import onnx
import pytest

import acdc
from acdc.ir.files.scratch import Exited, Workspace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

TIMEOUT = 60
ENDINGS = [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]
STUCK_RUNTIME = """
import os, subprocess, sys, tempfile, time
from pathlib import Path

def run(*_):
    tempfile.mkstemp()
    sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
    started = [subprocess.Popen(sleep, start_new_session=apart).pid for apart in (False, True)]
    note = Path(__file__).with_name("note")
    note.write_text(" ".join(map(str, [os.getppid(), os.getpid(), *started])))
    note.rename(note.with_name("ready"))
    time.sleep(600)

if __name__ == "__main__":
    run()
"""
PAUSE = """
import acdc, os, threading, time
from pathlib import Path

def pause(*_, **settings):
    Path("ready").touch()
    time.sleep(600)
"""
RUNNER = shlex.join([sys.executable, "stuck.py", "{model}"])
CALLS = {
    "runner": ["-m", "acdc.cli", "rewrite", "m.onnx", "--runner", RUNNER],
    "on, from a thread": [
        "-c",
        "import acdc, stuck, threading; acdc.register_runtime('stuck')(stuck.run);"
        "threading.Thread(target=acdc.rewrite, args=['m.onnx'], kwargs={'on': 'stuck'}).start();"
        "threading.Event().wait()",
    ],
}


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(Path(p).resolve()) for p in sys.path))
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    onnx.save(kit.parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "m.onnx")
    Path("stuck.py").write_text(STUCK_RUNTIME)
    return folder


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@contextmanager
def paused(*words):
    """Python with these arguments, once it is ready, and the processes that it has noted."""
    with subprocess.Popen([sys.executable, *words], start_new_session=True) as process:
        noted = []
        try:
            assert eventually(lambda: Path("ready").exists() or process.poll() is not None)
            noted += map(int, Path("ready").read_text().split())
            yield process, noted
        finally:
            process.kill()
            for pid in filter(is_alive, noted):
                os.kill(pid, signal.SIGKILL)


def own_files(folder):
    """Importing onnxruntime writes `.ses`, unless its usage reports are off."""
    return [file for file in folder.iterdir() if file.name != ".ses"]


@pytest.mark.parametrize(
    ("call", "number"),
    [*((call, number) for call in CALLS for number in ENDINGS), ("runner", signal.SIGINT)],
)
def test_a_runtime_and_all_that_it_started_end_with_acdc(call, number, temporary):
    with paused(*CALLS[call]) as (process, noted):
        assert all(map(is_alive, noted)) and list(temporary.rglob("model.onnx"))
        os.killpg(process.pid, number)
        process.wait()
        assert eventually(lambda: not any(map(is_alive, noted)))
    assert own_files(temporary) == [] and not Path("m.acdc.onnx").exists()


def test_the_supervisor_outlasts_a_signal_to_every_process(temporary):
    with paused(*CALLS["runner"]) as (process, noted):
        for pid in (noted[0], process.pid):
            os.kill(pid, signal.SIGTERM)
        assert eventually(lambda: not any(map(is_alive, noted)))
    assert list(temporary.iterdir()) == []


def test_a_fork_that_holds_the_pipe_keeps_no_folder(temporary):
    program = """from acdc.ir.files import scratch
with scratch.temporary_folder():
    if pid := os.fork():
        Path("note").write_text(str(pid))
        Path("note").rename("ready")
    time.sleep(600)"""
    with paused("-c", PAUSE + program) as (process, _):
        assert own_files(temporary)
        process.kill()
        assert eventually(lambda: not own_files(temporary))


def test_the_copy_of_a_model_too_large_for_memory_is_removed(temporary):
    program = """from acdc.runtime import engine
engine.save.referring, engine.Engine._open = lambda model: None, pause
acdc.Session("m.onnx")"""
    with paused("-c", PAUSE + program) as (process, _):
        assert list(temporary.rglob("model.onnx"))
        process.kill()
        assert eventually(lambda: not own_files(temporary))


@pytest.mark.parametrize("number", ENDINGS)
def test_a_write_that_is_cut_off_leaves_what_was_there(number):
    """In a thread, where Python can handle no signal."""
    Path("out.onnx").write_text("earlier")
    program = """from acdc.ir.files import atomic
atomic._put_in_place = pause
threading.Thread(target=acdc.rewrite("m.onnx").save, args=["out.onnx"]).start()
threading.Event().wait()"""
    with paused("-c", PAUSE + program) as (process, _):
        assert list(Path().glob(".acdc-*/out.onnx"))
        process.send_signal(number)
        assert eventually(lambda: not list(Path().glob(".acdc-*")))
    assert Path("out.onnx").read_text() == "earlier"


def test_a_command_that_hangs_makes_way_for_the_next():
    with Workspace() as workspace:
        workspace.start(["sleep", 600], Path())
        with pytest.raises(TimeoutError):
            workspace.answer(0.01)
        workspace.start(
            ["sh", "-c", "read word; echo $word; echo oh >&2; exit 3"], Path(), {}, True
        )
        workspace.tell("hello")
        assert workspace.answer() == "hello\n"
        with pytest.raises(Exited, match="3"):
            workspace.answer()
        assert workspace.last_messages(10) == "oh\n"
    assert not workspace.folder.exists()


def test_a_runner_that_cannot_start_is_one_clear_error():
    Path("script").write_text("it names no interpreter")
    Path("script").chmod(0o755)
    with pytest.raises(acdc.Error, match=r"cannot run the command: .*\./script"):
        acdc.rewrite("m.onnx", runner="./script {model}")
