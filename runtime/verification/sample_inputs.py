"""Made-up inputs for `--verify`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import exporters, limits, walk
from acdc.ir.errors import Error
from acdc.ir.shapes import Shapes
from acdc.ir.shapes.implied import implied_sizes
from acdc.runtime.feeds import named_sizes

# An open size that is not the first: small is quick, but strided layers need room.
_LENGTHS = (5, 32, 224)
_BATCH = 2


def attempts(
    model: ir.Model, given: Mapping[str, Any], lengths: Sequence[int] = _LENGTHS
) -> Iterator[dict[str, Any]]:
    """Sets of inputs to try in turn, each of which holds what the user gave."""
    inputs = [*model.graph.inputs, *model.graph.initializers.values()]
    missing = [v for v in inputs if v.name not in given and not v.is_initializer()]
    if not missing:
        yield dict(given)
        return
    known = implied_sizes(Shapes(model)) | named_sizes(given, {walk.name(v): v for v in inputs})
    for batch, length in [*((_BATCH, length) for length in lengths), (1, _LENGTHS[1]), (1, 1)]:
        for positive in (False, True):  # the second suits Log and Sqrt
            random, sizes = np.random.default_rng(0), dict(known)
            made = {walk.name(v): _make(v, sizes, batch, length, positive, random) for v in missing}
            yield grown(model, made, cache_length(made | dict(given))) | dict(given)


def cache_length(feeds: Mapping[str, Any]) -> int:
    """How many earlier positions a decoder's key-value cache holds."""
    lengths = (
        x.shape[-2]
        for name, x in feeds.items()
        if exporters.names_cache(name) and not exporters.names_encoders_cache(name)
        if isinstance(x, np.ndarray) and x.ndim > 3
    )
    return next(lengths, 0)


def grown(model: ir.Model, feeds: Mapping[str, Any], count: int) -> dict[str, Any]:
    """With more ones in each mask that covers the cache: its length is that of no other input."""
    inputs = [value for value in model.graph.inputs if value.shape]
    uses = Counter(exporters.size_name(size) for value in inputs for size in value.shape or ())
    longer = dict(feeds)
    for value in inputs if count > 0 else ():
        name, last = walk.name(value), (value.shape or [0])[-1]
        is_own = not isinstance(last, int) and (
            uses[label := exporters.size_name(last)] == 1 or not label
        )
        if name in feeds and is_own and exporters.names_decoders_mask(name):
            widths = [(0, 0)] * (feeds[name].ndim - 1) + [(count, 0)]
            longer[name] = np.pad(feeds[name], widths, constant_values=1)
    return longer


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
            label = exporters.size_name(size)
            shape.append(sizes.setdefault(label, default) if label else default)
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
