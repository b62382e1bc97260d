"""Runs one adapter on model after model, in an environment that need not hold acdc.

It reads and writes lines of JSON. The first line names the adapter, and is answered with what is
installed. Each later one names a model, the files of its inputs and outputs, and those outputs.
"""

import json
import os
import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any


class _Decorators(ModuleType):
    """Stands in for acdc where that is not installed, so that a plugin's file still runs."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("register_"):
            raise AttributeError(f"acdc.{name} is not there, since this environment lacks acdc")
        return lambda *arguments, **keywords: lambda function: function


class _Adapter:
    def start(
        self, file: str, function: str, packages: dict[str, str], chip: "str | None"
    ) -> dict[str, Any]:
        if lacking := [module for module in ("numpy", *packages) if find_spec(module) is None]:
            return {"lacking": lacking}
        if find_spec("acdc") is None:
            sys.modules["acdc"] = _Decorators("acdc")
        self._names, settings = runpy.run_path(file), {} if chip is None else {"chip": chip}
        self._run = partial(self._names[function], **settings)
        manner = self._names["manner"](chip) if settings else ""
        return {
            "version": next((_version(*pair) for pair in packages.items()), ""),
            "manner": manner,
        }

    def run(self, model: str, inputs: str, results: str, outputs: list[str]) -> dict[str, Any]:
        import numpy as np

        with np.load(inputs) as arrays:
            np.savez(results, *self._run(Path(model), dict(arrays), outputs))
        return {"on_cpu": self._names.get("left_to_the_cpu", list)()}


def _version(module: str, package: str) -> str:
    owners = metadata.packages_distributions().get(module, [])
    own = [name for name in owners if name.replace("_", "-") == package]
    return next(map(metadata.version, own or owners), "")


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # runtimes print, also from C++
    adapter = _Adapter()
    handle: Callable[..., dict[str, Any]] = adapter.start
    for line in sys.stdin:
        try:
            answer = handle(*json.loads(line))
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers)
        handle = adapter.run


if __name__ == "__main__":
    serve()
