"""Which adapters a model holds, so that none is applied twice.

A merged adapter leaves no trace in the graph, so the metadata keeps a sketch of it: a few random
projections of the change that it makes. Unlike a hash, that is the same in each format of adapters,
though they split the change into factors differently.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir.errors import Error
from acdc.passes.context import Factors

MARK = ".lora_"
FACTOR = re.compile(rf"(.+){re.escape(MARK)}(A|B|scale)(_\d+)?")
"""The name of an adapter's array. A number follows if its weight has a branch already."""

_KEY = "acdc.adapters"
_PROJECTIONS = 4
_TOLERANCE = 1e-3


def factors_in(arrays: Mapping[str, NDArray[Any]]) -> dict[str, Factors]:
    """The whole adapters among these arrays, by the name of each weight."""
    parts: dict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
    for name in sorted(arrays):
        if found := FACTOR.fullmatch(name):
            parts[found[1]][found[2]] = arrays[name]
    return {
        weight: Factors(own["A"], own["B"], float(own.get("scale", 1)))
        for weight, own in parts.items()
        if {"A", "B"} <= own.keys()
    }


def record(model: ir.Model, adapters: Iterable[Factors]) -> None:
    _extend(model, _sketches(adapters))


def inherit(model: ir.Model, source: ir.Model) -> None:
    """Adds the adapters recorded in `source` to a model that takes its weights."""
    _extend(model, _recorded(source))


def check_absent(model: ir.Model, adapters: Iterable[Factors]) -> None:
    """Refuses adapters that the model holds already, by its record or as branches."""
    stored = model.graph.initializers.items()
    branches = {n: v.const_value.numpy() for n, v in stored if MARK in n and v.const_value}
    known = np.reshape(
        _recorded(model) + _sketches(factors_in(branches).values()), (-1, _PROJECTIONS)
    )
    is_known = [
        (np.linalg.norm(known - sketch, axis=1) <= _TOLERANCE * np.linalg.norm(sketch)).any()
        for sketch in _sketches(adapters)
    ]
    if is_known and all(is_known):
        raise Error(
            "the model holds these adapters already, and would apply them twice. Leave out "
            "--load, or name the model that they were trained from."
        )


def _sketches(adapters: Iterable[Factors]) -> list[list[float]]:
    """Returns a few random projections of each adapter that changes anything."""
    found = []
    for a, b, scale in adapters:
        if a.ndim == b.ndim == 2 and len(a) == b.shape[1]:
            noise = np.random.RandomState(0)  # NumPy promises to keep this stream
            left, right = (noise.standard_normal((_PROJECTIONS, n)) for n in (len(b), a.shape[1]))
            found.append(scale * ((left @ b) * (right @ a.T)).sum(1))
    return [
        [float(f"{x:.5g}") for x in one] for one in found if one.any() and np.isfinite(one).all()
    ]


def _recorded(model: ir.Model) -> list[list[float]]:
    try:
        sketches = np.array(json.loads(model.metadata_props.get(_KEY, "[]")), float)
        return list(sketches.reshape(-1, _PROJECTIONS).tolist())
    except (TypeError, ValueError):
        raise Error(f"the metadata {_KEY} is damaged. Remove it from the model.") from None


def _extend(model: ir.Model, sketches: list[list[float]]) -> None:
    if sketches:
        every = dict.fromkeys(map(tuple, _recorded(model) + sketches))
        model.metadata_props[_KEY] = json.dumps(list(every), separators=(",", ":"))
