"""Reports a run's progress to a file of JSON lines, and to the caller's function."""

import json
import time
from typing import Any

from acdc.ir.errors import Error, in_file
from acdc.runtime.replicas.world import World
from acdc.runtime.training.settings import Settings


class Watchers:
    """The metrics file and the callback of a run. Only rank 0 writes and calls them."""

    def __init__(self, settings: Settings, world: World, done: int) -> None:
        """Starts the file anew, but keeps its lines for the `done` steps before a checkpoint."""
        self._path = settings.files.metrics if world.rank == 0 else None
        self._callback, self._world, self._start = settings.callback, world, time.monotonic()
        if self._path is not None:
            earlier = (
                self._path.read_bytes().splitlines(True) if done and self._path.exists() else []
            )
            self._write(b"".join(line for line in earlier if _step_of(line) <= done), "wb")

    def tell(self, **facts: Any) -> bool:
        """Reports the facts, and returns whether the callback wants the run to end."""
        facts["seconds"] = round(time.monotonic() - self._start, 3)
        self._write(json.dumps(facts).encode() + b"\n", "ab")
        if self._callback is None:
            return False
        return self._world.from_first(self._world.rank == 0 and self._callback(facts) == "stop")

    def _write(self, content: bytes, mode: str) -> None:
        if self._path is None:
            return
        with in_file(self._path):
            try:
                with self._path.open(mode) as file:
                    file.write(content)
            except OSError as error:
                raise Error(f"cannot write it: {error.strerror}.") from error


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"])
    except (KeyError, TypeError, ValueError):  # the run was killed while it wrote this
        return float("inf")
