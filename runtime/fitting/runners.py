"""Runs a model's file in another process, which may crash or hang."""

import json
import os
import re
import shlex
import shutil
import signal
import tempfile
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self

import click
import numpy as np

from acdc.ir.errors import Error
from acdc.ir.files.scratch import Exited, Workspace
from acdc.runtime import adapters

REFUSES, CRASHES, HANGS, DIFFERS = "refuses", "crashes on", "hangs on", "is wrong on"
_IN_CHILD = "ACDC_IN_ADAPTER"
_STARTUP = 300
"""The seconds that importing a runtime may take."""
_KEPT = 2000
"""How many characters are kept from the end of a runtime's messages, where the cause is."""
_SCRIPT = re.compile(r".+\.(py|sh|[cm]?js|ts|rb|pl|ps1|jar|java|dll)")

Arrays = Mapping[str, Any]


class Fault(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, " ".join(click.unstyle(detail).split())

    def is_like(self, other: "Fault") -> bool:
        """Whether two faults are the same. Numbers count only in those of a wrong output."""
        idle = r"\d+" if self.kind != DIFFERS else ""
        plain = (re.sub(idle, "", fault.detail) for fault in (self, other))
        return self.kind == other.kind and len(set(plain)) == 1


class Layer(NamedTuple):
    """A layer as a runtime names it. Its converter may have made it of other nodes."""

    op: str
    name: str


class Runner(ABC):
    """Runs models elsewhere, inside a `with` block that no process or file of it outlives."""

    name: str
    version = ""
    compares = True
    is_provider = False
    manner = ""
    """Says what ran, where that is not plainly the runtime."""
    on_cpu: Sequence[Layer] = ()
    """What the latest model left to the CPU, beside an accelerator."""

    @abstractmethod
    def run(self, model: Path, inputs: Arrays, outputs: Sequence[str], seconds: float) -> list[Any]:
        """Runs a model, in whose folder it may write. Returns its outputs, or raises a Fault."""

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """Yields a temporary folder for a model to run in."""
        parent = self._workspace.folder
        with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    def close(self) -> None:
        """Stops the process, so that the next run starts afresh."""
        self._workspace.stop()

    def start(self) -> None:
        """Gets ready for a run, so that the wait for that is the run's alone."""
        return

    def __enter__(self) -> Self:
        self._workspace = Workspace().__enter__()
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._workspace.__exit__()

    def _answer(self, seconds: float) -> str | None:
        """The next line of the process, or None if it ends well."""
        try:
            return self._workspace.answer(seconds)
        except TimeoutError:
            raise Fault(HANGS, f"no end after {seconds:.0f} s") from None
        except Exited as end:
            if end.code:
                raise self._ending(end.code) from None
            return None

    def _ending(self, code: int) -> Fault:
        said = self._workspace.last_messages(_KEPT)
        if code < 0:
            return Fault(CRASHES, f"{said} ({signal.strsignal(-code)})")
        return Fault(REFUSES, f"{said} (exit code {code})")


def chosen(
    runtime: str | None, command: str | None, python: Path | None = None, chip: str | None = None
) -> Runner:
    if os.environ.get(_IN_CHILD):
        raise Error("the file of an adapter must not rewrite a model when it is imported.")
    if runtime and not command:
        return Worker(adapters.named(runtime), python and _interpreter(python), chip)
    if not command or runtime:
        raise Error("name either a runtime or a --runner.")
    if python or chip:
        raise Error("--python and --chip are for a named runtime. A --runner is its own command.")
    return Command(command)


def _interpreter(given: Path) -> Path:
    """The interpreter that `--python` names. Links stay, since a virtual environment's is one."""
    places = [given / "bin", given / "Scripts", given] if given.is_dir() else []
    found = (shutil.which("python", path=place) for place in places)
    if (program := next(filter(None, found), None) or shutil.which(given)) is None:
        raise Error(f"--python names {str(given)!r}, which is no interpreter or environment.")
    return Path(program).absolute()


class Worker(Runner):
    """Keeps an adapter's process from run to run, since runtimes are slow to import."""

    def __init__(self, adapter: adapters.Adapter, python: Path | None, chip: str | None) -> None:
        if chip and adapter.chip is None:
            takers = sorted(name for name, one in adapters.ADAPTERS.items() if one.chip)
            raise Error(f"--chip is for {', '.join(takers)}, and not for {adapter.name}.")
        self.name, self.compares = adapter.name, adapter.compares
        self._adapter, self._python, self.is_provider = adapter, python, adapter.is_provider
        self._chip = chip.strip().lower() if chip else adapter.chip

    def run(self, model: Path, inputs: Arrays, outputs: Sequence[str], seconds: float) -> list[Any]:
        given, taken = model.with_name("inputs.npz"), model.with_name("outputs.npz")
        write_arrays(given, inputs)
        self.start()
        answer = self._ask([*map(str, (model, given, taken)), outputs], seconds)
        self.on_cpu = [Layer(*pair) for pair in answer["on_cpu"]]
        return list(_read_arrays(taken).values())

    def start(self) -> None:
        if self._workspace.is_running:
            return
        child, adapter = Path(adapters.__file__).with_name("child.py"), self._adapter
        settings = {_IN_CHILD: "1", "RUST_BACKTRACE": "0"}
        self._workspace.start_script(child, env=settings, python=self._python)
        where = f" in {self._python}" * bool(self._python)
        try:
            request = [str(adapter.file), adapter.function, adapter.packages, self._chip]
            answer = self._ask(request, _STARTUP)
        except Fault as fault:
            self.close()
            raise Error(f"{self.name} does not start{where}: {fault.detail}") from None
        if lacking := answer.get("lacking"):
            advice = adapter.advice(lacking, self._python)
            raise Error(f"{self.name} is not installed{where}. {advice}")
        self.version, self.manner = answer["version"], answer["manner"]

    def _ask(self, request: object, seconds: float) -> dict[str, Any]:
        self._workspace.forget_messages()
        self._workspace.tell(json.dumps(request))
        while not (line := self._answer(seconds) or "").startswith("{"):  # a wrapper may print
            if not self._workspace.is_running:
                raise self._ending(0)
        answer: dict[str, Any] = json.loads(line)
        if message := answer.get("error"):
            raise Fault(REFUSES, f"{message[:_KEPT]} {self._workspace.last_messages(_KEPT)}")
        return answer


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
        self.name = _name_of(self._words)

    def run(self, model: Path, inputs: Arrays, outputs: Sequence[str], seconds: float) -> list[Any]:
        files = {name: model.with_name(f"{name}.npz") for name in ("inputs", "outputs")}
        write_arrays(files["inputs"], inputs)
        files["outputs"].unlink(missing_ok=True)  # those for other inputs
        words = self._words
        for name, file in (files | {"model": model}).items():
            words = [word.replace(f"{{{name}}}", str(file)) for word in words]
        self._workspace.start(words, Path.cwd())
        self._answer(seconds)
        if not self.compares:
            return []
        found = _read_arrays(files["outputs"])
        names = (
            outputs if found.keys() >= set(outputs) else [f"arr_{i}" for i in range(len(outputs))]
        )
        if not found.keys() >= set(names):
            raise Error(f"the runner wrote the arrays {list(found)[:8]}, not {outputs[:8]}.")
        return [found[name] for name in names]


def _name_of(words: Sequence[str]) -> str:
    """What messages call a command: its script or module, if an interpreter runs one."""
    own = list(takewhile(lambda word: not re.search("{(model|inputs|outputs)}", word), words))
    for before, word in pairwise(["", *own]):
        is_module = before == "-m" and any(Path(w).name.startswith("python") for w in own)
        if not word.startswith("-") and (is_module or _SCRIPT.fullmatch(word)):
            return Path(word).name
    return "the runner" if words[1:2] == ["-c"] else Path(words[0]).name


def write_arrays(path: Path, arrays: Arrays) -> None:
    """Writes an .npz file. Unlike `numpy.savez`, it takes any name for an array."""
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
