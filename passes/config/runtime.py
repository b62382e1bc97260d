"""The table [runtime] of a target's file: which runtime it describes, and what that runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from acdc.ir.errors import Error
from acdc.passes import targets
from acdc.passes.config import forms
from acdc.passes.config.values import check_keys, names
from acdc.passes.targets import KernelTable

_TEXTS = ("name", "version", "listed_in", "kernels")
_LISTS = ("allow", "deny", "avoid")
_SWITCHES = ("provider", "float16")


@dataclass(frozen=True)
class Runtime:
    name: str
    version: str = ""
    listed_in: str = ""
    """The makers' list that it was taken from, if it was not measured."""
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    kernels: KernelTable | None = None
    """The runtime's kernels, if it is a provider of onnxruntime, which can list them."""
    avoid: tuple[str, ...] = ()
    """The forms that it runs right, but hands to the CPU."""
    provider: bool = False
    """Whether it gets a model only after onnxruntime's basic optimizer has run."""
    float16: bool = False
    """Whether it computes all floats in 16 bits."""

    @classmethod
    def read(cls, table: Mapping[str, Any], folder: Path) -> Self:
        check_keys(table, (*_TEXTS, *_LISTS, *_SWITCHES), "in [runtime]")
        for key in (key for key in _TEXTS if key in table or key == "name"):
            if not isinstance(table.get(key), str):
                raise Error(f"[runtime] needs {key!r} as text, in quotes.")
        switches = {key: table.get(key, False) for key in _SWITCHES}
        for key in (key for key, value in switches.items() if not isinstance(value, bool)):
            raise Error(f"[runtime] needs {key!r} as true or false, without quotes.")
        allow, *lists = (names(table.get(key, []), f"{key!r} in [runtime]") for key in _LISTS)
        name, version, listed_in, file = (table.get(key, "") for key in _TEXTS)
        kernels = targets.table(folder / file) if file else None
        deny, avoid = (tuple(str(forms.parse(entry)) for entry in one) for one in lists)
        return cls(name, version, listed_in, allow, deny, kernels, avoid, **switches)

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()

    @property
    def caveat(self) -> str:
        return self.listed_in and f" (not measured: {self.name} is judged by {self.listed_in})"
