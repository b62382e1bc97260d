"""Which kernels each onnxruntime provider has. `scripts/kernel_table.py` writes the data."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from acdc.ir import ops
from acdc.ir.schemas import OpKey


class Kernel(NamedTuple):
    first: int
    last: int | None
    """Without one, the kernel serves only the version of the op that came in opset `first`."""
    types: Mapping[str, list[str]]
    """By type variable or input name, as in {"T": ["float", "seq(int64)"]}."""

    def serves(self, since: int) -> bool:
        return self.first <= since <= (self.last or self.first)


@dataclass(frozen=True)
class KernelTable:
    provider: str
    version: str
    """Of onnxruntime."""
    max_opset: int
    kernels: Mapping[OpKey, list[Kernel]]

    def __str__(self) -> str:
        return f"{self.provider} (onnxruntime {self.version})"


def providers() -> list[str]:
    names = (file.name for file in files(__name__).iterdir())
    return sorted(name.removesuffix(".json") for name in names if name.endswith(".json"))


@cache
def table(provider: str) -> KernelTable:
    data = json.loads((files(__name__) / f"{provider}.json").read_text(encoding="utf-8"))
    kernels = {
        ops.parse(op): [
            Kernel(first, last, {name: listed.split() for name, listed in types.items()})
            for first, last, types in rows
        ]
        for op, rows in data["kernels"].items()
    }
    return KernelTable(provider, data["onnxruntime"], data["max_opset"], kernels)
