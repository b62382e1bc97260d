"""A table whose columns are the model's inputs, or the features of its one input."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir.errors import Error, some
from acdc.passes.training.modes import is_training_switch
from acdc.runtime.readers import images
from acdc.runtime.readers.columns import Row, Table
from acdc.runtime.readers.examples import Arrays, Examples
from acdc.runtime.readers.paths import DataPaths
from acdc.runtime.readers.records import plain
from acdc.runtime.readers.request import Request, blamed


def read(paths: DataPaths, request: Request) -> Examples:
    given = dict(request.columns)
    features = given.pop("features", None)
    table = Table(paths, given)
    inputs = {name: v for name, v in request.inputs.items() if not is_training_switch(v)}
    examples = Examples(_stacked)
    table.take("label", optional=not request.needs_labels)
    table.take("weight", optional=True)
    table.needs_labels = request.needs_labels
    if pictured := images.columns_of(table, request):
        return images.read_table(table, [table.column(features)] if features else pictured, request)
    if all(plain(name) in table.others() for name in inputs) and len(inputs) != 1:
        sources = {name: [plain(name)] for name in inputs}
    elif len(inputs) == 1:
        ((name, value),) = inputs.items()
        named = features.split(",") if features else request.features
        listed = list(map(table.column, named)) or table.others()
        sources = {name: [plain(name)] if _is_in_one_column(name, value, table) else listed}
        examples.features = sources[name]
    else:
        raise Error(
            f"the model needs a column for each of {some(inputs)}. It has {some(table.first)}."
        )
    for row in table:
        with blamed(row.place):
            item = {name: _input(row, columns, inputs[name]) for name, columns in sources.items()}
            examples.add(item, b"".join(x.tobytes() for x in item.values()), row=row)
    examples.columns = table.columns | {name: ",".join(found) for name, found in sources.items()}
    taken = {column for found in sources.values() for column in found}
    examples.unused = [name for name in table.unused() if name not in taken]
    examples.remarks.update(table.remarks)
    return examples


def _is_in_one_column(name: str, value: ir.Value, table: Table) -> bool:
    """Whether the column that has the input's name holds all of it, not just one feature."""
    if plain(name) not in table.others():
        return False
    return isinstance(table.first[plain(name)], list) or list(value.shape or ())[1:] in ([], [1])


def _input(row: Row, columns: Sequence[str], value: ir.Value) -> NDArray[Any]:
    cells = list(map(row.cell, columns))
    is_list = len(cells) == 1 and isinstance(cells[0], list)
    sizes = _sizes(value, columns, np.size(cells[0]) if is_list else len(cells))
    if value.dtype is not None and value.dtype.is_string():
        array = np.array(list(map(str, cells)))
    elif is_list:
        array = np.array(cells[0], np.float64)
    else:
        array = np.array(list(map(row.number, columns)))
    if value.dtype is not None and not value.dtype.is_string():
        with np.errstate(all="ignore"):
            exact, array = array, array.astype(value.dtype.numpy())
        if not (np.isfinite(array) if value.dtype.is_floating_point() else array == exact).all():
            raise Error(f"its numbers do not fit {value.name!r}, which is {array.dtype}.")
    return array if sizes is None else array.reshape(sizes)


def _sizes(value: ir.Value, columns: Sequence[str], count: int) -> list[int] | None:
    """The shape of one row of the input, if the model fixes it."""
    sizes = [n for n in list(value.shape or ())[1:] if isinstance(n, int) and n > 0]
    if value.shape is None or len(sizes) != len(value.shape) - 1:
        return None
    if count != math.prod(sizes):
        raise Error(
            f"the input {value.name!r} takes {math.prod(sizes)} values, and {some(columns, 12)} "
            f"hold {count}. Give --column features=A,B,C."
        )
    return sizes


def _stacked(items: Sequence[Arrays]) -> Arrays:
    with blamed("the rows of a batch differ in length"):
        return {name: np.stack([item[name] for item in items]) for name in items[0]}
