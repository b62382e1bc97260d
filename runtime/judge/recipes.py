"""Whole sets of made-up inputs: the sizes that a model leaves open, and what fills them."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import exporters, limits, walk
from acdc.ir.errors import Error
from acdc.ir.shapes import Shapes
from acdc.ir.shapes.implied import implied_sizes
from acdc.runtime.judge.made_up import Caution, Drawing, Style
from acdc.runtime.judge.roles import Kind, roles_of

LENGTHS = (7, 32, 96, 224, 480, 1120, 4000, 16_000)
"""The lengths to try. Small is quick, but strided layers need room, or a multiple of 32."""
_STRIDE = 32
_COMPANIONS = (Kind.MASK, Kind.POSITIONS)


@dataclass(frozen=True)
class Recipe:
    batch: int = 3
    length: int = LENGTHS[0]
    are_distinct: bool = True
    """Whether sizes of different names differ, which shows an op on the wrong axis."""
    has_past: bool = True
    style: Style = Style.ORDINARY
    caution: Caution = Caution.NONE
    seed: int = 0
    longer: frozenset[tuple[str, int]] = frozenset()
    """The axes of inputs that are longer than others of their name."""
    steered: tuple[tuple[str, float, float], ...] = ()
    """Inputs whose elements all lie between a number, and that plus another."""


class Maker:
    """Makes up the inputs that a model needs."""

    def __init__(self, shapes: Shapes, is_narrowed: bool = False) -> None:
        """Takes `is_narrowed` if the judged model computes in 16 bits, and this one does not."""
        self._declared = {walk.name(value): value for value in shapes.model.graph.inputs}
        self.roles, self._implied = roles_of(shapes), implied_sizes(shapes)
        self._is_narrowed = is_narrowed
        tensors = (v for v in self._declared.values() if isinstance(v.type, ir.TensorType))
        self._sizes = {walk.name(v): list(v.shape) for v in tensors if v.shape is not None}
        self._uses = Counter(
            exporters.size_name(size) for sizes in self._sizes.values() for size in sizes
        )
        self._batch_axes = batch_axes(self._declared[name] for name in self.roles)

    @property
    def has_lengths(self) -> bool:
        """Whether any size but the batch is open."""
        return any(
            _is_open(size) and axis != self._batch_axes.get(name)
            for name in self.roles.keys() & self._sizes.keys()
            for axis, size in enumerate(self._sizes[name])
            if exporters.size_name(size) not in self._implied
        )

    def shapes(self, recipe: Recipe, given: Mapping[str, Any]) -> dict[str, list[int]]:
        """The shapes of the inputs that are not given."""
        known: dict[Hashable, int] = dict(self._implied.items())
        found = {name: list(np.shape(x)) for name, x in given.items() if name in self._sizes}
        for name, shape in found.items():
            for axis, length in enumerate(shape):
                if _is_open(self._sizes[name][axis]):
                    known[self._key(name, axis)] = length
                    if axis == self._batch_axes.get(name):
                        recipe = replace(recipe, batch=length)
        missing = [name for name in self.roles if name not in given]
        for name in missing:
            if name not in self._sizes:
                raise Error(f"acdc cannot make up {name!r}, which is no tensor of declared shape")
        chosen: list[Hashable] = []
        for name in sorted(missing, key=lambda name: self.roles[name].kind == Kind.MASK):
            found[name] = [
                self._size(name, axis, recipe, known, chosen, found)
                + ((name, axis) in recipe.longer)
                for axis in range(len(self._sizes[name]))
            ]
            limits.check_made(f"a made-up {name!r}", found[name], 8)
        return {name: found[name] for name in missing}

    def inputs(self, recipe: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
        """All inputs that the model needs, with those that are given."""
        shapes = self.shapes(recipe, given)
        every = {n: list(x.shape) for n, x in given.items() if isinstance(x, np.ndarray)} | shapes
        random = np.random.default_rng(recipe.seed)
        length = self._tokens(every) or recipe.length
        drawing = Drawing(
            recipe.style, recipe.caution, self._is_narrowed, length, _past(every), random
        )
        made = {
            name: drawing.elements(self.roles[name], shape, self._dtype(name))
            for name, shape in shapes.items()
        }
        for name, start, width in recipe.steered:
            numbers = start + width * random.uniform(0.5, 1, shapes[name])
            with np.errstate(all="ignore"):
                made[name] = np.asarray(numbers).astype(self._dtype(name))
        return made | dict(given)

    def untied(self) -> Iterator[frozenset[tuple[str, int]]]:
        """Yields groups of axes that may differ from others of the same name."""
        places = {
            (name, axis): label
            for name in self.roles
            for axis, size in enumerate(self._sizes.get(name, ()))
            if (label := exporters.size_name(size)) and not exporters.names_cache(name)
        }
        followers = {name for name, role in self.roles.items() if role.kind in _COMPANIONS}
        followers.add(exporters.TOKEN_TYPES)
        for (name, axis), label in places.items():
            alike = {place for place, other in places.items() if other == label}
            own = {p for p in alike if p[0] in followers and self._sizes[p[0]] == self._sizes[name]}
            for group in () if name in followers else ({(name, axis), *own}, {(name, axis)}):
                if group != alike:
                    yield frozenset(group)

    def _size(
        self,
        name: str,
        axis: int,
        recipe: Recipe,
        known: dict[Hashable, int],
        chosen: list[Hashable],
        found: Mapping[str, list[int]],
    ) -> int:
        size, key = self._sizes[name][axis], self._key(name, axis)
        if isinstance(size, int) and size >= 0:
            return size
        if axis == self._batch_axes.get(name):
            return known.setdefault(key, recipe.batch)
        is_own = not (label := exporters.size_name(size)) or self._uses[label] == 1
        if is_own and axis == len(self._sizes[name]) - 1 and exporters.names_decoders_mask(name):
            return (self._tokens(found) or recipe.length) + _past(found)  # it covers the cache too
        if key not in known:
            step = recipe.are_distinct * (_STRIDE if recipe.length >= _STRIDE else 1)
            is_empty = _is_own_cache(name) and not recipe.has_past
            known[key] = 0 if is_empty else recipe.length + step * (len(chosen) % 3)
            chosen.append(key)
        return known[key]

    def _key(self, name: str, axis: int) -> Hashable:
        """A key for an axis. Axes with the same key get the same size."""
        place = None if axis == self._batch_axes.get(name) else (axis, _is_own_cache(name))
        return exporters.size_name(self._sizes[name][axis]) or place

    def _tokens(self, shapes: Mapping[str, list[int]]) -> int | None:
        """The length of the first input that holds sequences."""
        lengths = (
            shapes[name][1]
            for name, role in self.roles.items()
            if len(shapes.get(name, ())) > 1 and role.kind != Kind.MASK
            if not exporters.names_cache(name)
        )
        return next(lengths, None)

    def _dtype(self, name: str) -> np.dtype[Any]:
        return (self._declared[name].dtype or ir.DataType.FLOAT).numpy()


def batch_axes(inputs: Iterable[ir.Value]) -> dict[str, int]:
    """The batch axis of each input. A vector has one only if another input has that batch."""
    sizes = {walk.name(value): list(value.shape) for value in inputs if value.shape is not None}
    named = {
        name: axis
        for name, shape in sizes.items()
        for axis, size in enumerate(shape)
        if exporters.names_batch(size)
    }
    firsts = [shape[0] for shape in sizes.values() if len(shape) > 1 and _is_open(shape[0])]
    # A recurrent state has its layers first.
    seconds = {n: 1 for n, s in sizes.items() if firsts and len(s) == 3 and not _is_open(s[0])}
    seconds = {name: 1 for name in seconds if not exporters.size_name(sizes[name][1])}
    return {name: 0 for name, shape in sizes.items() if len(shape) > 1 or firsts} | seconds | named


def _is_open(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) or size < 0


def _is_own_cache(name: str) -> bool:
    return exporters.names_cache(name) and not exporters.names_encoders_cache(name)


def _past(shapes: Mapping[str, list[int]]) -> int:
    """How many earlier positions a decoder's key-value cache holds."""
    return next((s[-2] for name, s in shapes.items() if _is_own_cache(name) and len(s) > 3), 0)
