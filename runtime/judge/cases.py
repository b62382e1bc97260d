"""Chooses the inputs on which a model is judged."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice, product
from typing import Any

import numpy as np

from acdc.ir.errors import RunError
from acdc.ir.shapes import Shapes
from acdc.runtime.judge import branches
from acdc.runtime.judge.interpreter import Branch
from acdc.runtime.judge.made_up import Caution, Style
from acdc.runtime.judge.real_data import RealData
from acdc.runtime.judge.recipes import LENGTHS, Maker, Recipe
from acdc.runtime.judge.reference import Arrays, Case, Reference

_WORK = 1 << 30
"""What one long case may take, as `Interpreter.work` counts: about a second."""
_WORK_ON_DATA = 16 * _WORK
_ELEMENTS = 1 << 19
"""The most that the inputs of a long case hold."""
_TRIES = 48
_NAMED = 3
_GROWTH = 10


class Cases:
    """Yields real data, or else made-up data of many kinds. What is `given` is in each case.

    A case is left out if the reference fails on it, or if it makes a finite output infinite.
    """

    def __init__(
        self,
        reference: Reference,
        given: Arrays,
        data: RealData | None = None,
        is_narrowed: bool = False,
        grows: bool = True,
    ) -> None:
        self._reference, self._given, self._data, self._grows = reference, given, data, grows
        self._shapes = Shapes(reference.model)
        self._maker = Maker(self._shapes, is_narrowed)
        self._is_narrowed, self._largest = is_narrowed, 0.0
        self._tried: set[bytes] = set()
        self._failure: RunError | None = None
        self._reached: set[Branch] = set()
        self._taken: dict[Branch, Recipe] = {}
        """How ordinary data reached a branch. Zeros, for one, would hide most faults in it."""
        self._recipe, self._longest = Recipe(), 0
        self._count = self._rows = 0

    def __iter__(self) -> Iterator[Case]:
        """Yields each case, and raises an Error if the reference runs on nothing."""
        for case in self._made_up() if self._data is None else self._real(self._data):
            self._count += 1
            self._reached |= case.branches
            made = (x for name, x in case.inputs.items() if name not in self._given)
            self._largest = max(self._largest, _peak(made))
            yield case

    def following(self, case: Case, state: Arrays, step: int) -> Case | None:
        """The next step, if the reference can take it: a state may outgrow the other inputs."""
        sized = replace(self._recipe, seed=step)
        given = self._given if self._data is None else case.inputs
        label = f"step {step} on {case.label}"
        return self._attempt(sized, {**given, **state}, label, is_new=False)

    @property
    def summary(self) -> str:
        """Describes the inputs so far."""
        if self._data is not None:
            return self._data.summary(self._rows)
        if self._maker.roles.keys() <= self._given.keys():
            return "the given inputs"
        return f"{self._count} made-up input{'s' * (self._count != 1)}"

    def advice(self, case: Case) -> list[str]:
        """The advice for a model that failed on this case."""
        is_real = self._data is not None or self._maker.roles.keys() <= self._given.keys()
        if is_real or case.is_ordinary:
            return []
        return ["If the model never gets such inputs, give real ones with --data."]

    def notes(self) -> Iterator[str]:
        """Yields notes on what the cases so far could not show."""
        yield from self._data.warnings if self._data else ()
        if left := branches.untaken(self._shapes, self._reached):
            rest = f", nor {len(left) - _NAMED} more" * (len(left) > _NAMED)
            named = ", nor ".join(map(branches.describe, left[:_NAMED]))
            yield f"No input reached {named}{rest}. Give --data or --input that does."
        if self._is_narrowed and self._largest and self._data is None:
            yield (
                f"Made-up inputs went up to {self._largest:.3g}. Larger ones may overflow in 16 "
                "bits, so give real ones with --data."
            )
        if self._recipe.caution >= Caution.BINARY:
            yield "The original ran only with made-up integers of 0 and 1. Give --data."

    def _real(self, data: RealData) -> Iterator[Case]:
        work = 0
        for rows, batch in data.batches(self._reference.model):
            given, label = {**batch, **self._given}, data.label(rows)
            self._tried.clear()
            self._recipe, case = self._first(given, label)
            self._rows += len(set(rows))
            yield case
            if (work := work + case.work) > _WORK_ON_DATA:
                return

    def _made_up(self) -> Iterator[Case]:
        given = self._given
        is_whole = self._maker.roles.keys() <= given.keys()
        self._recipe, first = self._first(given, "the given inputs" if is_whole else None)
        yield first
        interpreter = self._reference.interpreter
        limit = max(4 * first.work, 6 * _WORK)  # on silence, a loop may never end

        def usable(recipes: Iterable[Recipe]) -> Iterator[Case]:
            for recipe in recipes:
                interpreter.work_limit = limit
                case = self._attempt(recipe, given)
                interpreter.work_limit = math.inf
                if case is not None and self._is_fair(case, first):
                    new = case.branches - self._taken.keys() if case.is_ordinary else ()
                    self._taken |= dict.fromkeys(new, recipe)
                    yield case

        for variants in self._styles(self._recipe, first):
            yield from islice(usable(variants), 1)
        groups = islice(self._maker.untied(), _TRIES // 4)
        yield from islice(usable(replace(self._recipe, longer=g) for g in groups), 2)
        if self._grows:
            yield from self._long(first, lambda recipe: next(usable([recipe]), None))
        free, seen = self._maker.roles.keys() - given.keys(), set[Branch]()
        while left := [b for b in branches.untaken(self._shapes, self._taken) if b not in seen]:
            seen.add(branch := left[0])
            before = self._taken[branch._replace(is_then=not branch.is_then)]
            steered = branches.steering(branch, before, self._shapes, free, 2 * self._longest)
            recipes = (v for one in steered for v in _other_sizes(one) if self._is_small(v))
            tries = min(_TRIES, 2 + 4 * _WORK // (first.work + 1)) if len(seen) < _TRIES else 0
            known = len(self._taken)
            for case in usable(islice(recipes, tries)):
                if len(self._taken) > known:
                    known = len(self._taken)
                    yield case
                if branch in case.branches:
                    break
            # An input that switches between two networks needs all styles in each.
            is_switched = branch in self._taken and self._taken[branch].steered != before.steered
            for variants in self._styles(self._taken[branch], first) if is_switched else ():
                yield from islice(usable(variants), 1)

    def _is_fair(self, case: Case, first: Case) -> bool:
        """Whether a case is fit to judge by: its outputs are as finite, and would fit float16."""
        if self._is_narrowed and not case.is_ordinary:
            usual = _peak(first.expected.values())
            if _peak(case.expected.values()) > _GROWTH * usual:
                return False
        return _irregularity(case) <= _irregularity(first)

    def _first(self, given: Arrays, label: str | None) -> tuple[Recipe, Case]:
        """The smallest sizes that run, and the least caution with which outputs are finite."""
        self._failure = None
        for caution in Caution:
            if (found := self._smallest(Recipe(caution=caution), given, label)) is not None:
                break
        else:
            assert self._failure is not None
            raise self._failure
        for caution in Caution:
            if caution > found[0].caution and _irregularity(found[1]):
                case = self._attempt(recipe := replace(found[0], caution=caution), given, label)
                if case is not None and _irregularity(case) < _irregularity(found[1]):
                    found = recipe, case
        self._taken |= dict.fromkeys(found[1].branches, found[0])
        self._longest = found[0].length
        return found

    def _smallest(
        self, recipe: Recipe, given: Arrays, label: str | None
    ) -> tuple[Recipe, Case] | None:
        interpreter, work = self._reference.interpreter, 0
        for length in (*LENGTHS, 1):
            for batch, are_distinct, has_past in product((3, 1), (True, False), (True, False)):
                sized = replace(
                    recipe, batch=batch, length=length, are_distinct=are_distinct, has_past=has_past
                )
                # Attention's memory grows with the square, also in a run that fails in the end.
                if length <= LENGTHS[0] or (16 * work < _WORK and self._is_small(sized, given)):
                    if (case := self._attempt(sized, given, label)) is not None:
                        return sized, case
                    work = interpreter.work if length > LENGTHS[2] else 0
        return None

    def _styles(self, base: Recipe, first: Case) -> Iterator[list[Recipe]]:
        """For each style, the recipes to try in turn."""
        made = (x for name, x in first.inputs.items() if name not in self._given)
        longer = next((n for n in LENGTHS if n > base.length and self._grows), base.length)
        unit = replace(base, style=Style.UNIT, batch=1, seed=1)
        sizes = [replace(unit, length=longer), unit, replace(unit, batch=base.batch)]
        yield list(filter(self._is_small, sizes[:1])) + sizes[1:]
        if any(x.dtype.kind not in "bO" for x in made):
            for seed, style in enumerate((Style.LARGE, Style.FAINT, Style.SILENT), 2):
                styled = replace(base, style=style, seed=seed)
                sizes = [replace(styled, batch=min(base.batch, 2 if seed == 2 else 1)), styled]
                positive = max(base.caution, Caution.POSITIVE)
                yield [*sizes, replace(styled, caution=positive)]

    def _long(self, first: Case, run: Callable[[Recipe], Case | None]) -> Iterator[Case]:
        """Yields the largest case that the reference takes, and that is likely affordable."""
        base, has_lengths = self._recipe, self._maker.has_lengths
        last, size = None, base.length if has_lengths else base.batch
        sizes = self._maker.shapes(replace(base, batch=min(base.batch, 2)), self._given)
        for length in (n for n in LENGTHS if n > size):
            recipe = replace(base, batch=length, seed=length)
            if has_lengths:
                recipe = replace(base, length=length, batch=min(base.batch, 2), seed=length)
            work = (last or first).work
            growth = (work - first.work if last else work // 4) * (length / size) ** 1.5
            is_longer = self._maker.shapes(recipe, self._given) != sizes
            if growth > 2 * _WORK or not (is_longer and self._is_small(recipe)):
                break
            if (case := run(recipe)) is None:
                break
            last, size = case, length
        self._longest = size
        if last is not None:
            yield last

    def _is_small(self, recipe: Recipe, given: Arrays | None = None) -> bool:
        shapes = self._maker.shapes(recipe, self._given if given is None else given)
        return sum(map(math.prod, shapes.values())) <= _ELEMENTS

    def _attempt(
        self, recipe: Recipe, given: Arrays, label: str | None = None, is_new: bool = True
    ) -> Case | None:
        """The case for a recipe, or None if the reference fails or has had these inputs."""
        inputs = self._maker.inputs(recipe, given)
        made = {name: x for name, x in inputs.items() if name not in given}
        if is_new and (digest := _digest(made)) in self._tried:
            return None
        if is_new:
            self._tried.add(digest)
        try:
            case = self._reference.case(inputs, label or _label(recipe, made))
        except RunError as error:
            self._failure = self._failure or error
            return None
        case.is_declared = not recipe.longer
        case.is_ordinary = recipe.style in (Style.ORDINARY, Style.UNIT) and self._data is None
        return case


def _other_sizes(recipe: Recipe) -> Iterator[Recipe]:
    """Yields a recipe, and again without a cache, which another branch may not read."""
    yield recipe
    if recipe.steered:
        yield replace(recipe, has_past=False)


def _irregularity(case: Case) -> int:
    """2 if an output holds NaN, 1 if it holds an infinity, and else 0."""
    floats = [
        y for y in case.expected.values() if isinstance(y, np.ndarray) and y.dtype.kind == "f"
    ]
    odd = [y for y in floats if not np.isfinite(y).all()]
    return max((1 + bool(np.isnan(y).any()) for y in odd), default=0)


def _peak(contents: Iterable[Any]) -> float:
    floats = (x for x in contents if isinstance(x, np.ndarray) and x.dtype.kind == "f")
    return max((float(np.abs(x).max(initial=0)) for x in floats), default=0)


def _label(recipe: Recipe, made: Mapping[str, Any]) -> str:
    shown = [f"{name} {list(x.shape)}" for name, x in made.items()]
    has_floats = any(x.dtype.kind == "f" for x in made.values())
    style = recipe.style.value if has_floats else "values"
    if recipe.steered:
        return (
            f"made-up inputs with {' and '.join(f'{n} near {c:g}' for n, c, _ in recipe.steered)}"
        )
    return f"made-up {style} in {', '.join(shown[:_NAMED])}"


def _digest(arrays: Mapping[str, Any]) -> bytes:
    digest = hashlib.sha256()
    for x in arrays.values():
        digest.update(repr(x.shape).encode())
        digest.update(repr(x.tolist()).encode() if x.dtype == object else x.tobytes())
    return digest.digest()
