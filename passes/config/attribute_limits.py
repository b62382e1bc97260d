"""A limit on the value of an op's attribute."""

import struct
from dataclasses import dataclass

Scalar = int | float | str


@dataclass(frozen=True)
class AttributeLimit:
    op: str
    attribute: str
    min: float | None = None
    max: float | None = None
    values: tuple[Scalar | tuple[Scalar, ...], ...] = ()

    def breach(self, value: object) -> str | None:
        """Says what is required if `value` breaks the limit. A list may pass item by item."""
        items = tuple(map(_as_stored, value if isinstance(value, list | tuple) else [value]))
        allowed = [_as_stored(choice) for choice in self.values]
        if allowed and items not in allowed and not all(item in allowed for item in items):
            choices = (list(one) if isinstance(one, tuple) else one for one in self.values)
            return " or ".join(map(repr, choices))
        numbers = [item if isinstance(item, int | float) else float("nan") for item in items]
        if self.min is not None and not all(n >= _single(self.min) for n in numbers):
            return f"at least {self.min}"
        if self.max is not None and not all(n <= _single(self.max) for n in numbers):
            return f"at most {self.max}"
        return None


def _as_stored(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_as_stored, value))
    return _single(value) if isinstance(value, float) else value


def _single(number: float) -> float:
    """Rounds a float to 32 bits, as an attribute is stored, so that a limit of 0.1 matches."""
    return number if isinstance(number, int) else struct.unpack("f", struct.pack("f", number))[0]
