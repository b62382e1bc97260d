"""Runs a model's file in another process, which may crash or hang."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from acdc.ir.errors import Error
from acdc.runtime import adapters

REFUSES, CRASHES, HANGS, DIFFERS = "refuses", "crashes on", "hangs on", "is wrong on"
_IN_CHILD = "ACDC_IN_ADAPTER"
_STARTUP = 120
"""The seconds that importing a runtime may take."""
_KEPT = 2000
"""The characters at the end of a runtime's messages, where the cause tends to be."""

Arrays = Mapping[str, Any]


class Fault(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, " ".join(detail.split())


class Runner(ABC):
    name: str
    version = ""
    compares = True

    @abstractmethod
    def run(self, model: Path, inputs: Arrays, outputs: Sequence[str], seconds: float) -> list[Any]:
        """Raises a Fault. The model's folder is its to write in."""

    def close(self) -> None:  # noqa: B027
        """The next run starts afresh."""

    def on_the_device(self) -> "Runner | None":
        """One that refuses what this one would hand to the CPU."""
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def chosen(runtime: str | None, command: str | None) -> Runner:
    if os.environ.get(_IN_CHILD):
        raise Error("the file of an adapter must not rewrite a model when it is imported.")
    if runtime and not command:
        return Worker(adapters.installed(runtime))
    if command and not runtime:
        return Command(command)
    raise Error("name either a runtime or a --runner.")


class Worker(Runner):
    """Keeps an adapter's process from run to run, since runtimes are slow to import."""

    def __init__(self, adapter: adapters.Adapter) -> None:
        self.name, self.version, self._adapter = adapter.name, adapter.version, adapter
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, model: Path, inputs: Arrays, outputs: Sequence[str], seconds: float) -> list[Any]:
        given, taken = model.with_name("inputs.npz"), model.with_name("outputs.npz")
        write_arrays(given, inputs)
        process = self._process or self._start()
        self._log.seek(0)
        self._log.truncate()
        assert process.stdin is not None
        with suppress(BrokenPipeError):  # then there is no answer either
            process.stdin.write(json.dumps([*map(str, (model, given, taken)), outputs]).encode())
            process.stdin.write(b"\n")
        self._await(seconds)
        return list(_read_arrays(taken).values())

    def on_the_device(self) -> "Worker | None":
        function = self._adapter.on_the_device
        return Worker(self._adapter._replace(function=function)) if function else None

    def _start(self) -> "subprocess.Popen[bytes]":
        child, adapter = Path(adapters.__file__).with_name("child.py"), self._adapter
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", child, adapter.file, adapter.function],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=self._folder.name,  # converters leave files where they run
            env=os.environ | {_IN_CHILD: "1", "RUST_BACKTRACE": "0", "PYTHONPATH": _import_path()},
            start_new_session=True,
        )
        try:
            self._await(_STARTUP)
        except Fault as fault:
            self.close()
            raise Error(f"{self.name} does not start: {fault.detail}") from None
        return process

    def _await(self, seconds: float) -> None:
        process = self._process
        assert process is not None and process.stdout is not None
        with ThreadPoolExecutor(1) as pool:
            try:
                line = pool.submit(process.stdout.readline).result(seconds)
            except BaseException as error:
                self.close()
                raise _hang(seconds) if isinstance(error, TimeoutError) else error from None
        if not line:
            fault = _end(process.wait(), _tail(self._log))
            self.close()
            raise fault
        if (message := json.loads(line)) is not None:
            raise Fault(REFUSES, f"{message[:_KEPT]} {_tail(self._log)}")

    def close(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            _kill(process)
            self._log.close()
            self._folder.cleanup()


class Command(Runner):
    def __init__(self, command: str) -> None:
        try:
            self._words = shlex.split(command.replace("\\", "\\\\") if os.sep == "\\" else command)
        except ValueError as error:
            raise Error(f"--runner cannot be split into words: {error}.") from None
        self.compares = "{outputs}" in command
        if "{model}" not in command or self.compares != ("{inputs}" in command):
            raise Error(
                "--runner needs {model}, and either both {inputs} and {outputs} or neither."
            )
        if shutil.which(self._words[0]) is None:
            raise Error(f"--runner names {self._words[0]!r}, which is no program. It has no shell.")
        self.name = Path(self._words[0]).name

    def run(self, model: Path, inputs: Arrays, outputs: Sequence[str], seconds: float) -> list[Any]:
        files = {name: model.with_name(f"{name}.npz") for name in ("inputs", "outputs")}
        write_arrays(files["inputs"], inputs)
        words = self._words
        for name, file in (files | {"model": model}).items():
            words = [word.replace(f"{{{name}}}", str(file)) for word in words]
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
            try:
                if code := process.wait(seconds):
                    raise _end(code, _tail(log))
            except subprocess.TimeoutExpired:
                raise _hang(seconds) from None
            finally:
                _kill(process)
        if not self.compares:
            return []
        found = _read_arrays(files["outputs"])
        names = (
            outputs if found.keys() >= set(outputs) else [f"arr_{i}" for i in range(len(outputs))]
        )
        if not found.keys() >= set(names):
            raise Error(f"the runner wrote the arrays {list(found)[:8]}, not {outputs[:8]}.")
        return [found[name] for name in names]


def write_arrays(path: Path, arrays: Arrays) -> None:
    """As `numpy.savez`, whose own keywords could not be names."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, x in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, x.astype(str) if x.dtype == object else x)


def _read_arrays(path: Path) -> dict[str, Any]:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise Fault(REFUSES, f"it wrote no readable {path.name}: {error}") from None


def _import_path() -> str:
    return os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)


def _tail(log: IO[bytes]) -> str:
    log.seek(max(log.seek(0, os.SEEK_END) - _KEPT, 0))
    return log.read().decode(errors="replace")


def _end(code: int, said: str) -> Fault:
    if code < 0:
        return Fault(CRASHES, f"{said} ({signal.strsignal(-code)})")
    return Fault(REFUSES, f"{said} (exit code {code})")


def _hang(seconds: float) -> Fault:
    return Fault(HANGS, f"no end after {seconds:.0f} s")


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """With the converters and compilers that it started."""
    with suppress(AttributeError, ProcessLookupError, PermissionError):  # Windows has no groups
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
