"""What a model's prediction holds: along which axis its classes lie, and where its logits are."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.cloning import Substitution
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error
from acdc.ir.files import raw_text
from acdc.ir.shapes.sizes import product
from acdc.ir.variables import before_identities
from acdc.passes.weights import roles
from acdc.passes.weights.linear_models import labels_of

_RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_VIEWS = {*_RESHAPES, "Cast", "Identity", "Transpose"}
_MIXES_AXES = {"Einsum", "Gather", "GatherND"}
_DEPTH = 32  # of the ops between a model's last layer and its output


class Logits(NamedTuple):
    value: Expr
    maker: str
    """The op that had made probabilities of them."""


def logits(op: Builder, y: Expr, squashing: str | None) -> Logits | None:
    """Returns the logits that the op `squashing` would turn into `y`, if `y` is probabilities."""
    views, node = [], y.value.producer()
    while node is not None and node.op_type in _VIEWS and not node.domain:
        views.append(node)
        node = walk.inputs(node)[0].producer()
    if node is None or squashing is None or (found := _undone(op, node, squashing)) is None:
        return None
    copies: Substitution = {node.outputs[0]: found.value.value}
    op.replay(reversed(views), copies)
    return found._replace(value=op(copies[y.value]))


def _undone(op: Builder, node: ir.Node, squashing: str) -> Logits | None:
    inputs = [op(value) for value in walk.inputs(node)]
    if node.op_type == squashing:
        return Logits(inputs[0], squashing)
    if node.op_type == "Concat" and len(inputs) == 2 and _is_complement(*inputs):
        if (odds := logits(op, inputs[1], "Sigmoid")) is None:
            return None
        first = -odds.value if squashing == "Sigmoid" else idioms.zeros_like(op, odds.value)
        return odds._replace(value=op.Concat(first, odds.value, axis=walk.attribute(node, "axis")))
    if squashing == "Softmax" and _divides_by_sum(node):
        if found := logits(op, inputs[0], squashing):
            return found
        if odds := logits(op, inputs[0], "Sigmoid"):
            return odds._replace(value=-op.Softplus(-odds.value))
    return None


def _is_complement(rest: Expr, p: Expr) -> bool:
    node = rest.value.producer()
    if node is None or node.op_type != "Sub" or node.inputs[1] is not p.value:
        return False
    one = stored_tensor(walk.inputs(node)[0])
    return one is not None and bool((one.numpy() == 1).all())


def _divides_by_sum(node: ir.Node) -> bool:
    if node.op_type != "Div":
        return node.op_type == "Normalizer" and walk.attribute(node, "norm") == "L1"
    parts, total = walk.inputs(node)
    maker = total.producer()
    if maker is None or maker.op_type not in ("ReduceL1", "ReduceSum"):
        return False
    terms = walk.inputs(maker)[0]
    inner = terms.producer()
    return parts is (inner.inputs[0] if inner and inner.op_type == "Abs" else terms)


def class_axis(op: Builder, y: Expr, given: int | None, fitting: Collection[int] = ()) -> int:
    """Returns the axis of the classes, -1 for the last. The targets' shape allows `fitting`."""
    name, shape = y.value.name, y.fact.shape
    rank = len(shape or ())

    def plain(axis: int) -> int:
        return -1 if rank and axis % rank == rank - 1 else axis % rank if rank else axis

    if given is not None and shape is not None and not -rank <= given < rank:
        raise Error(f"--class-axis {given} is no axis of {name!r}, whose rank is {rank}.")
    node, axis = _last_layer(op, y)
    if node is not None and node.op_type.endswith("Softmax") and axis is not None:
        if given is not None and rank and plain(given) != plain(axis):
            raise Error(f"{name!r} is a {node.op_type} along axis {axis}. Leave --class-axis out.")
        return plain(axis if given is None else given)
    if given is not None:
        return plain(given)
    if shape is None or rank <= 2:
        return -1
    fixed = [a for a in range(1, rank) if isinstance(size := shape[a], int) and size > 1]
    if axis is not None and (not fitting or plain(axis) in map(plain, fitting)):
        return plain(axis)
    if len(candidates := fitting or fixed) == 1:
        return plain(*candidates)
    raise Error(
        f"nothing tells which axis of {name!r} holds the classes. Give --class-axis: 1 where "
        "channels come first, as in PyTorch's images, or -1 for the last."
    )


