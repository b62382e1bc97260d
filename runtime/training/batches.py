"""The batches of an epoch: drawn from rows, or as an iterable gives them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error
from acdc.passes.training.loss_pass import SAMPLE_WEIGHT
from acdc.runtime.objectives.objective import Objective
from acdc.runtime.readers import Examples, arrays
from acdc.runtime.readers.arrays import Arrays
from acdc.runtime.readers.examples import TARGET
from acdc.runtime.readers.request import blamed
from acdc.runtime.readers.spool import Spool
from acdc.runtime.replicas.world import World
from acdc.runtime.training import randomness
from acdc.runtime.training.data import Dataset
from acdc.runtime.training.signature import Signature

_POOL, _KEPT = 32, 8


class Rows(Protocol):
    rows: int
    fixed_batch: int | None
    lengths: NDArray[Any] | None
    """Of each row, where they differ."""

    def batch(self, rows: NDArray[Any], training: bool) -> Arrays: ...
    def digest(self) -> str: ...


def first_rows(data: Rows) -> tuple[Arrays, int]:
    """Returns the feeds of a small batch, the same in every run, and its number of rows."""
    count = data.fixed_batch or 2
    return data.batch(np.arange(count) % data.rows, training=False), count


class Batch(NamedTuple):
    data: Rows
    rows: NDArray[Any]


class Batches(Protocol):
    count: int | None
    """In each epoch, if that is known."""

    def epoch(self, number: int) -> Iterator[Batch]: ...

    def some(self) -> Iterator[Batch]:
        """Yields batches that have come before, without reading the data again."""


class Collated:
    """The examples that a reader gave, collated into feeds one batch at a time."""

    def __init__(self, examples: Examples, objective: Objective, signature: Signature) -> None:
        self.examples, self._objective, self._signature = examples, objective, signature
        self.rows = examples.rows
        self.lengths = np.array(examples.lengths) if any(examples.lengths) else None
        self.fixed_batch: int | None = None

    @property
    def targets(self) -> NDArray[Any] | None:
        return self.examples.targets

    def sample(self) -> Dataset:
        """Returns the first rows, after checking those that are the likeliest not to fit."""
        first = np.arange(2) % self.rows
        self.fixed_batch = self._dataset(first).fixed_batch
        if self.fixed_batch and self._dataset(first).rows > len(first):
            raise Error("to learn from pairs, export the model with a dynamic first axis.")
        self._dataset(np.array(self.examples.extremes or [0]))
        return self._dataset(first)

    def batch(self, rows: NDArray[Any], training: bool) -> Arrays:
        data = self._dataset(rows)
        return data.batch(np.arange(data.rows), training)

    def digest(self) -> str:
        return self.examples.digest()

    def _dataset(self, rows: NDArray[Any]) -> Dataset:
        signature, named = self._signature, self._objective.batch(self.examples, rows.tolist())
        named |= signature.for_decoder(named, named.get(TARGET))
        target = named.pop(TARGET, None)
        own = {*signature.inputs, SAMPLE_WEIGHT}
        named = {name: array for name, array in named.items() if name in own}
        if target is not None and (signature.target or signature.has_function):
            named[signature.target or TARGET] = target
        return Dataset(named, signature, is_batch=True)


class Drawn:
    """Batches of rows of similar length. With a seed, each epoch has an order of its own."""

    def __init__(self, data: Rows, rows: NDArray[Any], size: int, seed: int | None) -> None:
        self.data, self.rows, self._size, self._seed = data, rows, size, seed
        is_whole = data.fixed_batch is not None and seed is not None
        self.count: int | None = len(rows) // size if is_whole else math.ceil(len(rows) / size)

    def epoch(self, number: int) -> Iterator[Batch]:
        seed, size, lengths = self._seed, self._size, self.data.lengths
        order = self.rows if seed is None else randomness.order(seed, number, self.rows)
        order = order[: (self.count or 0) * size]
        starts = np.arange(0, len(order), size)
        if lengths is not None:
            # Only a few batches are sorted together, so a row has other company each time.
            pools = np.arange(len(order)) // (size * _POOL)
            order = order[np.lexsort((lengths[order], pools))]
            starts = starts if seed is None else randomness.order(seed, number, starts)
        return (Batch(self.data, order[start : start + size]) for start in starts)

    def some(self) -> Iterator[Batch]:
        return self.epoch(0)


class Iterated:
    """The batches of an iterable, in its order. Rank 0 reads it, and broadcasts each batch."""

    def __init__(self, source: Iterable[Mapping[str, Any]], world: World, repeats: bool) -> None:
        self._source, self._world = source, world
        self.count = world.from_first(_length(source))
        self.signature: Signature
        self._kept: list[Batch] = []
        started = iter(source) if world.rank == 0 else iter(())
        self._spool: Spool[Arrays] | None = Spool() if repeats and started is source else None
        batches = self._shared(started)
        if (first := next(batches, None)) is None:
            raise Error("the data gives no batch.")
        self.first: Arrays = first
        self._started: Iterator[Arrays] | None = chain([first], batches)

    def sample(self) -> Dataset:
        with blamed("batch 1"):
            return Dataset(self.first, self.signature, is_batch=True)

    def epoch(self, number: int) -> Iterator[Batch]:
        batches, self._started = self._started or self._shared(None), None
        place = 0
        for place, named in enumerate(batches, 1):
            with blamed(f"batch {place}"):
                data = Dataset(named, self.signature, is_batch=True)
            batch = Batch(data, np.arange(data.rows))
            self._kept += [batch] * (len(self._kept) < min(place, _KEPT))
            yield batch
        if not place:
            raise Error("the data gave batches once, and then none. Make a list of them.")

    def some(self) -> Iterator[Batch]:
        return iter(self._kept)

    def _shared(self, started: Iterator[Mapping[str, Any]] | None) -> Iterator[Arrays]:
        own = self._own(started) if self._world.rank == 0 else iter(())
        while (named := self._world.from_first(next(own, None))) is not None:
            yield named

    def _own(self, started: Iterator[Mapping[str, Any]] | None) -> Iterator[Arrays]:
        """Yields the source's batches. A generator's are spooled to disk for later epochs."""
        if started is None and (spool := self._spool) is not None:
            yield from map(spool.__getitem__, range(len(spool)))
            return
        for place, batch in enumerate(self._source if started is None else started, 1):
            if not isinstance(batch, Mapping):
                raise Error(
                    f"batch {place} is a {type(batch).__name__}, and must be a dict of arrays, "
                    "named after the model's inputs."
                )
            with blamed(f"batch {place}"):
                named = arrays.read(batch)
            if self._spool is not None:
                self._spool.append(named)
            yield named


def _length(source: Iterable[Any]) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # a DataLoader of a stream
        return None
