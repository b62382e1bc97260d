"""Temporary folders, and commands that work in them. Neither outlives acdc, even after SIGKILL."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Self

from acdc.ir.errors import Error

_SUPERVISOR = Path(__file__).with_name("supervisor.py")


class Exited(Exception):
    """The command has ended. A negative code is a signal."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


def has_interpreter() -> bool:
    """Whether `sys.executable` is Python, and not an application that embeds it."""
    return Path(sys.executable or "").name.lower().startswith("python")


@contextmanager
def removed_afterwards(folder: Path) -> Iterator[None]:
    """Removes the folder that the block makes, even if acdc is killed meanwhile."""
    supervisor = None
    if has_interpreter():
        with suppress(OSError):  # no room for a process is no reason to lose the work
            supervisor = _start_supervisor(folder)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if supervisor is not None:
            with supervisor:
                supervisor.kill()


@contextmanager
def temporary_folder() -> Iterator[Path]:
    with removed_afterwards(folder := _unused_name()):
        _make(folder)
        yield folder


class Workspace:
    """A temporary folder, and one command at a time, which has that folder as its TMPDIR."""

    def __init__(self) -> None:
        self.folder = _unused_name()
        self._log = self.folder / "log"
        self._events = SimpleQueue[list[Any]]()
        self.is_running = False
        self._supervisor = _start_supervisor(self.folder)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def __enter__(self) -> Self:
        try:
            _make(self.folder)
            _make(self.folder / "tmp")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._request("end")
        self._listener.join()
        with suppress(OSError), self._supervisor:  # this closes its pipes, and waits
            pass
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(
        self, words: Sequence[object], cwd: Path, env: Mapping[str, str] = {}, talks: bool = False
    ) -> None:
        """Starts a command.

        If it `talks`, it reads what `tell` sends, and `answer` gets its output.
        """
        self.stop()
        self.forget_messages()
        temporary = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.folder / "tmp"))
        environment = {**os.environ, **temporary, **env}
        settings = {"args": [*map(str, words)], "cwd": str(cwd), "env": environment}
        self.is_running = True
        self._request("start", settings, str(self._log), talks)

    def start_script(
        self, file: Path, env: Mapping[str, str] = {}, python: Path | None = None
    ) -> None:
        """Starts a Python script, by default in acdc's interpreter, in a folder of its own."""
        if python is None:
            path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
            words, settings = [sys.executable, "-P"], {"PYTHONPATH": path}
        else:  # converters start the programs of their environment
            programs = os.pathsep.join([str(python.parent), *os.get_exec_path()])
            words, settings = [str(python)], {"PATH": programs}
        settings |= {"ORT_DISABLE_TELEMETRY": "1", **env}
        own = Path(tempfile.mkdtemp(dir=self.folder))
        self.start([*words, file.absolute()], own, settings, talks=True)

    def tell(self, line: str) -> None:
        self._request("tell", line)

    def answer(self, seconds: float = threading.TIMEOUT_MAX) -> str:
        """Returns the command's next line. Raises Exited, or stops it and raises TimeoutError."""
        try:
            kind, content = self._events.get(timeout=min(seconds, threading.TIMEOUT_MAX))
        except Empty:
            self.stop()
            raise TimeoutError from None
        if kind == "said":
            return str(content)
        self.is_running = False
        if kind == "exited":
            raise Exited(content)
        if kind == "lost":
            self._events.put([kind, content])  # it holds for every later command too
        raise Error(f"cannot run the command: {content}.")

    def stop(self) -> None:
        if self.is_running:
            self._request("stop")
        while self.is_running:
            with suppress(Exited):
                self.answer()

    def last_messages(self, size: int) -> str:
        with self._log.open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - size, 0))
            return log.read().decode(errors="replace")

    def forget_messages(self) -> None:
        self._log.write_bytes(b"")

    def _request(self, *request: object) -> None:
        assert self._supervisor.stdin is not None
        with suppress(OSError):  # then the listener reports its loss
            self._supervisor.stdin.write(f"{json.dumps(request)}\n".encode())
            self._supervisor.stdin.flush()

    def _listen(self) -> None:
        for line in self._supervisor.stdout or ():
            self._events.put(json.loads(line))
        self._events.put(["lost", "the process that supervised it has ended"])


def _start_supervisor(folder: Path) -> "subprocess.Popen[bytes]":
    """Starts the process that removes `folder`, out of reach of signals to acdc's process group."""
    return subprocess.Popen(
        [sys.executable, "-P", "-S", _SUPERVISOR, folder.absolute(), str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )


def _unused_name() -> Path:
    return Path(tempfile.gettempdir(), f"acdc-{secrets.token_hex(8)}").absolute()


def _make(folder: Path) -> None:
    try:
        folder.mkdir(0o700)
    except OSError as error:
        where = str(folder.parent)
        raise Error(f"cannot write in {where!r}: {error.strerror}. Set TMPDIR.") from error
