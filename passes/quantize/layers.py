"""A model's float weights as matrices with a row for each output, and the layers that use them."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import families, names, walk
from acdc.ir.ops import key_of
from acdc.passes.optimize.constants import readable
from acdc.passes.weights import roles

Array = NDArray[Any]

LEAST_STORED = 1024
"""The fewest elements for which a narrow weight is worth the nodes that widen it."""
_SHORTEST_ROW = 16


class Kind(Enum):
    PRODUCT = auto()
    CONVOLUTION = auto()
    TABLE = auto()
    OTHER = auto()
    """Any other use, such as an LSTM's. Such a weight can only be stored narrow."""


@dataclass(frozen=True, eq=False)
class Layer:
    kind: Kind
    node: ir.Node
    index: int
    """The index of the node's input that is the weight."""
    stored: ir.Value
    is_transposed: bool = False
    """Whether the node takes a column for each output."""

    @property
    def x(self) -> str:
        return walk.name(walk.inputs(self.node)[self.kind == Kind.TABLE])

    @property
    def y(self) -> str:
        return result_of(self.node)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight as it is stored."""
        assert self.stored.const_value is not None
        return tuple(self.stored.const_value.shape.numpy())

    @property
    def groups(self) -> int:
        return int(walk.attribute(self.node, "group", 1)) if self.kind == Kind.CONVOLUTION else 1

    @property
    def bias(self) -> tuple[ir.Node, int] | None:
        """The node and the input at which a stored vector is added to the layer's result."""
        users = self.node.outputs[0].consumers()
        places = [(self.node, 2)]
        if self.node.op_type == "MatMul" and [key_of(user) for user in users] == [("", "Add")]:
            places = [(users[0], 0), (users[0], 1)]
        for node, index in places if self.kind in (Kind.PRODUCT, Kind.CONVOLUTION) else ():
            if (x := floats(walk.input_at(node, index))) is not None and x.ndim == 1 < x.size:
                return node, index
        return None


@dataclass(eq=False)
class Weight:
    """A weight and its layers. Equal copies, such as tied embeddings, are one weight."""

    name: str
    matrix: Array
    layers: list[Layer]

    @property
    def kinds(self) -> set[Kind]:
        return {layer.kind for layer in self.layers}


def floats(value: ir.Value | None) -> Array | None:
    """The contents of a stored tensor of float32."""
    tensor = None if value is None else readable(value)
    return tensor.numpy() if tensor is not None and tensor.dtype == ir.DataType.FLOAT else None


def result_of(node: ir.Node) -> str:
    """The name by which a node is found again in a copy of its model."""
    return next((walk.name(value) for value in node.outputs if value.name), "")


def weights(model: ir.Model) -> list[Weight]:
    """Finds the model's float weights. All initializers must be in the main graph."""
    alike: dict[object, list[Weight]] = defaultdict(list)
    namer = names.Namer()
    for stored in model.graph.initializers.values():
        for layer, matrix in _layers(stored):
            is_plain = layer.kind in (Kind.PRODUCT, Kind.TABLE)
            known = alike[matrix.shape, zlib.crc32(matrix[0].tobytes()), is_plain or stored]
            if duplicate := next(
                (one for one in known if np.array_equal(one.matrix, matrix)), None
            ):
                duplicate.layers.append(layer)
            else:
                known.append(Weight(namer.fresh(walk.name(stored)), matrix, [layer]))
    return [weight for known in alike.values() for weight in known]


def _layers(stored: ir.Value) -> list[tuple[Layer, Array]]:
    array = floats(stored)
    if array is None or array.ndim < 2 or not array.size or stored.is_graph_output():
        return []
    if not np.isfinite(array).all():
        return []
    found = [_layer(stored, array, *use) for use in _uses(stored)]
    if None not in found:
        return list(filter(None, found))
    # A mask or a table of angles is no weight: the examples may not reach all of it.
    if array.size < LEAST_STORED or roles.other_role(stored) or _is_sliced(stored):
        return []
    width = array.shape[-1]
    matrix = array.reshape(-1, width) if width >= _SHORTEST_ROW else array.reshape(len(array), -1)
    return [(Layer(Kind.OTHER, node, index, stored), matrix) for node, index in stored.uses()]


def _is_sliced(stored: ir.Value) -> bool:
    return any(node.op_type == "Slice" for node in stored.consumers())


def _uses(stored: ir.Value) -> Iterator[tuple[ir.Node, int, bool]]:
    """Yields each use of a weight, with whether a Transpose lies between."""
    for node, index in stored.uses():
        is_flip = key_of(node) == ("", "Transpose") and not node.outputs[0].is_graph_output()
        if is_flip and tuple(walk.attribute(node, "perm", (1, 0))) == (1, 0):
            yield from ((user, place, True) for user, place in node.outputs[0].uses())
        elif node.op_type not in families.MEASURING:
            yield node, index, False


def _layer(
    stored: ir.Value, array: Array, node: ir.Node, index: int, is_flipped: bool
) -> tuple[Layer, Array] | None:
    def is_usual(**defaults: float) -> bool:
        return all(walk.attribute(node, name, usual) == usual for name, usual in defaults.items())

    taken = array.T if is_flipped else array
    match *key_of(node), index, array.ndim:
        case "", "MatMul" | "Gemm", 1, 2 if is_usual(transA=0, alpha=1, beta=1):
            is_transposed = is_usual(transB=0)
            layer = Layer(Kind.PRODUCT, node, index, stored, is_transposed)
            return layer, taken.T if is_transposed else taken
        case "", "Conv", 1, _:
            return Layer(Kind.CONVOLUTION, node, index, stored), array.reshape(len(array), -1)
        case "", "Gather", 0, 2 if is_usual(axis=0) and readable(walk.inputs(node)[1]) is None:
            return Layer(Kind.TABLE, node, index, stored), taken
    return None