def _last_layer(op: Builder, y: Expr) -> tuple[ir.Node | None, int | None]:
    """The Softmax or the layer that made `y`, and the axis of `y` on which its results lie."""
    route: list[tuple[ir.Node, Expr]] = []
    while (node := y.value.producer()) is not None and len(route) < _DEPTH:
        if (axis := _own_axis(node, y)) is not None:
            # A Softmax that other ops follow may be attention, or anything else.
            is_direct = all(step.op_type in _VIEWS for step, _ in route)
            for step, x in reversed(route):
                axis = None if axis is None else _carried(step, x, op(step.outputs[0]), axis)
            return node if is_direct else None, axis
        if (carrier := next(_carriers(op, node, y), None)) is None:
            break
        route.append((node, y := carrier))
    return None, None


def _own_axis(node: ir.Node, y: Expr) -> int | None:
    rank = len(y.fact.shape or ())
    if node.op_type in ("LogSoftmax", "Softmax"):
        axis: int = walk.attribute(node, "axis", -1)
    elif "Conv" in node.op_type and roles.layer_part(node, 1):
        axis = 1
    elif "MatMul" in node.op_type or "Gemm" in node.op_type:
        axis = -2 if stored_tensor(walk.inputs(node)[0]) and rank > 1 else -1
    else:
        return None
    return axis % rank if rank else axis


def _carriers(op: Builder, node: ir.Node, y: Expr) -> Iterator[Expr]:
    """The computed inputs whose axes a node may pass on."""
    if node.op_type in _VIEWS:
        yield op(node.inputs[0])
    elif node.op_type not in _MIXES_AXES and y.fact.shape:
        floats = (x for x in map(op, walk.inputs(node)) if x.dtype == y.dtype)
        yield from (x for x in floats if x.value.producer() and len(x.fact.shape or ()) == y.rank)


def _carried(node: ir.Node, x: Expr, y: Expr, axis: int) -> int | None:
    """Where an axis of the input `x` is in the result `y`, if it is still there whole."""
    before, after = x.fact.shape, y.fact.shape
    if before is None or after is None:
        return axis if node.op_type in ("Cast", "Identity") else None
    if node.op_type == "Transpose":
        order: list[int] = list(walk.attribute(node, "perm") or reversed(range(len(before))))
        return order.index(axis)
    if node.op_type not in _RESHAPES:
        return axis if before[axis] == after[axis] else None
    alike = (a for a, size in enumerate(after) if size == before[axis])
    return next((a for a in alike if product(after[a + 1 :]) == product(before[axis + 1 :])), None)


def class_labels(model: ir.Model) -> NDArray[Any] | None:
    """What a scikit-learn classifier calls its classes, if the model holds just one set of them."""
    found = []
    for node in model.graph:
        if node.domain == "ai.onnx.ml" and node.op_type == "ArrayFeatureExtractor":
            table, picker = walk.inputs(node)[0], before_identities(walk.inputs(node)[1]).producer()
            if (tensor := stored_tensor(table)) and picker and picker.op_type == "ArgMax":
                is_text = tensor.dtype.is_string()
                texts = map(raw_text.decode, tensor.numpy().ravel())
                found.append(np.array(list(texts)) if is_text else tensor.numpy())
        elif node.domain == "ai.onnx.ml" and (named := labels_of(node)) is not None:
            found.append(named)
    return found[0] if len({tuple(labels.tolist()) for labels in found}) == 1 else None


def table_rows(ids: ir.Value) -> int | None:
    """The length of the shortest stored table from which all these values pick."""
    lengths = []
    for node, index in ids.uses():
        if node.op_type in {*_RESHAPES, "Cast", "Identity"} and index == 0:
            lengths.append(table_rows(node.outputs[0]))
        elif node.op_type in ("Gather", "GatherBlockQuantized") and index == 1:
            table = stored_tensor(walk.inputs(node)[0])
            axis = walk.attribute(node, "axis", walk.attribute(node, "gather_axis", 0))
            if table is not None and node.graph is ids.graph:  # a branch may never be taken
                lengths.append(table.shape.numpy()[axis])
    return min(filter(None, lengths), default=None)
