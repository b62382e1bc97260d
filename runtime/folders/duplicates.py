"""Finds a model's weights in another file of the same export, where they have other names."""

import zlib
from collections import defaultdict
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir.errors import Error, some
from acdc.passes.weights.stores import stores


class _TensorIndex:
    """Tensors, to be found by their values."""

    def __init__(self) -> None:
        self._items: dict[tuple[Any, ...], list[tuple[str, ir.TensorProtocol]]] = defaultdict(list)

    def add(self, item: str, tensor: ir.TensorProtocol) -> None:
        self._items[_key(tensor.numpy())].append((item, tensor))

    def find(self, tensor: ir.TensorProtocol) -> list[tuple[str, bool]]:
        """The items that equal it, or else those that equal its transpose, and which of the two."""
        array = tensor.numpy()
        for is_transposed, wanted in list(enumerate([array, array.T]))[: 1 + (array.ndim == 2)]:
            near = self._items.get(_key(wanted), ())
            if found := [item for item, held in near if np.array_equal(held.numpy(), wanted)]:
                return [(item, bool(is_transposed)) for item in found]
        return []


class Duplicate(NamedTuple):
    name: str
    is_transposed: bool


def duplicates(model: ir.Model, other: ir.Model, wanted: Container[str]) -> dict[str, Duplicate]:
    """Maps each store of `other` to its equal in `model`. Raises if a `wanted` one is in doubt."""
    contents, found = _TensorIndex(), {}
    for store in stores(model):
        if not store.tensor.dtype.is_string():
            contents.add(store.name, store.tensor)
    for store in stores(other):
        if store.tensor.dtype.is_string():
            continue
        equal = [Duplicate(*match) for match in contents.find(store.tensor)]
        named = [duplicate for duplicate in equal if duplicate.name == store.name] or [
            duplicate for duplicate in equal if store.name.startswith(duplicate.name)
        ]
        # A plain number, such as a 1 in the code, is no copy of a weight that equals it.
        candidates = named or (equal if store.tensor.size > 1 else [])
        if len(candidates) > 1 and any(duplicate.name in wanted for duplicate in candidates):
            raise Error(
                f"{store.name!r} could be each of {some(one.name for one in candidates)}, which "
                "are equal. Remove this file from the folder, or leave them out of --wrt."
            )
        if candidates:
            found[store.name] = candidates[0]
    return found


def _key(array: NDArray[Any]) -> tuple[Any, ...]:
    return array.dtype, array.shape, zlib.crc32(array.flat[:256].tobytes())
