"""Outlives acdc, to end its commands and remove its folder: python supervisor.py FOLDER PARENT.

It imports only the standard library. Each line of its input is a request in JSON:

    ["start", {"args": ..., "cwd": ..., "env": ...}, LOG, TALKS]    one command at a time
    ["tell", LINE]                                                  to that command's input
    ["stop"]
    ["end"]                                                         as if the input had closed

Each line of its output is an event: ["said", LINE], ["exited", CODE] or ["failed", WHY].
"""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.2


class _Command:
    def __init__(self, settings: dict[str, Any], log: str, talks: bool) -> None:
        with Path(log).open("ab") as messages:
            self._process = subprocess.Popen(
                **settings,
                stdin=subprocess.PIPE if talks else subprocess.DEVNULL,
                stdout=subprocess.PIPE if talks else messages,
                stderr=messages,
                start_new_session=True,
            )
        self._relay = _in_background(self._pass_on)
        self._watch = _in_background(self._await_exit)

    def tell(self, line: str) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):  # then its exit is reported
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def stop(self) -> None:
        self._process.kill()
        self._watch.join()

    def _pass_on(self) -> None:
        for line in self._process.stdout or ():
            _report("said", line.decode(errors="replace"))

    def _await_exit(self) -> None:
        code = self._process.wait()
        if sys.platform != "win32":
            with suppress(OSError):  # the converters and compilers that it started
                os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
        self._relay.join(1)  # a daemon may hold the pipe open
        _report("exited", code)


def supervise(folder: str, parent: int) -> None:
    _outlast_signals()
    if sys.platform == "linux":  # a descendant that leaves its group then still comes back here
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    command = None
    try:
        for kind, *arguments in _requests(parent):
            if kind == "start":
                try:
                    command = _Command(*arguments)
                except (OSError, ValueError) as error:
                    _report("failed", str(error))
            elif command is not None:
                getattr(command, kind)(*arguments)
    finally:
        if command is not None:
            command.stop()
            _kill_adopted()
        shutil.rmtree(folder, ignore_errors=True)


def _outlast_signals() -> None:
    """Ignores the signals that end acdc, by handlers, since commands would inherit SIG_IGN."""
    for name in ("SIGHUP", "SIGINT", "SIGTERM"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, frame: None)


def _requests(parent: int) -> Iterator[list[Any]]:
    lines = SimpleQueue[bytes]()

    def read() -> None:
        for line in sys.stdin.buffer:
            lines.put(line)
        lines.put(b"")

    _in_background(read)
    # A fork of the parent keeps the pipe open. On Windows, a launcher stands between the two.
    while sys.platform == "win32" or os.getppid() == parent:
        with suppress(Empty):
            line = lines.get(timeout=_POLL_SECONDS)
            if not line.endswith(b"\n") or (request := json.loads(line)) == ["end"]:
                return
            yield request


def _kill_adopted() -> None:
    """Kills adopted processes until none is left, since each hands its own children over."""
    while sys.platform == "linux" and sum(map(_kill_if_child, Path("/proc").glob("[0-9]*"))):
        pass


def _kill_if_child(entry: Path) -> bool:
    pid = int(entry.name)
    try:
        if os.waitpid(pid, os.WNOHANG)[0] == 0:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    except (ChildProcessError, PermissionError):  # it is no child, or runs as another user
        return False
    return True


def _report(*event: object) -> None:
    with suppress(OSError):  # the parent is gone
        os.write(sys.stdout.fileno(), f"{json.dumps(event)}\n".encode())


def _in_background(work: Callable[[], None]) -> Thread:
    (thread := Thread(target=work, daemon=True)).start()
    return thread


if __name__ == "__main__":
    supervise(sys.argv[1], int(sys.argv[2]))
    os._exit(0)  # Python's own ending would wait for the thread that reads the input
