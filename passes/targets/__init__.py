"""The targets that acdc ships, as files. `acdc probe` and `scripts/kernel_table.py` write them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from acdc.ir.errors import Error

if TYPE_CHECKING:
    from acdc.ir.schemas import OpKey

_FOLDER = Path(__file__).parent


class Kernel(NamedTuple):
    first: int
    last: int | None
    """The last opset, or None if it serves only the version of the op that came in `first`."""
    types: Mapping[str, list[str]]
    """The allowed types by type variable or input name, as in {"T": ["float", "seq(int64)"]}."""

    def serves(self, since: int) -> bool:
        return self.first <= since <= (self.last or self.first)


@dataclass(frozen=True, eq=False)
class KernelTable:
    """The kernels of one provider of onnxruntime."""

    provider: str
    version: str
    max_opset: int
    kernels: "Mapping[OpKey, list[Kernel]]"

    def __str__(self) -> str:
        return f"{self.provider} (onnxruntime {self.version})"


def shipped() -> dict[str, Path]:
    return {file.stem: file for file in sorted(_FOLDER.glob("*.toml"))}


@cache
def stock() -> KernelTable:
    """The kernels of the CPU provider, which every build has and the others fall back to."""
    return table(_FOLDER / "cpu.json")


@cache
def table(file: Path) -> KernelTable:
    from acdc.ir import ops  # late, as --help lists the targets and must not import onnx

    try:
        data = json.loads(file.read_text(encoding="utf-8"))
        kernels = {
            ops.parse(op): [
                Kernel(first, last, {name: listed.split() for name, listed in types.items()})
                for first, last, types in rows
            ]
            for op, rows in data["kernels"].items()
        }
        return KernelTable(file.stem, data["onnxruntime"], data["max_opset"], kernels)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"cannot read the table of kernels {str(file)!r}: {error}") from error
