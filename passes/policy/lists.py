"""Which ops a model may hold, by name alone."""

from dataclasses import dataclass
from typing import Self

from acdc.ir import ops
from acdc.ir.schemas import ACDC, OpKey
from acdc.passes.config.options import Options


@dataclass(frozen=True)
class Policy:
    deny: tuple[str, ...]
    allow_lists: tuple[tuple[str, ...], ...]
    """An op must be on each."""

    @classmethod
    def of(cls, options: Options) -> Self:
        return cls(options.deny, tuple(filter(None, (options.allow, *options.allow_lists))))

    @property
    def is_empty(self) -> bool:
        return not self.deny and not self.allow_lists

    def denies(self, key: OpKey) -> bool:
        return self.objection(key) is not None

    def objection(self, key: OpKey) -> str | None:
        for pattern in self.deny:
            if ops.matches(pattern, key):
                by = "" if pattern == ops.spell(key) else f" by {pattern!r}"
                return f"{ops.spell(key)} is denied{by}"
        # acdc's own ops never reach the result; what they are lowered to is judged then.
        if key[0] != ACDC and not all(ops.matches_any(one, key) for one in self.allow_lists):
            return f"{ops.spell(key)} is not on the allow list"
        return None
