"""What users say about the effects of their ops, in a config file or through `register_effects`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from acdc.ir import ops
from acdc.ir.errors import Error, did_you_mean
from acdc.ir.schemas import OpKey


@dataclass(frozen=True)
class Declaration:
    """An op's declared effects. A resource is `input:N` (a handle), `attribute:NAME`, or a name."""

    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    pure: bool = False
    ordered: bool = True
    collective: bool | str = False
    """True for a blocking collective, or the resource that is its scope."""

    @classmethod
    def parse(cls, op: str, entries: object) -> Self:
        if not isinstance(entries, Mapping):
            raise Error(f'the effects of {op!r} must be a table, as in writes = ["input:0"].')
        values: dict[str, Any] = {}
        known = [field.name for field in fields(cls)]
        for key, value in entries.items():
            where = f"{key!r} in the effects of {op!r}"
            if key not in known:
                hint = did_you_mean(key, known) or f" The keys are {', '.join(known)}."
                raise Error(f"unknown key {where}.{hint}")
            if key in ("reads", "writes"):
                listed = value if isinstance(value, list | tuple) else [value]
                values[key] = tuple(_resource(item, where) for item in listed)
            elif isinstance(value, bool):
                values[key] = value
            elif key == "collective":
                values[key] = _resource(value, where)
            else:
                raise Error(f"{where} must be true or false, not {value!r}.")
        declaration = cls(**values)
        if declaration.pure and (declaration.reads or declaration.writes or declaration.collective):
            raise Error(f"{op!r} is declared pure, and with effects too. Keep one of the two.")
        return declaration

    def to_json(self) -> dict[str, Any]:
        defaults = asdict(Declaration())
        return {key: value for key, value in asdict(self).items() if value != defaults[key]}


def _resource(text: object, where: str) -> str:
    if isinstance(text, str) and text:
        kind, colon, rest = (part.strip() for part in text.partition(":"))
        if not colon:
            return text
        if (kind == "input" and rest.isdecimal()) or (kind == "attribute" and rest):
            return f"{kind}:{rest}"
    raise Error(
        f'{where} holds {text!r}. Write "input:0", "attribute:NAME" or a name with no colon.'
    )


_REGISTERED: dict[str, Declaration] = {}

_COLLECTIVE = Declaration(collective=True)
_BUILT_IN = {
    "acdc::AllReduce": _COLLECTIVE,
    "com.microsoft::AllGather": _COLLECTIVE,
    "com.microsoft::AllReduce": _COLLECTIVE,
    "com.microsoft::AllToAll": _COLLECTIVE,
    "com.microsoft::Distributed*": _COLLECTIVE,
    "com.microsoft::Nccl*": _COLLECTIVE,
    "com.microsoft::ShardedMoE": _COLLECTIVE,
    "com.microsoft::Send": Declaration(),
    "com.microsoft::Recv": Declaration(ordered=False),
}


def register_effects(op: str, **effects: Any) -> None:
    """Declare an op's effects with the keys of the config file: `writes=["input:0"]`."""
    declaration = Declaration.parse(op, effects)
    if _REGISTERED.setdefault(op, declaration) != declaration:
        raise Error(f"other effects are already registered for {op!r}.")


@dataclass(frozen=True)
class Declarations:
    """All that is declared for one rewrite. Each table maps op patterns to declarations."""

    configured: Mapping[str, Declaration]
    remembered: Mapping[str, Declaration]
    """The declarations that an earlier rewrite stored in this model."""
    unordered: tuple[str, ...] = ()

    def of(self, key: OpKey) -> Declaration | None:
        for table in (self.configured, dict(_REGISTERED), self.remembered, _BUILT_IN):
            if matching := [pattern for pattern in table if ops.matches(pattern, key)]:
                found = table[max(matching, key=_specificity)]
                return replace(found, ordered=False) if self.lists(key) else found
        return None

    def lists(self, key: OpKey) -> bool:
        """Whether the user put an op on the ordering denylist."""
        return ops.matches_any(self.unordered, key)


def _specificity(pattern: str) -> tuple[bool, int]:
    return not any(wildcard in pattern for wildcard in "*?["), len(pattern)
