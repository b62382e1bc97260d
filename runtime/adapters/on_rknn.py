"""Rockchip's RKNN toolkit: it compiles for a chip, and its simulator computes the outputs."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from rknn.api import RKNN

_LAYER = re.compile(r"\] \d+ +(\w+) +\w+ +CPU .*?(?:\w+:(\S+))? *$", re.MULTILINE)
"""A row in the compiler's table of layers, which is all that tells where each one runs."""
_BORDERS = ("InputOperator", "OutputOperator")
_on_cpu: list[tuple[str, str]] = []


def manner(chip: str) -> str:
    try:
        with _output_to(Path("log")):
            RKNN().config(target_platform=chip)
    except ValueError:
        raise ValueError(f"it knows no --chip {chip}. One is rk3588") from None
    return f"It was compiled for the {chip.upper()}, and ran in Rockchip's simulator, not on a chip"


def run(model: Path, inputs: dict[str, Any], outputs: list[str], chip: str) -> list[Any]:
    given = list(inputs.values())
    sizes = tuple((name, x.shape or (1,)) for name, x in inputs.items())
    toolkit = _compiled(model, chip, sizes * any(x.shape == () for x in given))
    with _output_to(model.with_suffix(".run.log")), _briefly():
        return list(toolkit.inference(given, data_format=["nchw"] * len(given)))


def left_to_the_cpu() -> list[tuple[str, str]]:
    return _on_cpu


@lru_cache(1)
def _compiled(model: Path, chip: str, sizes: tuple[tuple[str, tuple[int, ...]], ...]) -> RKNN:
    """Compiles the model for a chip. It takes a scalar only if `sizes` gives it the size 1."""
    told = {"inputs": [n for n, _ in sizes], "input_size_list": [list(s) for _, s in sizes]}
    os.chdir(model.parent)  # it leaves copies of the model in the working folder
    with _output_to(log := model.with_suffix(".log")), _briefly():
        toolkit = RKNN(verbose=True)
        toolkit.config(target_platform=chip)
        failed = toolkit.load_onnx(str(model), **told if sizes else {})
        failed = failed or toolkit.build(do_quantization=False) or toolkit.init_runtime()
    said = log.read_text(errors="replace")
    if failed:
        raise RuntimeError(" ".join(re.findall(r"^(?:\S{7})?E\b.*", said, re.MULTILINE)))
    if custom := re.search("Meet RKNN unsupport Operator.*", said):  # the simulator would run it
        raise RuntimeError(custom[0])
    _on_cpu[:] = [(op, name) for op, name in _LAYER.findall(said) if op not in _BORDERS]
    return toolkit


@contextmanager
def _briefly() -> Iterator[None]:
    """Shortens the toolkit's errors, which are whole tracebacks, to their end."""
    try:
        yield
    except ValueError as error:
        raise RuntimeError(str(error).rpartition(", in ")[2]) from None


@contextmanager
def _output_to(log: Path) -> Iterator[None]:
    """Redirects stdout and stderr to a file, also those of the toolkit's C++."""
    messages = os.dup(2)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            sys.stdout.flush()
            os.dup2(messages, 1)
            os.dup2(messages, 2)
            os.close(messages)
