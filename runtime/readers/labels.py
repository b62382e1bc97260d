"""Labels as words or numbers, and the classes that they stand for."""

import math
import re
import unicodedata
from array import array
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error, some

_Key = str | float
_TRUTHS: dict[_Key, int] = {"false": 0, "true": 1}
_SYNONYMS: dict[_Key, _Key] = {**_TRUTHS, 0: "false", 1: "true"}
_WHOLE, _PADDED = re.compile(r"([+-]?\d+)(\.0*)?"), re.compile(r"0\d+")
_NAMELESS = re.compile(r"(LABEL_)?\d+")


class Labels:
    """The labels of all rows. Case and a number's notation are ignored, but not leading zeros."""

    def __init__(self) -> None:
        self.codes = array("q")
        """For each row, the place of its label in `names`."""
        self.names: list[str] = []
        self._keys: list[_Key] = []
        self._places: list[str] = []
        self._known: dict[_Key, int] = {}
        self._declared: Sequence[str] = ()

    @classmethod
    def of(cls, words: NDArray[Any]) -> Self:
        labels = cls()
        for place, word in enumerate(words.flat):
            labels.add(str(word), f"element {place} of 'target'")
        return labels

    def declare(self, names: Sequence[str]) -> None:
        """Records the names that a file gives to the labels 0, 1 and so on."""
        if names and self._declared and names != self._declared:
            raise Error(
                f"its classes are {some(names)}, and an earlier file's {some(self._declared)}. "
                "Give all files the same ones, in one order."
            )
        self._declared = names or self._declared

    def add(self, label: str, place: str) -> None:
        if (key := _key(label)) not in self._known:
            self._known[key] = self._known.get(_SYNONYMS.get(key, key), len(self.names))
            if self._known[key] == len(self.names):
                self.names.append(str(int(key)) if _is_whole(key) else label)
                self._keys.append(key)
                self._places.append(place)
            for truth in _TRUTHS.keys() & self._known.keys() if self._mixes_truths else ():
                code = self._known[truth]
                self._keys[code], self.names[code] = _TRUTHS[truth], str(_TRUTHS[truth])
        self.codes.append(self._known[key])

    def identity(self) -> bytes:
        """The bytes that go into a checkpoint's digest of the data. Leading zeros are dropped."""
        names = [str(_number(n)) if _is_padded(_key(n)) else n for n in self.names]
        return ascii(names).encode() + self.codes.tobytes()

    @property
    def are_measures(self) -> bool:
        return self.are_numbers and not all(map(_is_whole, self._numbers))

    @property
    def are_numbers(self) -> bool:
        return None not in self._numbers

    @property
    def are_shares(self) -> bool:
        return all(number is not None and 0 <= number <= 1 for number in self._numbers)

    def classes(self, count: int | None) -> list[str]:
        """The class names for a head of `count` classes, or of as many as there are if None."""
        names = sorted(self.names, key=_order)
        if self._declared:
            known = set(map(_key, self._declared))
            others = (name for name in map(self._meant, names) if _key(name) not in known)
            names = [*self._declared, *others]
        if len(names) > 1 and count in (None, len(names)):
            return names
        numbers = set(self._numbers)
        if count is not None and len(numbers) == len(self.names) and numbers <= set(range(count)):
            return list(map(str, range(count)))
        wanted = "a classifier needs two or more" if count is None else f"--head is {count}"
        raise Error(f"it has {len(names)} classes, {some(names)}, but {wanted}.")

    def numbered(self, classes: Sequence[str], count: int | None) -> NDArray[Any]:
        """Each row's class index. A number is taken as an index, unless it names a class."""
        places = {_key(name): place for place, name in enumerate(classes)}
        by_number = {
            number: place
            for key, place in places.items()
            if (number := _number(key)) is not None and (key not in _TRUTHS or self._mixes_truths)
        }
        is_in_order = bool(self._declared) and _are_in_order(self._declared, classes)
        names = self.names if is_in_order else list(map(self._meant, self.names))
        are_places = not by_number.keys() & self._numbers and not self._declared
        limit, found = count or len(classes) or math.inf, []
        for name, where in zip(names, self._places, strict=True):
            number = _number(key := _key(name))
            is_place = number is not None and _is_whole(number) and 0 <= number < limit
            is_place &= key not in _TRUTHS or limit in (2, math.inf)
            if is_place and (is_in_order or (are_places and key not in places)):
                found.append(number)
            elif key in places or number in by_number:
                found.append(places.get(key, by_number.get(number or 0)))
            else:
                known = some(classes, 4) or (f"0 to {count - 1}" if count else "numbered")
                raise Error(
                    f"{where}: the label {name!r} is none of the model's classes, which are "
                    f"{known}. `--head auto` takes those of the training data."
                )
        return np.array(found, np.int64)[self.codes]

    def refuse(self, are_wrong: NDArray[Any], rule: str) -> None:
        if are_wrong.any():
            code = self.codes[int(are_wrong.argmax())]
            raise Error(f"{self._places[code]}: its label is {self.names[code]}, but {rule}.")

    def values(self) -> NDArray[Any]:
        if None in (numbers := self._numbers):
            code = numbers.index(None)
            raise Error(
                f"{self._places[code]}: this loss needs a number, not {self.names[code]!r}. "
                "For classes, use --loss cross-entropy."
            )
        return np.array(numbers, np.float64)[self.codes]

    @property
    def _numbers(self) -> list[float | None]:
        return list(map(_number, self._keys))

    @property
    def _mixes_truths(self) -> bool:
        """Whether true or false occur beside 0 or 1, and so stand for those."""
        known = self._known
        return (0 in known or 1 in known) and ("false" in known or "true" in known)

    def _meant(self, name: str) -> str:
        is_declared = self._declared and name.isdecimal() and int(name) < len(self._declared)
        return self._declared[int(name)] if is_declared else name


def _are_in_order(declared: Sequence[str], classes: Sequence[str]) -> bool:
    """Whether a file's classes are the model's, place by place, though perhaps by other names."""
    ours, theirs = ([name.casefold() for name in names] for names in (declared, classes))
    if set(ours) <= set(theirs):
        return ours == theirs
    if all(map(_NAMELESS.fullmatch, classes)):
        return True
    alike = ([p for p, b in enumerate(theirs) if a.startswith(b) or b.startswith(a)] for a in ours)
    return len(ours) == len(theirs) and all(p in at or not at for p, at in enumerate(alike))


def _key(label: str) -> _Key:
    label = unicodedata.normalize("NFKC", label)  # macOS keeps the accents of a name apart
    try:
        number = float(label)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or "_" in label or _PADDED.fullmatch(label):
        return label.casefold()
    return int(whole[1]) if (whole := _WHOLE.fullmatch(label)) else number  # a float rounds an id


def _number(key: _Key) -> float | None:
    if not isinstance(key, str):
        return key
    return int(key) if _is_padded(key) else _TRUTHS.get(key)


def _is_padded(key: _Key) -> bool:
    return isinstance(key, str) and bool(_PADDED.fullmatch(key)) and math.isfinite(float(key))


def _is_whole(key: _Key | None) -> bool:
    return isinstance(key, int | float) and key == int(key)


def _order(name: str) -> tuple[bool, float, str]:
    """A sort key: numbers by their size, and then words."""
    number = None if (key := _key(name)) in _TRUTHS else _number(key)
    return number is None, number or 0, str(key)
