"""The elements of made-up inputs, which are to be like real ones."""

from enum import Enum, IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from acdc.runtime.judge.roles import Kind, Role

Array = NDArray[Any]

_SMOOTH_FROM = 16
"""The length from which neighbours along an axis are alike, as in an image or a sound."""
_FEW = 16
_EXTREME = 1000
_SHARE_OF_CONSTANTS = 0.15


class Style(Enum):
    ORDINARY = "ordinary values"
    UNIT = "values from 0 to 1"
    LARGE = "large values"
    FAINT = "faint values"
    SILENT = "zeros"


class Caution(IntEnum):
    """How tame the data must be for a model to run and to give numbers. Each includes the last."""

    NONE = 0
    POSITIVE = 1
    """Floats are positive, for Log and Sqrt."""
    BINARY = 2
    """Integers are 0 or 1, and masks hide nothing."""
    ONES = 3


class Drawing(NamedTuple):
    style: Style
    caution: Caution
    is_narrowed: bool
    """Whether values keep to their kind's usual range, since float16 has little room."""
    length: int
    """The length of the sequences that inputs of lengths refer to."""
    past: int
    """How many positions a cache holds."""
    random: np.random.Generator

    def elements(self, role: Role, shape: list[int], dtype: np.dtype[Any]) -> Array:
        if dtype.kind == "O":
            words = [word for word in role.constants if isinstance(word, str)] or ["a", "b", "c d"]
            return np.array(self.random.choice(words, shape), object)
        if role.kind == Kind.MASK:
            numbers = self._mask(shape)
        elif dtype.kind == "b":
            numbers = self.random.integers(self.caution == Caution.ONES, 2, shape)
        elif dtype.kind not in "iu":
            numbers = self._floats(role, shape)
        elif self.caution >= Caution.BINARY:
            numbers = self.random.integers(self.caution == Caution.ONES, 2, shape)
        else:
            numbers = np.clip(self._integers(role, shape), np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(numbers).astype(dtype)

    def _mask(self, shape: list[int]) -> Array:
        """A mask that pads each row to another length, and in the unit style one row not at all."""
        if self.caution >= Caution.BINARY:
            return np.ones(shape)
        *rows, length = shape
        shares = self.random.permutation(np.linspace(0.8, 0.3, int(np.prod(rows))))
        if self.style == Style.UNIT:
            shares[:1] = 1
        return np.asarray(np.arange(length) < np.maximum(shares * length // 1, 1).reshape(*rows, 1))

    def _floats(self, role: Role, shape: list[int]) -> Array:
        if role.sets_a_size and np.prod(shape) <= _FEW:
            return self.random.uniform(0.5, 1.5, shape)
        style, x = self.style, self._texture(shape)
        if style == Style.UNIT or (style == Style.LARGE and role.kind == Kind.PIXELS):
            x = (1 + np.tanh(2 * x)) / 2
        if self.caution >= Caution.POSITIVE:
            x = 0.1 + 0.8 * np.tanh(np.abs(x))
        large, faint = (1, 1 / 16) if self.is_narrowed else (_EXTREME, 1 / _EXTREME)
        large = 1 if role.sets_a_size else 255 if role.kind == Kind.PIXELS else large
        factors = {Style.LARGE: large, Style.FAINT: faint, Style.SILENT: 0}
        return x * factors.get(style, 1) + 0.0  # no zero is negative

    def _texture(self, shape: list[int]) -> Array:
        """Noise of variance 1 with detail at every scale. To white noise, a detector is blind."""
        is_smooth = [n >= _SMOOTH_FROM and (a > 0 or len(shape) == 1) for a, n in enumerate(shape)]
        longest = max((n for n, smooth in zip(shape, is_smooth, strict=True) if smooth), default=2)
        blocks = [2**octave for octave in range(min(longest.bit_length() - 1, 7))]
        total = np.zeros(shape, np.float32)
        for block in blocks:
            sides = [block if smooth else 1 for smooth in is_smooth]
            coarse = [-(-n // side) for n, side in zip(shape, sides, strict=True)]
            places = (np.arange(n) // side for n, side in zip(shape, sides, strict=True))
            total += np.asarray(self.random.standard_normal(coarse, np.float32))[np.ix_(*places)]
        return np.asarray(total / np.sqrt(len(blocks)))

    def _integers(self, role: Role, shape: list[int]) -> Array:
        random = self.random
        match role.kind:
            case Kind.POSITIONS:
                return np.broadcast_to(np.arange(shape[-1]) + self.past, shape)
            case Kind.LENGTHS:
                return np.asarray(np.ceil(np.linspace(1, 0.3, shape[0]) * self.length))
            case Kind.PIXELS:
                scale = 1 if self.style == Style.LARGE else 255
                return np.asarray(self._floats(role, shape) * scale // 1)
        known = [c for c in role.constants if not isinstance(c, str) and abs(c) < 2**31]
        if role.kind == Kind.IDS:
            numbers = np.asarray(random.integers(0, role.rows, shape))
            known = [c for c in known if 0 <= c < role.rows]
        elif role.sets_a_size:
            return np.asarray(random.integers(1, 4, shape))
        else:
            top = _EXTREME if self.style == Style.LARGE and not self.is_narrowed else 10
            is_signed = self.style == Style.LARGE and self.caution == Caution.NONE
            numbers = np.asarray(random.integers(-top if is_signed else 1, top, shape))
            numbers *= self.style != Style.SILENT
        if known:
            is_category = role.kind != Kind.IDS and (len(known) > 2 or numbers.size == 1)
            is_chosen = random.random(shape) < (1 if is_category else _SHARE_OF_CONSTANTS)
            numbers = np.where(is_chosen, random.choice(known, shape), numbers)
        if role.kind == Kind.IDS and numbers.size > 3:  # early, where no padding hides them
            numbers.flat[:2] = role.rows - 1, 0
        return numbers
