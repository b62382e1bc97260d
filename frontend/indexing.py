"""NumPy's indexing, in ops."""

from typing import Any

import numpy as np

from acdc.ir.build.idioms import END
from acdc.ir.errors import Error


def indexed(ops: Any, x: Any, key: Any) -> Any:
    """Indexes by integers, slices, None, an ellipsis, and one array of integers or booleans."""
    entries = list(key) if isinstance(key, tuple) else [key]
    entries = [
        np.asarray(e, None if e else np.int64) if isinstance(e, list) else e for e in entries
    ]
    _refuse_what_numpy_would_rearrange(entries)
    places = [index for index, entry in enumerate(entries) if entry is Ellipsis]
    front, back = (entries[: places[0]], entries[places[0] + 1 :]) if places else (entries, [])
    # Each side works inwards from its far end, so that the axes still to come keep their numbers.
    for index, entry in enumerate(back):
        x = _along(ops, x, entry, -1 - _axes_taken(back[index + 1 :]))
    for index, entry in reversed(list(enumerate(front))):
        x = _along(ops, x, entry, _axes_taken(front[:index]))
    return x


def _axes_taken(entries: list[Any]) -> int:
    return sum(entry is not None for entry in entries)


def _along(ops: Any, x: Any, entry: Any, axis: int) -> Any:
    if entry is None:
        return ops.Unsqueeze(x, [axis])
    if not isinstance(entry, slice):
        is_mask = getattr(entry, "dtype", None) == np.bool_
        return (ops.Compress if is_mask else ops.Gather)(x, entry, axis=axis)
    step = 1 if entry.step is None else int(entry.step)
    start = (0 if step > 0 else -1) if entry.start is None else entry.start
    stop = (END if step > 0 else -END) if entry.stop is None else entry.stop
    return ops.Slice(x, [start], [stop], [axis], [step])


def _refuse_what_numpy_would_rearrange(entries: list[Any]) -> None:
    picks = [
        i for i, e in enumerate(entries) if not (e is None or e is ... or isinstance(e, slice))
    ]
    arrays = [entries[index] for index in picks if getattr(entries[index], "ndim", 0)]
    masks = [e for e in entries if isinstance(e, bool) or getattr(e, "dtype", None) == np.bool_]
    is_scattered = bool(arrays) and picks[-1] - picks[0] >= len(picks)
    if len(arrays) > 1 or is_scattered or any(getattr(m, "ndim", 0) != 1 for m in masks):
        raise Error(
            "an index may hold one array of integers or one vector of booleans, next to any single "
            "integers. Index in several steps, or use ops.GatherND or ops.Where."
        )
    if sum(entry is Ellipsis for entry in entries) > 1:
        raise Error("an index may hold one ellipsis.")
