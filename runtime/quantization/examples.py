"""The batches on which a model is narrowed, in three sets that share no example."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from acdc.ir import exporters, walk
from acdc.ir.errors import Error, some
from acdc.ir.shapes import Shapes
from acdc.ir.shapes.implied import implied_sizes
from acdc.runtime.engine import Engine
from acdc.runtime.judge.cases import Cases
from acdc.runtime.judge.real_data import RealData
from acdc.runtime.judge.reference import Reference
from acdc.runtime.quantization.routes import Batch

_BATCHES = 64
"""The examples are split into this many batches, if there are enough."""
_MOST_BATCHES, _LEAST_BATCHES = 2 * _BATCHES, 8
_DEALING = "fcfsffcf"
"""Each batch in turn goes to fitting, confirming or steering."""
_MADE_UP = 12
_IMPLIED = "acdc.implied_sizes"


@dataclass
class Example:
    rows: int
    make: Callable[[], list[Batch]]

    @cached_property
    def batches(self) -> list[Batch]:
        """The example's batches: several, where a decoder takes steps on the same rows."""
        return self.make()


@dataclass
class Examples:
    fitting: list[Example]
    """For measuring ranges and gradients, and for tuning."""
    steering: list[Example]
    """For finding how far the predicted error is from the real one."""
    confirming: list[Example]
    is_made_up: bool = False

    @classmethod
    def read(
        cls,
        data: RealData,
        model: ir.Model,
        expand: Callable[[Batch], list[Batch]],
        is_row_by_row: bool = False,
    ) -> Self:
        """Splits the model's data into the three sets. `expand` turns one batch into several."""
        batches = data.batches(model, sys.maxsize if is_row_by_row else _BATCHES)
        examples = [
            Example(len(set(rows)), partial(expand, batch))
            for rows, batch in islice(batches, _MOST_BATCHES)
        ]
        if len(examples) < _LEAST_BATCHES:
            raise Error(
                f"--quantize needs at least {_LEAST_BATCHES} batches, since it confirms on some "
                f"that took no part, and the data fills {len(examples)}. Give about 100 examples."
            )
        turns = list(zip(_DEALING * len(examples), examples, strict=False))
        fitting, steering, confirming = ([x for turn, x in turns if turn == to] for to in "fsc")
        return cls(fitting, steering, confirming)

    @classmethod
    def made_up(cls, model: ir.Model, given: Batch, engine: Engine) -> Self:
        """Makes up examples. Those with extreme values all go to the fitting set."""
        cases = Cases(Reference(model.clone(), engine), given, is_narrowed=True)
        found = [case for case in cases if case.is_declared]
        more = (cases.following(found[0], {}, step) for step in range(100, 100 + _MADE_UP))
        own, others = (
            [Example(1, list[Batch]([case.inputs]).copy) for case in group if case]
            for group in (found, more)
        )
        return cls(own + others[::3], others[1::3] or own, others[2::3] or own, is_made_up=True)

    def at_most(self, count: int) -> Self:
        """Keeps `count` examples for fitting, and the same share of the other sets."""
        share = count / len(self.fitting)
        sets = (self.fitting, self.steering, self.confirming)
        fitting, steering, confirming = (one[: max(round(len(one) * share), 2)] for one in sets)
        return self if self.is_made_up else type(self)(fitting, steering, confirming)


def batches_of(examples: Sequence[Example]) -> list[Batch]:
    return [batch for example in examples for batch in example.batches]


def completed(batch: Mapping[str, Any], model: ir.Model) -> Batch:
    """The batch's inputs to the model, plus an empty cache if it is a decoder."""
    fed = {walk.name(v): v for v in model.graph.inputs}
    found = {name: x for name, x in batch.items() if name in fed}
    for name, value in fed.items():
        if name in found or value.is_initializer() or value.dtype is None or value.shape is None:
            continue
        if name == exporters.CACHE_SWITCH:
            found[name] = np.zeros([1] * len(value.shape), value.dtype.numpy())
        elif exporters.names_cache(name) and exporters.TOKENS in found:
            found[name] = _empty_cache(value, len(found[exporters.TOKENS]), model)
    if missing := [n for n, value in fed.items() if n not in found and not value.is_initializer()]:
        raise Error(
            f"the data has nothing for {some(missing)}. Add that, or give --input or --pin."
        )
    return found


def _empty_cache(value: ir.Value, rows: int, model: ir.Model) -> Any:
    """A cache of length 0. A symbolic head size is inferred from the nodes."""
    assert value.shape is not None and value.dtype is not None
    if (implied := model.meta.get(_IMPLIED)) is None:
        implied = model.meta[_IMPLIED] = implied_sizes(Shapes(model))
    sizes = [n if isinstance(n, int) else implied.get(str(n.value), 0) for n in value.shape]
    return np.zeros([rows, *sizes[1:]], value.dtype.numpy())
