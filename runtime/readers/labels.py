"""Labels as words or numbers, and the classes that they stand for."""

import math
import unicodedata
from array import array
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error, some


class Labels:
    """Case and the spelling of a number make no difference."""

    def __init__(self) -> None:
        self.codes = array("q")
        """For each row, the place of its label in `names`."""
        self.names: list[str] = []
        self._places: list[str] = []
        self._known: dict[str | float, int] = {}

    @classmethod
    def of(cls, words: NDArray[Any]) -> Self:
        labels = cls()
        for place, word in enumerate(words.flat):
            labels.add(str(word), f"element {place} of 'target'")
        return labels

    def add(self, label: str, place: str) -> None:
        code = self._known.setdefault(key := _key(label), len(self.names))
        if code == len(self.names):
            is_whole = isinstance(key, float) and key.is_integer()
            self.names.append(str(int(key)) if is_whole else label)
            self._places.append(place)
        self.codes.append(code)

    @property
    def are_measures(self) -> bool:
        numbers = [key for key in self._known if isinstance(key, float)]
        return len(numbers) == len(self.names) and not all(map(float.is_integer, numbers))

    @property
    def are_numbers(self) -> bool:
        return all(isinstance(key, float) for key in self._known)

    @property
    def are_shares(self) -> bool:
        return all(isinstance(key, float) and 0 <= key <= 1 for key in self._known)

    def classes(self, count: int | None) -> list[str]:
        """For a head of `count` classes, or of as many as there are."""
        if count is not None and self._known.keys() <= set(range(count)):
            return list(map(str, range(count)))
        if len(self.names) < 2 or count not in (None, len(self.names)):
            wanted = "a classifier needs two or more" if count is None else f"--head is {count}"
            raise Error(f"it has {len(self.names)} classes, {some(self.names)}, but {wanted}.")
        return sorted(self.names, key=lambda name: (isinstance(_key(name), str), _key(name)))

    def numbered(self, classes: Sequence[str], count: int | None) -> NDArray[Any]:
        """Each row's class. Where no class has a number for a name, a number is a class's place."""
        places = {_key(name): place for place, name in enumerate(classes)}
        are_places = not any(isinstance(key, float) for key in places.keys() & self._known.keys())
        limit, found = count or len(classes) or math.inf, []
        for key, code in self._known.items():
            if are_places and isinstance(key, float) and key.is_integer() and 0 <= key < limit:
                found.append(int(key))
            elif key in places:
                found.append(places[key])
            else:
                known = some(classes, 4) or (f"0 to {count - 1}" if count else "numbered")
                raise Error(
                    f"{self._places[code]}: the label {self.names[code]!r} is none of the model's "
                    f"classes, which are {known}. `--head auto` takes those of the training data."
                )
        return np.array(found, np.int64)[self.codes]

    def refuse(self, are_wrong: NDArray[Any], rule: str) -> None:
        if are_wrong.any():
            code = self.codes[int(are_wrong.argmax())]
            raise Error(f"{self._places[code]}: its label is {self.names[code]}, but {rule}.")

    def values(self) -> NDArray[Any]:
        for key, code in self._known.items():
            if isinstance(key, str):
                raise Error(
                    f"{self._places[code]}: this loss needs a number, not {self.names[code]!r}. "
                    "For classes, use --loss cross-entropy."
                )
        return np.array(list(self._known))[self.codes]


def _key(label: str) -> str | float:
    label = unicodedata.normalize("NFKC", label)  # macOS keeps the accents of a name apart
    try:
        number = float(label)
    except ValueError:
        number = math.nan
    return number if math.isfinite(number) and "_" not in label else label.casefold()
