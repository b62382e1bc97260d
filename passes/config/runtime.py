"""The table [runtime] of a target's file: which runtime it describes, and what that runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from acdc.ir.errors import Error
from acdc.passes import targets
from acdc.passes.config import forms
from acdc.passes.config.keys import check_keys, names
from acdc.passes.targets import KernelTable

_TEXTS = ("name", "version", "listed_in", "kernels")


@dataclass(frozen=True)
class Runtime:
    name: str
    version: str = ""
    listed_in: str = ""
    """The makers' list that it was taken from, if it was not measured."""
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    kernels: KernelTable | None = None
    """For a provider of onnxruntime, which can list them."""

    @classmethod
    def read(cls, table: Mapping[str, Any], folder: Path) -> Self:
        check_keys(table, (*_TEXTS, "allow", "deny"), "in [runtime]")
        for key in (key for key in _TEXTS if key in table or key == "name"):
            if not isinstance(table.get(key), str):
                raise Error(f"[runtime] needs {key!r} as text, in quotes.")
        allow, deny = (names(table.get(k, []), f"{k!r} in [runtime]") for k in ("allow", "deny"))
        name, version, listed_in, file = (table.get(key, "") for key in _TEXTS)
        kernels = targets.table(folder / file) if file else None
        denied = tuple(str(forms.parse(entry)) for entry in deny)
        return cls(name, version, listed_in, allow, denied, kernels)

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()

    @property
    def caveat(self) -> str:
        return self.listed_in and f" (not measured: {self.name} is judged by {self.listed_in})"
