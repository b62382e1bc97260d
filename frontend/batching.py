"""`acdc.vmap`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from acdc.frontend import mode, nests
from acdc.frontend.control_flow import scan
from acdc.frontend.function import function
from acdc.frontend.tensor import ops, tensor
from acdc.ir.errors import Error
from acdc.passes.batching.maps import MARK


def vmap(python: Callable[..., Any], in_axes: int | Sequence[int | None] = 0) -> Any:
    """A function that gives `python`'s result for each row of its arguments, stacked.

    `in_axes` has the axis of each argument's rows, or None for an argument that all rows share.
    """

    def mapped(*args: Any) -> Any:
        axes = [in_axes] * len(args) if isinstance(in_axes, int) else list(in_axes)
        if len(axes) != len(args) or all(axis is None for axis in axes):
            raise Error(
                f"in_axes needs an entry for each of the {len(args)} arguments, and an axis."
            )
        rows = [
            None if axis is None else nests.mapped(functools.partial(_rows_first, axis), x)
            for x, axis in zip(args, axes, strict=True)
        ]

        if (
            len(counts := {x.shape[0] for x in nests.present(rows) if isinstance(x.shape[0], int)})
            > 1
        ):
            raise Error(f"{mode.site()}: the arguments of vmap have {sorted(counts)} rows.")

        def step(_: None, row: list[Any]) -> tuple[None, Any]:
            given = zip(args, row, axes, strict=True)
            return None, python(*(whole if axis is None else own for whole, own, axis in given))

        results = scan(step, None, rows)[1]
        for result in nests.present(results)[:1]:
            result.node.metadata_props[MARK] = ""
        return results

    traced = function(mapped)
    return lambda *args: (traced if mode.current().scope is None else mapped)(*args)


def _rows_first(axis: int, x: Any) -> Any:
    x = tensor(x)
    if not -x.ndim <= axis < x.ndim:
        raise Error(f"{mode.site()}: an argument with {x.ndim} axes has no axis {axis}.")
    order = sorted(range(x.ndim), key=lambda other: other != axis % x.ndim)
    return x if order[0] == 0 else ops.Transpose(x, perm=order)
