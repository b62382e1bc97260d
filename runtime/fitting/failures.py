"""What the user is told and given when no rewrite helps."""

import os
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import ops, origins, switches, walk
from acdc.ir.control_flow import is_if
from acdc.ir.errors import Error, PolicyError
from acdc.ir.files import atomic, save
from acdc.runtime.fitting.blame import Blame
from acdc.runtime.fitting.parts import Part, fed, has_open_sizes
from acdc.runtime.fitting.runners import Fault, write_arrays

_SAID = 600
"""The characters of a runtime's message that an error quotes."""
_LISTED = 3


class FitError(PolicyError):
    """No rewrite made the model give the right outputs on the runtime."""

    def __init__(self, message: str, part: Part | None = None) -> None:
        super().__init__(message)
        self._part = part
        self.culprits = frozenset(map(origins.given_label, part.nodes if part else ()))

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write the smallest model that shows the fault, and its true inputs and outputs."""
        if self._part is None:
            return []
        model, case, target = self._part.model, self._part.case, Path(path)
        files = save.save({target: model})
        for kind, arrays in (("inputs", case.inputs), ("outputs", case.expected)):
            files.append(file := target.with_suffix(f".{kind}.npz"))
            with atomic.staging(file) as folder:
                write_arrays(folder / file.name, arrays)
        return files


class DeadEnd(NamedTuple):
    fault: Fault
    blame: Blame | None
    obstacles: list[str]
    is_searched: bool = True
    """False while the cause is being looked for."""

    @property
    def nodes(self) -> Sequence[ir.Node]:
        return self.blame.culprit.nodes if self.blame else ()

    @property
    def culprits(self) -> list[str]:
        return list(map(origins.blame, self.nodes))

    @property
    def origins(self) -> set[str]:
        return set(map(origins.given_label, self.nodes))

    @property
    def ops(self) -> set[str]:
        return set(map(ops.name_of, self.nodes))

    @property
    def place(self) -> str:
        if not (nodes := self.culprits):
            return "the whole model, and no part of it" if self.is_searched else "the model"
        rest = f" and {len(nodes) - _LISTED} more" * (len(nodes) > _LISTED)
        return ", ".join(nodes[:_LISTED]) + rest + " together" * (len(nodes) > 1)

    def error(self, runtime: str, ending: str) -> FitError:
        said, half = self.fault.detail, _SAID // 2
        lines = [
            f"{runtime} {self.fault.kind} {self.place}:",
            said if len(said) <= _SAID else f"{said[:half]} ... {said[-half:]}",
            *list(dict.fromkeys(self.obstacles))[:_LISTED],
        ]
        if self.blame and has_open_sizes(self.blame.setting.model):
            lines.append("Its sizes are open. Many runtimes need them fixed, with --shape.")
        decided = (walk.inputs(n)[0] if is_if(n) else n.outputs[0] for n in self.nodes if n.outputs)
        lines += (
            f"It is decided at run time{hint}."
            for hint in islice(filter(None, map(switches.advice, decided)), 1)
        )
        return FitError("\n  ".join(lines) + f"\n{ending}", self.blame and self.blame.culprit)


def first_obstacle(error: Error) -> str:
    """The first of the obstacles that a refusal lists."""
    lines = [line.strip() for line in error.args[0].rpartition("of a repair:")[2].splitlines()]
    return re.sub(r" \(\S+ is denied\)$", "", lines[min(1, len(lines) - 1)])


def open_sizes_error(runtime: str, model: ir.Model) -> FitError:
    """The error for a runtime that takes no open sizes, with a `--shape` for each such input."""
    flags = (
        f"--shape {x.name}={','.join(str(n) if isinstance(n, int) else '?' for n in x.shape)}"
        for x in fed(model)
        if x.shape and x.shape.is_dynamic()
    )
    return FitError(f"{runtime} takes no open sizes. Give a number for each ? in {' '.join(flags)}")
