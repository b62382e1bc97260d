"""Made-up inputs for `--verify`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import exporters, limits, walk
from acdc.ir.errors import Error
from acdc.runtime.feeds import named_sizes

# An open size that is not the first: small is quick, but strided layers need room.
_LENGTHS = (5, 32, 224)
_BATCH = 2


def attempts(inputs: Sequence[ir.Value], given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Sets of inputs to try in turn, each of which holds what the user gave."""
    missing = [v for v in inputs if v.name not in given and not v.is_initializer()]
    if not missing:
        yield dict(given)
        return
    known = named_sizes(given, {walk.name(value): value for value in inputs})
    for batch, length in [*((_BATCH, length) for length in _LENGTHS), (1, _LENGTHS[1]), (1, 1)]:
        for positive in (False, True):  # the second suits Log and Sqrt
            random, sizes = np.random.default_rng(0), dict(known)
            made = {walk.name(v): _make(v, sizes, batch, length, positive, random) for v in missing}
            yield made | dict(given)


def _make(
    value: ir.Value,
    sizes: dict[str, int],
    batch: int,
    length: int,
    positive: bool,
    random: np.random.Generator,
) -> Any:
    if not isinstance(value.type, ir.TensorType) or value.shape is None:
        raise Error(f"acdc cannot make up {value.name!r}, which is no tensor of declared shape")
    shape = []
    for axis, size in enumerate(value.shape):
        default = length if axis else batch
        if isinstance(size, int):
            shape.append(size if size >= 0 else default)
        else:
            shape.append(sizes.setdefault(size.value, default) if size.value else default)
    limits.check_made(f"a made-up {value.name!r}", shape, 8)
    dtype = value.type.dtype
    if dtype.is_string():
        return np.full(shape, "a", object)
    numbers: Any
    if dtype.is_floating_point():
        numbers = random.uniform(0.1, 0.9, shape) if positive else random.standard_normal(shape)
    elif positive or exporters.names_mask(walk.name(value)):
        numbers = np.ones(shape)
    else:
        numbers = random.integers(0, 2, shape)  # valid as ids, classes and indices
    return np.asarray(numbers).astype(dtype.numpy())
