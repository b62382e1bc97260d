"""What each input of a model is for, as far as its use or its name shows."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import exporters, families, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.shapes import Shapes

_KEEP_VALUES = families.MOVING | {"Abs", "Cast", "Clip", "Max", "Min", "Mod"}
_SEVERAL_SOURCES = {"Concat", "Max", "Min"}
_TABLES = {
    ("Gather", 1): 0,
    ("GatherBlockQuantized", 1): 0,
    ("GatherElements", 1): 0,
    ("ScatterElements", 1): 0,
    ("ArrayFeatureExtractor", 1): 0,
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
    ("NegativeLogLikelihoodLoss", 1): 0,
    ("SoftmaxCrossEntropyLoss", 1): 0,
    ("GatherND", 1): None,
    ("ScatterND", 1): None,
    ("ScatterUpdate", 1): 0,
    ("ScatterAdd", 1): 0,
}
"""For each operand that holds indices, the index of the operand that they pick from."""
_CATEGORIES = ("cats_int64s", "cats_strings", "keys_int64s", "keys_strings")
_MOST_CONSTANTS = 1024


class Kind(Enum):
    DATA = auto()
    PIXELS = auto()
    MASK = auto()
    IDS = auto()
    POSITIONS = auto()
    LENGTHS = auto()


class Role(NamedTuple):
    kind: Kind
    rows: int = 0
    """The number of rows in the shortest table from which the ids pick."""
    constants: tuple[Any, ...] = ()
    """The constants with which its elements are compared, such as the id of padding."""
    sets_a_size: bool = False
    """Whether it decides a size, so that an extreme value could use up all memory."""


def roles_of(shapes: Shapes) -> dict[str, Role]:
    graph = shapes.model.graph
    sizes = (
        walk.input_at(node, index)
        for node in walk.nodes(graph)
        for index in families.SIZING.get(node.op_type, ())
    )
    setting = set(sources(list(filter(None, sizes))))
    return {
        walk.name(value): _role(value, shapes)._replace(sets_a_size=value in setting)
        for value in graph.inputs
        if not value.is_initializer()
    }


def sources(values: list[ir.Value]) -> Iterator[ir.Value]:
    """Yields the values, and all whose elements they are computed from, the nearest first."""
    found, seen = list(values), set(values)
    for value in found:
        yield value
        if (node := value.producer()) is not None and node.op_type not in families.MEASURING:
            fresh = [operand for operand in walk.operands(node) if operand not in seen]
            found += fresh
            seen.update(fresh)


def _role(value: ir.Value, shapes: Shapes) -> Role:
    name, dtype, shape = walk.name(value), shapes[value].dtype, list(value.shape or ())
    if dtype is None:
        return Role(Kind.DATA)
    if shape and exporters.names_mask(name):
        return Role(Kind.MASK)
    is_image = len(shape) > 2 and not exporters.names_cache(name)
    is_image &= 3 in (shape[-3:][:1] + shape[-1:]) or (len(shape) == 4 and 1 in shape[1::2])
    if dtype.is_floating_point():
        return Role(Kind.PIXELS if is_image else Kind.DATA)
    if dtype.is_integer() and exporters.names_positions(name) and len(shape) > 1:
        return Role(Kind.POSITIONS)
    if dtype.is_integer() and exporters.names_lengths(name) and len(shape) == 1:
        return Role(Kind.LENGTHS)
    uses = list(_uses_of_elements(value))
    constants = tuple(dict.fromkeys(c for node, _, _ in uses for c in _compared_with(node)))
    tables = [rows - offset for n, i, offset in uses if (rows := _table_rows(n, i, shapes))]
    if tables:
        return Role(Kind.IDS, max(min(tables), 1), constants)
    if len(shape) > 1 and any(_reads_a_mask(node, index) for node, index, _ in uses):
        return Role(Kind.MASK)
    return Role(Kind.PIXELS if dtype == ir.DataType.UINT8 else Kind.DATA, 0, constants)


def _uses_of_elements(value: ir.Value) -> Iterator[tuple[ir.Node, int, int]]:
    """Yields each node that gets a value's elements, as which operand, and the most added."""
    pending, seen = [(value, 0)], {value}
    for current, offset in pending:
        for node, index in current.uses():
            yield node, index, offset
            added = _constant(node.inputs[1 - index]) if node.op_type == "Add" else None
            is_source = index == 0 or node.op_type in _SEVERAL_SOURCES
            is_kept = is_source and node.op_type in _KEEP_VALUES
            if is_kept or added is not None or (node.op_type == "Where" and index):
                more = 0 if added is None else int(np.nan_to_num(added).max(initial=0))
                pending += [(y, offset + more) for y in node.outputs if y not in seen]
                seen.update(node.outputs)


def _table_rows(node: ir.Node, index: int, shapes: Shapes) -> int | None:
    """The rows of the table that an input indexes: 2 if unknown, and None if there is none."""
    if (node.op_type, index) == ("OneHot", 0):
        return (shapes[walk.inputs(node)[1]].integers or [2])[0]
    if (node.op_type, index) not in _TABLES:
        return None
    place = _TABLES[node.op_type, index]
    table = None if place is None else walk.input_at(node, place)
    usual = 1 if node.op_type.endswith("Loss") else -(node.op_type == "ArrayFeatureExtractor")
    axis = walk.attribute(node, "axis", walk.attribute(node, "gather_axis", usual))
    shape = (table and shapes[table].shape) or ()
    rows = shape[axis] if -len(shape) <= axis < len(shape) else None
    return rows if isinstance(rows, int) else 2


def _compared_with(node: ir.Node) -> list[Any]:
    if node.op_type in families.COMPARING:
        arrays = (x for value in node.inputs if (x := _constant(value)) is not None)
        return [item for x in arrays for item in x.ravel().tolist()]
    return [item for name in _CATEGORIES for item in walk.attribute(node, name, ())]


def _reads_a_mask(node: ir.Node, index: int) -> bool:
    if node.op_type == "Cast":
        return bool(walk.attribute(node, "to") == ir.DataType.BOOL)
    first = _constant(node.inputs[0]) if (node.op_type, index) == ("Sub", 1) else None
    return first is not None and bool((first == 1).all())


def _constant(value: ir.Value | None) -> Any:
    tensor = None if value is None else stored_tensor(value)
    if tensor is None or tensor.size > _MOST_CONSTANTS or tensor.dtype.is_string():
        return None
    return tensor.numpy()
